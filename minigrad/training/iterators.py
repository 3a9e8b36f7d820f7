"""Batches of examples, in the order that Chainer gives for the same `numpy.random.seed`."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from minigrad._errors import bad_value, integer
from minigrad.backends.devices import Array
from minigrad.links.slots import Slot, attribute_slot

__all__ = ["SerialIterator"]


def _shuffled(order: Array, position: int) -> Array:
    return np.random.permutation(len(order))


class SerialIterator:
    """Gives lists of `batch_size` examples of `dataset`, which is any sequence.

    With `repeat` it never ends, and a batch that passes the end of an epoch is filled from the next.
    Otherwise it ends after one epoch, whose last batch may be short. Each epoch is shuffled unless `shuffle`
    is False, or is ordered by `order_sampler(previous_order, position)`, which returns indexes.

    `epoch` counts finished epochs, `is_new_epoch` says whether the last batch finished one, and
    `current_position` counts the examples since then. `save_npz` and `load_npz` keep those and the order.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        repeat: bool = True,
        shuffle: bool | None = None,
        order_sampler: Callable[[Array, int], Any] | None = None,
    ) -> None:
        if shuffle is not None and order_sampler is not None:
            raise bad_value("SerialIterator", "shuffle", "be None when there is an order_sampler", shuffle)
        self.dataset, self.repeat = dataset, repeat
        self.batch_size = integer("SerialIterator", "batch_size", batch_size, least=1)
        self.order_sampler = (
            _shuffled if order_sampler is None and (shuffle is None or shuffle) else order_sampler
        )
        self.reset()

    def reset(self) -> None:
        """Start again, at epoch 0."""
        self.current_position, self.epoch, self.is_new_epoch = 0, 0, False
        self._previous_epoch_detail = -1.0
        indexes = np.arange(len(self.dataset))
        self._order = None if self.order_sampler is None else np.array(self.order_sampler(indexes, 0))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> list[Any]:
        size, self._previous_epoch_detail = self._epoch_size(), self.epoch_detail
        if not size and self.repeat:
            raise bad_value("SerialIterator", "an epoch that repeats", "have examples", "none")
        if not size or (self.epoch and not self.repeat):
            raise StopIteration
        self.is_new_epoch = False
        indexes: list[int] = []
        while len(indexes) < self.batch_size and (self.repeat or not self.epoch):
            start = self.current_position
            stop = self.current_position = min(size, start + self.batch_size - len(indexes))
            indexes += range(start, stop) if self._order is None else self._order[start:stop].tolist()
            if stop == size:
                self._finish_epoch(start)
        return [self.dataset[i] for i in indexes]

    def next(self) -> list[Any]:
        """The next batch."""
        return self.__next__()

    def _finish_epoch(self, position: int) -> None:
        if self.order_sampler is not None and self._order is not None:
            order = np.array(self.order_sampler(self._order, position))
            if len(order) != len(self._order):
                rule = f"give {len(self._order)} indexes every time"
                raise bad_value("SerialIterator", "order_sampler", rule, len(order))
            self._order = order
        self.current_position, self.epoch, self.is_new_epoch = 0, self.epoch + 1, True

    def _epoch_size(self) -> int:
        return len(self.dataset if self._order is None else self._order)

    @property
    def epoch_detail(self) -> float:
        """`epoch`, plus the finished fraction of the present one."""
        return self.epoch + self.current_position / max(self._epoch_size(), 1)

    @property
    def previous_epoch_detail(self) -> float | None:
        """`epoch_detail` before the last batch, or None before the first."""
        return None if self._previous_epoch_detail < 0 else self._previous_epoch_detail

    def finalize(self) -> None:
        """Nothing: there are no workers to stop."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.finalize()

    def _slots(self) -> dict[str, Slot]:
        names = ["current_position", "epoch", "is_new_epoch", "_previous_epoch_detail"]
        names += [] if self._order is None else ["_order"]
        return {name.lstrip("_"): attribute_slot(self, name) for name in names}
