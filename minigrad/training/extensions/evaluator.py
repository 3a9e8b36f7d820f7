"""A pass over a validation set."""

import copy
from collections.abc import Callable
from typing import Any

from minigrad._errors import bad_value
from minigrad.backends.placement import get_device
from minigrad.backends.settings import no_backprop_mode, using_config
from minigrad.dataset import concat_examples
from minigrad.links.reporter import DictSummary, Reporter, report, report_scope
from minigrad.training.extension import PRIORITY_WRITER, Extension
from minigrad.training.extensions.reports import progress
from minigrad.training.updaters import arguments, named


class Evaluator(Extension):
    """Each epoch, calls `eval_func` or `target` on all batches, and reports the means of what that reports.

    Keys look like "validation/main/loss", and every batch counts the same. `config.train` is false meanwhile.
    `iterator` and `target` are one each or dicts, as in `StandardUpdater`. It can be called with no trainer.
    """

    trigger = 1, "epoch"
    priority = PRIORITY_WRITER
    default_name = "validation"

    def __init__(
        self,
        iterator: Any,
        target: Any,
        converter: Callable[..., Any] = concat_examples,
        device: Any = None,
        eval_hook: Callable[[Any], Any] | None = None,
        eval_func: Callable[..., Any] | None = None,
        *,
        progress_bar: bool = False,
    ) -> None:
        self._iterators, self._targets, self._progress_bar = named(iterator), named(target), progress_bar
        self.converter, self.eval_hook, self.eval_func = converter, eval_hook, eval_func
        self.device = None if device is None else get_device(device)

    def get_iterator(self, name: str) -> Any:
        """The iterator of that name."""
        return self._iterators[name]

    def get_all_iterators(self) -> dict[str, Any]:
        """The iterators by name."""
        return dict(self._iterators)

    def get_target(self, name: str) -> Any:
        """The link of that name."""
        return self._targets[name]

    def get_all_targets(self) -> dict[str, Any]:
        """The links by name."""
        return dict(self._targets)

    def __call__(self, trainer: Any = None) -> dict[str, Any]:
        reporter = Reporter()
        for name, target in self._targets.items():
            prefix = name if self.name is None else f"{self.name}/{name}"
            reporter.add_observer(prefix, target)
            reporter.add_observers(prefix, target.namedlinks(skipself=True))
        with reporter, using_config("train", False):
            means = self.evaluate()
        report(means)
        return means

    def evaluate(self) -> dict[str, Any]:
        """The means by key. Override this to evaluate in another way."""
        batches, summary = self._iterators["main"], DictSummary()
        if getattr(batches, "repeat", False):
            raise bad_value("Evaluator", "the iterator", "end", "one with repeat=True")
        if self.eval_hook is not None:
            self.eval_hook(self)
        if hasattr(batches, "reset"):
            batches.reset()
        else:
            batches = copy.copy(batches)
        func = self._targets["main"] if self.eval_func is None else self.eval_func
        if self._progress_bar and (bar := progress(batches, desc=self.name, leave=False)) is not None:
            batches = bar
        for batch in batches:
            observation: dict[str, Any] = {}
            with report_scope(observation), no_backprop_mode():
                args, kwargs = arguments(self.converter, batch, self.device)
                func(*args, **kwargs)
            summary.add(observation)
        return summary.compute_mean()

    def finalize(self) -> None:
        for iterator in self._iterators.values():
            iterator.finalize()

    def serialize(self, serializer: Any) -> None:
        """The iterators start anew each time, so all that lasts is the seed of their workers."""
        for name, iterator in self._iterators.items():
            if hasattr(iterator, "_serialize_seed"):
                iterator._serialize_seed(serializer[f"iterator:{name}"])
