"""Batches of examples, in the order that Chainer gives for the same `numpy.random.seed`."""

import contextlib
import pickle
import warnings
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad._errors import bad_value, check_flags, integer, positive
from minigrad.backends import threads
from minigrad.backends.devices import Array
from minigrad.dataset import Iterator, read_example, stop_iteration_error

__all__ = ["MultiprocessIterator", "MultithreadIterator", "SerialIterator"]

Sampler = Callable[[Array, int], Any]


def _shuffled(order: Array, position: int) -> Array:
    return np.random.permutation(len(order))


class SerialIterator(Iterator):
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
        order_sampler: Sampler | None = None,
    ) -> None:
        check_flags(type(self).__name__, repeat=repeat, shuffle=shuffle is not None and shuffle)
        if shuffle is not None and order_sampler is not None:
            raise bad_value(type(self).__name__, "shuffle", "be None when there is an order_sampler", shuffle)
        self.dataset, self.repeat = dataset, repeat
        self.batch_size = integer(type(self).__name__, "batch_size", batch_size, least=1)
        shuffles = order_sampler is None and (shuffle is None or shuffle)
        self.order_sampler = _shuffled if shuffles else order_sampler
        self.reset()

    def reset(self) -> None:
        """Start again, at epoch 0."""
        self.current_position, self.epoch, self.is_new_epoch = 0, 0, False
        self._previous_epoch_detail = -1.0
        indexes = np.arange(len(self.dataset))
        self._order = None if self.order_sampler is None else self._new_order(self.order_sampler, indexes, 0)

    @staticmethod
    def _new_order(sampler: Sampler, order: Array, position: int) -> Array:
        try:
            return np.array(sampler(order, position))
        except StopIteration as error:
            raise stop_iteration_error("order_sampler") from error

    def __next__(self) -> list[Any]:
        size, self._previous_epoch_detail = self._epoch_size(), self.epoch_detail
        if not size and self.repeat:
            raise bad_value(type(self).__name__, "an epoch that repeats", "have examples", "none")
        if not size or (self.epoch and not self.repeat):
            raise StopIteration
        self.is_new_epoch = False
        indexes: list[int] = []
        first = self.epoch * size + self.current_position
        while len(indexes) < self.batch_size and (self.repeat or not self.epoch):
            start = self.current_position
            stop = self.current_position = min(size, start + self.batch_size - len(indexes))
            indexes += self._order_between(start, stop)
            if stop == size:
                self._finish_epoch(start)
        return self._read_batch(first, indexes)

    def _order_between(self, start: int, stop: int) -> Sequence[int]:
        return range(start, stop) if self._order is None else self._order[start:stop].tolist()

    def _read_batch(self, first: int, indexes: list[int]) -> list[Any]:
        """The examples at `indexes`. `first` counts the examples that were given before these."""
        return [read_example(self.dataset, i) for i in indexes]

    def _finish_epoch(self, position: int) -> None:
        if self.order_sampler is not None and self._order is not None:
            order = self._new_order(self.order_sampler, self._order, position)
            if len(order) != len(self._order):
                rule = f"give {len(self._order)} indexes every time"
                raise bad_value(type(self).__name__, "order_sampler", rule, len(order))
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

    def serialize(self, serializer: Any) -> None:
        for name in ("current_position", "epoch", "is_new_epoch", "_previous_epoch_detail"):
            setattr(self, name, serializer(name.lstrip("_"), getattr(self, name)))
        if self._order is not None:
            try:
                self._order = serializer("order", self._order)
            except KeyError as error:
                try:  # The key of Chainer's MultithreadIterator.
                    self._order = serializer("_order", self._order)
                except KeyError:
                    raise error from None


