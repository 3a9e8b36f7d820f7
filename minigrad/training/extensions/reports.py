"""What was reported, as a JSON file, a table, a plot and a progress bar."""

import contextlib
import importlib.util
import json
import numbers
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from minigrad._errors import bad_type, check_flags, integer
from minigrad.backends.replacing import replacing
from minigrad.training.extension import Extension
from minigrad.training.triggers import Period


class LogReport(Extension):
    """Whenever `trigger` fires, adds to the list `log` the means of `keys`, or of all, since the last time.

    An entry also has "epoch", "iteration" and "elapsed_time", and `postprocess` may change it. The list is
    written as JSON to `filename`, or else `log_name`. That is formatted with the entry, and None is no file.
    """

    def __init__(
        self,
        keys: Sequence[str] | None = None,
        trigger: Any = (1, "epoch"),
        postprocess: Callable[[dict[str, Any]], Any] | None = None,
        filename: str | None = None,
        *,
        log_name: str | None = "log",
    ) -> None:
        self._period, self._postprocess = Period(keys, trigger), postprocess
        self._filename = filename or log_name
        self.log: list[dict[str, Any]] = []

    def __call__(self, trainer: Any) -> None:
        if not (self._period.add_and_check(trainer) or trainer.is_before_training):
            return
        self.log.append(entry := _entry(self._period, trainer))
        if self._postprocess is not None:
            self._postprocess(entry)
        if self._filename is not None and trainer.is_writer:
            with replacing(Path(trainer.out, self._filename.format(**entry))) as file:
                file.write(json.dumps(self.log, indent=4, default=float).encode())

    def _add_observation(self, trainer: Any) -> None:
        self._period.add(trainer)

    def serialize(self, serializer: Any) -> None:
        self._period.serialize(serializer)
        self.log[:] = json.loads(serializer("_log", json.dumps(self.log, default=float)))


class PrintReport(Extension):
    """Prints the columns `entries` of what is new in a `LogReport`: the trainer's by name, or its own."""

    def __init__(self, entries: Sequence[str], log_report: Any = "LogReport", out: Any = None) -> None:
        if isinstance(entries, str) or not isinstance(log_report, str | LogReport):
            rule, got = "be a list of keys, and a name or a LogReport", f"{entries!r} and {log_report!r}"
            raise bad_type("PrintReport", "entries and log_report", rule, got)
        self._entries, self._log_report, self._out = list(entries), log_report, out
        self._printed = 0

    def __call__(self, trainer: Any) -> None:
        if isinstance(report := self._log_report, str):
            report = trainer.get_extension(report)
        else:
            report(trainer)
        # The header is row 0.
        rows = [dict(zip(self._entries, self._entries)), *report.log][self._printed :]
        self._printed += len(rows)
        for row in rows if trainer.is_writer else ():
            line = "  ".join(_cell(row.get(key, "")).ljust(max(10, len(_cell(key)))) for key in self._entries)
            out = sys.stdout if self._out is None else self._out
            # tqdm's `write` hides its bars while it prints.
            (sys.modules["tqdm"].tqdm.write if sys.modules.get("tqdm") else print)(line.rstrip(), file=out)
            getattr(out, "flush", lambda: None)()

    def _add_observation(self, trainer: Any) -> None:
        if isinstance(self._log_report, LogReport):
            self._log_report._add_observation(trainer)

    def serialize(self, serializer: Any) -> None:
        if isinstance(self._log_report, LogReport):
            self._log_report.serialize(serializer["_log_report"])


