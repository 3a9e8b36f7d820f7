"""The base classes of data sets and iterators, and converters from a list of examples to arrays."""

import functools
from collections.abc import Callable, Generator
from typing import Any, Self

import numpy as np

from minigrad._errors import bad_type, bad_value
from minigrad.backends.devices import is_array
from minigrad.backends.placement import device_of, get_device, one_device

__all__ = ["Converter", "DatasetMixin", "Iterator", "concat_examples", "converter", "to_device"]


def stop_iteration_error(source: str) -> RuntimeError:
    """The error that replaces a StopIteration, which an outer loop would take for the end of the data."""
    return RuntimeError(f"{source} raised StopIteration")


def read_example(dataset: Any, index: Any) -> Any:
    """`dataset[index]`, with an error in place of a StopIteration."""
    try:
        return dataset[index]
    except StopIteration as error:
        raise stop_iteration_error("the data set") from error


def iterate_examples(dataset: Any) -> Generator[Any]:
    """Each example. Python's own loop over a sequence would end at an IndexError inside a transform."""
    for i in range(len(dataset)):
        yield read_example(dataset, i)


class DatasetMixin:
    """Define `__len__` and `get_example`. A slice, a list or an array of indexes then gives a list."""

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} defines no __len__")

    def get_example(self, i: int) -> Any:
        """Example `i`. Past the end it raises IndexError."""
        raise NotImplementedError(f"{type(self).__name__} defines no get_example")

    def __getitem__(self, index: Any) -> Any:
        try:
            if isinstance(index, slice):
                index = range(len(self))[index]
            elif not (isinstance(index, list) or getattr(index, "ndim", 0) > 0):
                return self.get_example(index)
            return [self.get_example(i) for i in index]
        except StopIteration as error:
            raise stop_iteration_error("the data set") from error

    __iter__ = iterate_examples


class Iterator:
    """Define `__next__`, and for a Trainer `epoch`, `epoch_detail` and `is_new_epoch`."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        raise NotImplementedError(f"{type(self).__name__} defines no __next__")

    def next(self) -> Any:
        """The next batch."""
        return self.__next__()

    def finalize(self) -> None:
        """Stop any workers. The end of a `with` block calls this."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.finalize()

    def serialize(self, serializer: Any) -> None:
        """Save or load the position, as in `self.epoch = serializer("epoch", self.epoch)`."""


class Converter:
    """The base of converters whose `__call__(batch, device)` takes a `Device` or None, and not a number."""

    def __call__(self, batch: Any, device: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} defines no __call__")


def converter() -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator for a function `(batch, device)`, which then gets any device as a `Device`."""

    def decorate(func: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(func)
        def convert(batch: Any, device: Any = None, *args: Any, **kwargs: Any) -> Any:
            return func(batch, None if device is None else get_device(device), *args, **kwargs)

        return convert

    return decorate


def to_device(device: Any, x: Any) -> Any:
    """The array `x` on `device`, or as it is if that is None."""
    return x if device is None else get_device(device).send(x)


def concat_examples(batch: Any, device: Any = None, padding: Any = None) -> Any:
    """Stack examples along a new first axis, and send the result to `device` if that is given.

    Examples that are tuples or dicts give a tuple or dict of arrays. With `padding`, arrays of different
    shapes are extended at the end of each axis with that value. It may be a tuple or dict too.
    """
    if not len(batch):
        raise bad_value("concat_examples", "batch", "have examples", "none")
    first = batch[0]
    if not isinstance(first, tuple | dict):
        return to_device(device, _stack("the examples", list(batch), padding))
    keys = _keys(first)
    rule = f"have the entries {list(keys)}"
    for i, example in enumerate(batch):
        if _keys(example) != keys:
            raise bad_value("concat_examples", f"batch[{i}]", rule, list(_keys(example)))
    if isinstance(padding, tuple | dict) and not all(key in _keys(padding) for key in keys):
        raise bad_value("concat_examples", "padding", rule, padding)
    columns = {}
    for key in keys:
        value = padding[key] if isinstance(padding, tuple | dict) else padding
        columns[key] = to_device(device, _stack(f"entry {key!r}", [example[key] for example in batch], value))
    return columns if isinstance(first, dict) else tuple(columns.values())


def _keys(example: Any) -> Any:
    if isinstance(example, dict):
        return example.keys()
    return range(len(example) if isinstance(example, tuple) else 0)


def _stack(name: str, values: list[Any], padding: Any) -> Any:
    arrays = [value if is_array(value) else np.asarray(value) for value in values]
    if any(array.dtype.hasobject and not is_array(value) for array, value in zip(arrays, values)):
        raise bad_type("concat_examples", name, "be arrays or numbers", type(values[0]).__name__)
    shapes = list(dict.fromkeys(array.shape for array in arrays))
    if len(shapes) > 1 and (padding is None or len(set(map(len, shapes))) > 1):
        rule = "have one shape, or one number of axes and a padding"
        raise bad_value("concat_examples", name, rule, " and ".join(map(str, shapes)))
    xp = device_of(arrays[0]).xp
    with one_device("concat_examples", [(f"example {i}", array) for i, array in enumerate(arrays)]):
        if len(shapes) == 1:
            return xp.concatenate([array[None] for array in arrays])
        dtype = np.result_type(*{array.dtype for array in arrays})
        stacked = xp.full((len(arrays), *map(max, zip(*shapes))), padding, dtype)
        for i, array in enumerate(arrays):
            stacked[(i, *map(slice, array.shape))] = array
        return stacked