class _Prefetching(SerialIterator):
    """An iterator that prefetches, but only within an epoch, so that it shuffles when a serial one does."""

    _in_processes = False
    _workers: Any = None
    _stop: Callable[[], Any] | None = None
    dataset_timeout: float | None = None

    def __init__(self, count: int, n_prefetch: int, *serial: Any) -> None:
        self._count, self.n_prefetch = count, n_prefetch
        # For each example that has been asked for, as (seed, index): its task, and its position in that.
        self._asked: dict[tuple[int, int], tuple[Any, int]] = {}
        # It follows `numpy.random.seed`, and draws nothing.
        self._seed = zlib.crc32(pickle.dumps(np.random.get_state(legacy=False)))
        super().__init__(*serial)

    def reset(self) -> None:
        super().reset()
        self._seed = zlib.crc32(b"%d" % self._seed)

    def _read_batch(self, first: int, indexes: list[int]) -> list[Any]:
        stop = min(self.current_position + self.n_prefetch * self.batch_size, self._epoch_size())
        ahead = self._order_between(self.current_position, stop) if self.repeat or not self.epoch else []
        requests = [((self._seed << 32) + (first + i) % 2**32, n) for i, n in enumerate([*indexes, *ahead])]
        if self._workers and not (self._workers.are_local() and self._workers.dataset is self.dataset):
            self.finalize()
        try:
            self._submit(requests[: len(indexes)])
            self._submit(requests[len(indexes) :])
            batch = [self._result(*self._asked[request]) for request in requests[: len(indexes)]]
        except BaseException:
            self.finalize()
            raise
        self._asked = {request: self._asked[request] for request in requests[len(indexes) :]}
        if not first and self._order is None and self._workers.first_has_drawn:
            np.random.random()  # As a shuffle does. Otherwise the next new iterator would have the same seed.
        return batch

    def _submit(self, requests: list[tuple[int, int]]) -> None:
        if self._workers is None:
            from minigrad.training.workers import Workers

            self._workers = Workers(self.dataset, self._count, self._in_processes)
            self._stop = weakref.finalize(self, self._workers.close)
        new = [request for request in requests if request not in self._asked]
        size = -(-self.batch_size // self._count)
        for start in range(0, len(new), size):
            task = self._workers.submit(part := new[start : start + size])
            self._asked |= {request: (task, i) for i, request in enumerate(part)}

    def _result(self, task: Any, position: int) -> Any:
        try:
            task.exception(self.dataset_timeout)
        except TimeoutError:
            message = f"{type(self).__name__}: no batch has come in {self.dataset_timeout:g} s. Still waiting"
            warnings.warn(message, MultiprocessIterator.TimeoutWarning, stacklevel=2)
        return task.result()[position]

    def finalize(self) -> None:
        for task, _ in self._asked.values() if self._workers and self._workers.are_local() else ():
            task.cancel()
        if self._stop is not None:
            self._stop()
        self._workers, self._stop, self._asked = None, None, {}

    def serialize(self, serializer: Any) -> None:
        super().serialize(serializer)
        self._serialize_seed(serializer)

    def _serialize_seed(self, serializer: Any) -> None:
        with contextlib.suppress(KeyError):  # Chainer's iterators and a serial one have none.
            self._seed = serializer("seed", self._seed)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_workers": None, "_stop": None, "_asked": {}}


class MultithreadIterator(_Prefetching):
    """The batches of `SerialIterator`, each read by `n_threads` while the one before it is in use.

    An error of the data set is raised by the `next` that needs that example.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        repeat: bool = True,
        shuffle: bool | None = None,
        n_threads: int = 1,
        order_sampler: Sampler | None = None,
    ) -> None:
        self.n_threads = integer("MultithreadIterator", "n_threads", n_threads, least=1)
        super().__init__(self.n_threads, 1, dataset, batch_size, repeat, shuffle, order_sampler)


class MultiprocessIterator(_Prefetching):
    """As `MultithreadIterator`, with `n_processes`, by default one a core, and `n_prefetch` batches ahead.

    The generators of `numpy.random`, `random` and torch, and a transform's own, are seeded for each example.
    So it gets new noise, which is the same for any number of processes, and after a snapshot. A worker that
    dies is a RuntimeError, and a wait of more than `dataset_timeout` seconds is a `TimeoutWarning`.
    `shared_mem` and `maxtasksperchild` have no effect.
    """

    _in_processes = True

    class TimeoutWarning(RuntimeWarning):
        """No batch has arrived for `dataset_timeout` seconds."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        repeat: bool = True,
        shuffle: bool | None = None,
        n_processes: int | None = None,
        n_prefetch: int = 1,
        shared_mem: int | None = None,
        order_sampler: Sampler | None = None,
        dataset_timeout: float | None = 30.0,
        maxtasksperchild: int | None = None,
    ) -> None:
        op = "MultiprocessIterator"
        self.n_processes = integer(op, "n_processes", n_processes or threads.pool.size, least=1)
        if dataset_timeout is not None:
            self.dataset_timeout = positive(op, "dataset_timeout", dataset_timeout)
        n_prefetch = integer(op, "n_prefetch", n_prefetch, least=0)
        super().__init__(self.n_processes, n_prefetch, dataset, batch_size, repeat, shuffle, order_sampler)