class PlotReport(Extension):
    """Draws the means of `y_keys` against `x_key` whenever `trigger` fires, to `filename` or `file_name`.

    `postprocess(figure, axes, summary)` may change the picture. Without matplotlib it only warns.
    """

    def __init__(
        self,
        y_keys: str | Sequence[str],
        x_key: str = "iteration",
        trigger: Any = (1, "epoch"),
        postprocess: Callable[..., Any] | None = None,
        filename: str | None = None,
        marker: str = "x",
        grid: bool = True,
        *,
        file_name: str = "plot.png",
    ) -> None:
        check_flags(type(self).__name__, grid=grid)
        y_keys = [y_keys] if isinstance(y_keys, str) else y_keys
        self._data: dict[str, list[Any]] = {key: [] for key in y_keys}
        self._x_key, self._period = x_key, Period(dict.fromkeys([*self._data, x_key]), trigger)
        self._postprocess, self._filename = postprocess, filename or file_name
        self._marker, self._grid, self._draws = marker, grid, self.available()

    @staticmethod
    def available() -> bool:
        """Whether matplotlib is installed."""
        return _is_installed("matplotlib", "nothing is plotted")

    def __call__(self, trainer: Any) -> None:
        if not (self._period.add_and_check(trainer) or trainer.is_before_training):
            return
        summary, entry = self._period.summary, _entry(self._period, trainer)
        for key in self._data.keys() & entry.keys():
            self._data[key].append([entry[self._x_key], entry[key]])
        if not (self._draws and trainer.is_writer and any(self._data.values())):
            return
        # Not pyplot, which would choose a backend for the whole program.
        from matplotlib.figure import Figure

        axes = (figure := Figure()).add_subplot()
        axes.set_xlabel(self._x_key, parse_math=False)
        axes.grid(self._grid)
        for key, points in self._data.items():
            if points:  # matplotlib hides a label that starts with "_", and takes "$" for mathematics.
                label = (" " * key.startswith("_") + key).replace("$", r"\$")
                axes.plot(*zip(*points), marker=self._marker, label=label)
        if self._postprocess is not None:
            self._postprocess(figure, axes, summary)
        axes.legend(bbox_to_anchor=(1.02, 1), loc="upper left")
        figure.savefig(Path(trainer.out, self._filename), bbox_inches="tight")

    def _add_observation(self, trainer: Any) -> None:
        self._period.add(trainer)

    def serialize(self, serializer: Any) -> None:
        self._data |= json.loads(serializer(f"_plot_{self._filename}", json.dumps(self._data)))
        with contextlib.suppress(KeyError):  # Chainer does not save it.
            self._period.serialize(serializer)


class ProgressBar(Extension):
    """A tqdm bar that moves every `update_interval` iterations. Without tqdm it only warns.

    `training_length` is `(length, unit)`, by default that of the stop trigger.
    """

    def __init__(
        self, training_length: Any = None, update_interval: int = 100, bar_length: int = 50, out: Any = None
    ) -> None:
        self._interval = integer("ProgressBar", "update_interval", update_interval, least=1)
        self._length, self._out = training_length, out
        counts = "{n:.6g}/{total_fmt} {unit}s [{elapsed}<{remaining}]"
        self._format = f"{{l_bar}}{{bar:{bar_length}}}| {counts}"
        self._bar: Any = None

    def initialize(self, trainer: Any) -> None:
        get_length = getattr(trainer.stop_trigger, "get_training_length", lambda: (None, "iteration"))
        total, unit = self._length or get_length()
        counter = "epoch_detail" if unit == "epoch" else "iteration"
        self._now: Callable[[], float] = lambda: getattr(trainer.updater, counter)
        if trainer.is_writer:
            out, form = sys.stdout if self._out is None else self._out, self._format if total else None
            start = min(self._now(), total or sys.maxsize)
            self._bar = tqdm_bar(total=total, initial=start, unit=unit, file=out, bar_format=form)

    def __call__(self, trainer: Any) -> None:
        if trainer.updater.iteration % self._interval == 0:
            self._move()

    def _move(self) -> None:
        if self._bar is not None:
            self._bar.update(min(self._now(), self._bar.total or sys.maxsize) - self._bar.n)

    def finalize(self) -> None:
        self._move()
        if self._bar is not None:
            self._bar.close()


def tqdm_bar(*args: Any, **kwargs: Any) -> Any:
    """A tqdm bar, or None if tqdm is not installed."""
    has_tqdm = _is_installed("tqdm", "no progress is shown")
    return importlib.import_module("tqdm").tqdm(*args, **kwargs) if has_tqdm else None


def _cell(value: Any) -> str:
    """The text of a table cell, with line breaks and control characters escaped."""
    text = f"{value:g}" if isinstance(value, numbers.Real) else str(value)
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _is_installed(package: str, consequence: str) -> bool:
    if not (found := importlib.util.find_spec(package)):
        message = f"{package} is not installed, so {consequence}. Run pip install {package}"
        warnings.warn(message, stacklevel=3)
    return bool(found)


def _entry(period: Period, trainer: Any) -> dict[str, Any]:
    times = {"epoch": trainer.updater.epoch, "iteration": trainer.updater.iteration}
    return period.take_means() | times | {"elapsed_time": trainer.elapsed_time}
