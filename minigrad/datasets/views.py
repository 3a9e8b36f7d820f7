"""Data sets that are views of other sequences. None of them copies an example."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from minigrad._errors import bad_value, integer
from minigrad.dataset import DatasetMixin, iterate_examples, read_example


class TupleDataset:
    """Example i is the tuple of example i of each of `datasets`, which have the same length."""

    def __init__(self, *datasets: Any) -> None:
        self._datasets, self._length = datasets, _common_length("TupleDataset", dict(enumerate(datasets)))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        parts = tuple([read_example(dataset, index) for dataset in self._datasets])
        return list(zip(*parts)) if isinstance(index, slice) else parts

    __iter__ = iterate_examples


class DictDataset:
    """As `TupleDataset`, with examples that are dicts."""

    def __init__(self, **datasets: Any) -> None:
        self._datasets, self._length = datasets, _common_length("DictDataset", datasets)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        parts = {key: read_example(dataset, index) for key, dataset in self._datasets.items()}
        return [dict(zip(parts, row)) for row in zip(*parts.values())] if isinstance(index, slice) else parts

    __iter__ = iterate_examples


class TransformDataset(DatasetMixin):
    """Example i is `transform(dataset[i])`, computed each time that it is asked for."""

    def __init__(self, dataset: Any, transform: Callable[[Any], Any]) -> None:
        self._dataset, self._transform = dataset, transform

    def __len__(self) -> int:
        return len(self._dataset)

    def get_example(self, i: int) -> Any:
        return self._transform(self._dataset[i])


class ConcatenatedDataset(DatasetMixin):
    """The examples of each of `datasets` in turn."""

    def __init__(self, *datasets: Any) -> None:
        self._datasets = datasets

    def __len__(self) -> int:
        return sum(map(len, self._datasets))

    def get_example(self, i: int) -> Any:
        i, datasets = _checked_index(self, i), iter(self._datasets)
        while i >= len(dataset := next(datasets)):
            i -= len(dataset)
        return dataset[i]


class SubDataset(DatasetMixin):
    """`dataset[start:finish]`, or with `order`, a permutation, the examples at `order[start:finish]`."""

    def __init__(self, dataset: Any, start: int, finish: int, order: Any = None) -> None:
        op = "SubDataset"
        if not 0 <= integer(op, "start", start) <= integer(op, "finish", finish) <= len(dataset):
            raise bad_value(op, "start and finish", f"ascend within [0, {len(dataset)}]", (start, finish))
        if order is not None and len(order) != len(dataset):
            raise bad_value(op, "order", f"have the data set's length, {len(dataset)}", len(order))
        self._dataset, self._start, self._finish, self._order = dataset, start, finish, order

    def __len__(self) -> int:
        return self._finish - self._start

    def get_example(self, i: int) -> Any:
        i = self._start + _checked_index(self, i)
        return self._dataset[i if self._order is None else self._order[i]]


Split = tuple[SubDataset, SubDataset]


def split_dataset(dataset: Any, split_at: int, order: Any = None) -> Split:
    """The first `split_at` examples, in `order` if that is given, and the rest."""
    if integer("split_dataset", "split_at", split_at, least=0) > len(dataset):
        raise bad_value("split_dataset", "split_at", f"be at most the length, {len(dataset)}", split_at)
    return SubDataset(dataset, 0, split_at, order), SubDataset(dataset, split_at, len(dataset), order)


def split_dataset_random(dataset: Any, first_size: int, seed: int | None = None) -> Split:
    """`split_dataset` in a random order, which `seed` alone fixes."""
    return split_dataset(dataset, first_size, _permutation(dataset, seed))


def split_dataset_n(dataset: Any, n: int, order: Any = None) -> list[SubDataset]:
    """`n` parts of one length. The last `len(dataset) % n` examples are in none."""
    size = len(dataset) // integer("split_dataset_n", "n", n, least=1)
    return [SubDataset(dataset, i * size, (i + 1) * size, order) for i in range(n)]


def split_dataset_n_random(dataset: Any, n: int, seed: int | None = None) -> list[SubDataset]:
    """`split_dataset_n` in a random order, which `seed` alone fixes."""
    return split_dataset_n(dataset, n, _permutation(dataset, seed))


def get_cross_validation_datasets(dataset: Any, n_folds: int, order: Any = None) -> list[Split]:
    """`n_folds` pairs of a training and a test part. Each example is in one test part."""
    total, n_folds = len(dataset), integer("get_cross_validation_datasets", "n_folds", n_folds, least=1)
    order = np.arange(total) if order is None else order
    folds = itertools.pairwise(total * i // n_folds for i in range(n_folds, -1, -1))
    return [split_dataset(dataset, total - (stop - start), np.roll(order, -stop)) for stop, start in folds]


def get_cross_validation_datasets_random(dataset: Any, n_folds: int, seed: int | None = None) -> list[Split]:
    """`get_cross_validation_datasets` in a random order, which `seed` alone fixes."""
    return get_cross_validation_datasets(dataset, n_folds, _permutation(dataset, seed))


def _permutation(dataset: Any, seed: int | None) -> Any:
    return np.random.RandomState(seed).permutation(len(dataset))


def _common_length(op: str, datasets: Mapping[Any, Any]) -> int:
    lengths = {key: len(dataset) for key, dataset in datasets.items()}
    if len(set(lengths.values())) != 1:
        raise bad_value(op, "datasets", "be one or more, of one length", f"lengths {lengths}")
    return max(lengths.values())


def _checked_index(dataset: DatasetMixin, i: int) -> int:
    if not -(size := len(dataset)) <= i < size:
        raise IndexError(f"{type(dataset).__name__}: the index must be in [{-size}, {size}), got {i}")
    return i % size
