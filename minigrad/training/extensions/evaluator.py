"""A pass over a validation set."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from minigrad._errors import bad_value, check_flags
from minigrad.backends.placement import CPU, device_scope, get_device
from minigrad.backends.settings import no_backprop_mode, using_config
from minigrad.dataset import concat_examples
from minigrad.links.copying import copy_to_device
from minigrad.links.reporter import DictSummary, Reporter, is_number, label_count, report, report_scope
from minigrad.links.state import attribute_field
from minigrad.training.extension import PRIORITY_WRITER, Extension
from minigrad.training.extensions.reports import tqdm_bar
from minigrad.training.updaters import as_named_dict, convert


class Evaluator(Extension):
    """Each epoch, calls `eval_func` or `target` on all batches, and reports the means of what that reports.

    Keys look like "validation/main/loss". A batch counts by its examples, or for a loss or an accuracy by the
    labels that are not ignored, or by the weight in a reported `(value, weight)`. Under MPI the means are
    over all ranks, if all have this extension. `config.train` is false meanwhile.
    `iterator` and `target` are one each or dicts, as in `StandardUpdater`. It can be called with no trainer.
    """

    trigger = 1, "epoch"
    priority = PRIORITY_WRITER
    default_name = "validation"
    _is_collective = True
    # While a Trainer calls it on every rank.
    _communicator: Any = None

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
        check_flags(type(self).__name__, progress_bar=progress_bar)
        self._iterators, self._targets = as_named_dict(iterator), as_named_dict(target)
        self._progress_bar = progress_bar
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
        with reporter, using_config("train", False), self._with_root_statistics(trainer):
            means = self.evaluate()
        report(means)
        return means

    @contextlib.contextmanager
    def _with_root_statistics(self, trainer: Any) -> Iterator[None]:
        if id(self) not in getattr(trainer, "_collective", ()):
            yield
            return
        # The model that is scored is the one that is saved: with the running statistics of rank 0.
        fields = {
            f"{name}{path}/{key}": attribute_field(link, key, link.device)
            for name, target in self._targets.items()
            for path, link in target.namedlinks()
            for key in link._persistent
        }
        own = {key: copy_to_device(f.value, CPU) for key, f in fields.items() if f.value is not None}
        replaced = trainer._communicator._broadcast_fields("bcast_data", fields)
        self._communicator = trainer._communicator
        try:
            yield
        finally:
            self._communicator = None
            for key in filter(replaced.get, own):
                fields[key].restore(np.asarray(own[key]))

    def evaluate(self) -> dict[str, Any]:
        """The means by key. Override this to evaluate in another way."""
        batches, summary = self._iterators["main"], _Means()
        if getattr(batches, "repeat", False):
            raise bad_value("Evaluator", "the iterator", "end", "one with repeat=True")
        if self.eval_hook is not None:
            self.eval_hook(self)
        if hasattr(batches, "reset"):
            batches.reset()
        else:
            batches = copy.copy(batches)
        func = self._targets["main"] if self.eval_func is None else self.eval_func
        if self._progress_bar and (bar := tqdm_bar(batches, desc=self.name, leave=False)) is not None:
            batches = bar
        for batch in batches:
            observation: dict[str, Any] = {}
            with report_scope(observation), no_backprop_mode():
                args, kwargs = convert(self.converter, batch, self.device)
                func(*args, **kwargs)
            summary.add(observation, _batch_size(batch, [*args, *kwargs.values()]))
        return summary.means_over_ranks(self._communicator)

    def finalize(self) -> None:
        for iterator in self._iterators.values():
            iterator.finalize()

    def serialize(self, serializer: Any) -> None:
        """Save or load the seeds of the iterators' workers. The iterators restart at each evaluation."""
        for name, iterator in self._iterators.items():
            if hasattr(iterator, "_serialize_seed"):
                iterator._serialize_seed(serializer[f"iterator:{name}"])


class _Means(DictSummary):
    def add(self, d: Any, examples: int = 1) -> None:
        for key, value in d.items():
            if is_number(value) and (count := label_count(value)) is not None:
                with device_scope(value.array):  # A mean over no labels may be NaN.
                    value = value.xp.where(value.xp.asarray(count > 0), value.array, 0), count
            super().add({key: value if isinstance(value, tuple) else (value, examples)})

    def means_over_ranks(self, communicator: Any) -> dict[str, Any]:
        """The means over all ranks, or over this one if `communicator` is None. An empty mean is 0."""
        sums = {key: (each._x, each._n) for key, each in self._summaries.items()}
        if communicator is not None:
            ranks = communicator.allreduce_obj([{key: list(map(float, pair)) for key, pair in sums.items()}])
            keys = dict.fromkeys(key for rank in ranks for key in rank)
            sums = {key: np.sum([rank[key] for rank in ranks if key in rank], 0).tolist() for key in keys}
        means = {}
        for key, (total, weight) in sums.items():
            with device_scope(total):
                means[key] = total / (weight + (weight == 0))
        return means


def _batch_size(batch: Any, arguments: list[Any]) -> int:
    """The number of examples. A user's iterator may give a list of stacked arrays, as torch's does."""
    shapes = [tuple(x.shape) for x in arguments if getattr(x, "ndim", 0) > 0]
    if isinstance(batch, list):
        is_stacked = len(batch) > 1 and shapes == [tuple(getattr(x, "shape", ())) for x in batch]
        if not is_stacked or len({shape[0] for shape in shapes}) > 1:
            return len(batch)
    return shapes[0][0] if shapes else 1
