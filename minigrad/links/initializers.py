"""Ways to fill a parameter. Random ones draw from `rng`, or else from `numpy.random`."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad._errors import bad_type, bad_value, integer, is_sequence, one_of, real
from minigrad.backends.devices import Array, Shape, float_dtype, is_array, is_cuda
from minigrad.backends.placement import CPU, fill, get_device
from minigrad.backends.settings import config
from minigrad.links.initializer import Initializer, get_fans

__all__ = [
    "Constant",
    "GlorotNormal",
    "GlorotUniform",
    "HeNormal",
    "HeUniform",
    "Identity",
    "Initializer",
    "LeCunNormal",
    "LeCunUniform",
    "NaN",
    "Normal",
    "One",
    "Orthogonal",
    "Uniform",
    "Zero",
    "generate_array",
]


class Constant(Initializer):
    """A number, or an array that broadcasts to the parameter."""

    def __init__(self, fill_value: Any, dtype: Any = None) -> None:
        super().__init__(dtype)
        self.fill_value = CPU.send(fill_value) if is_cuda(fill_value) else fill_value

    def __call__(self, array: Array) -> None:
        try:
            values = np.broadcast_to(self.fill_value, array.shape)
        except ValueError:
            rule = f"broadcast to {array.shape}"
            raise bad_value("Constant", "fill_value", rule, f"shape {np.shape(self.fill_value)}") from None
        fill(array, values)


class Zero(Constant):
    """Fills with 0."""

    def __init__(self, dtype: Any = None) -> None:
        super().__init__(0, dtype)


class One(Constant):
    """Fills with 1."""

    def __init__(self, dtype: Any = None) -> None:
        super().__init__(1, dtype)


class NaN(Constant):
    """Fills with NaN, for values that must be loaded before they are used."""

    def __init__(self, dtype: Any = None) -> None:
        super().__init__(np.nan, dtype)


class Identity(Initializer):
    """`scale` times the identity, for a square matrix."""

    def __init__(self, scale: float = 1.0, dtype: Any = None) -> None:
        super().__init__(dtype)
        self.scale = real("Identity", "scale", scale)

    def __call__(self, array: Array) -> None:
        if array.ndim != 2 or array.shape[0] != array.shape[1]:
            raise bad_value("Identity", "the array", "be a square matrix", f"shape {array.shape}")
        fill(array, self.scale * np.eye(len(array)))


class _Random(Initializer):
    def __init__(self, scale: float = 1.0, dtype: Any = None, *, rng: Any = None) -> None:
        super().__init__(dtype)
        self.scale = real(type(self).__name__, "scale", scale, low=0)
        self.rng = rng

    def _normal(self, array: Array, variance: float) -> None:
        fill(array, (self.rng or np.random).normal(0, self.scale * math.sqrt(variance), array.shape))

    def _uniform(self, array: Array, squared_bound: float) -> None:
        bound = self.scale * math.sqrt(squared_bound)
        fill(array, (self.rng or np.random).uniform(-bound, bound, array.shape))

    def _fans(self, array: Array) -> tuple[int, int]:
        if array.ndim < 2:
            raise bad_value(type(self).__name__, "the array", "have at least 2 axes", f"shape {array.shape}")
        fan_in, fan_out = get_fans(array.shape)
        return max(fan_in, 1), max(fan_out, 1)


class Normal(_Random):
    """Normal values with standard deviation `scale`."""

    def __init__(self, scale: float = 0.05, dtype: Any = None, *, rng: Any = None) -> None:
        super().__init__(scale, dtype, rng=rng)

    def __call__(self, array: Array) -> None:
        self._normal(array, 1)


class LeCunNormal(_Random):
    """Normal values with standard deviation `scale * sqrt(1 / fan_in)`. The default for weights."""

    def __call__(self, array: Array) -> None:
        self._normal(array, 1 / self._fans(array)[0])


class GlorotNormal(_Random):
    """Normal values with standard deviation `scale * sqrt(2 / (fan_in + fan_out))`."""

    def __call__(self, array: Array) -> None:
        self._normal(array, 2 / sum(self._fans(array)))


class HeNormal(_Random):
    """Normal values with standard deviation `scale * sqrt(2 / fan)`, where `fan_option` chooses the fan."""

    def __init__(
        self, scale: float = 1.0, dtype: Any = None, fan_option: str = "fan_in", *, rng: Any = None
    ) -> None:
        super().__init__(scale, dtype, rng=rng)
        self.fan_option = one_of("HeNormal", "fan_option", fan_option, ("fan_in", "fan_out"))

    def __call__(self, array: Array) -> None:
        fan_in, fan_out = self._fans(array)
        self._normal(array, 2 / (fan_in if self.fan_option == "fan_in" else fan_out))


class Uniform(_Random):
    """Uniform values within `±scale`."""

    def __init__(self, scale: float = 0.05, dtype: Any = None, *, rng: Any = None) -> None:
        super().__init__(scale, dtype, rng=rng)

    def __call__(self, array: Array) -> None:
        self._uniform(array, 1)


class LeCunUniform(_Random):
    """Uniform values within `±scale * sqrt(3 / fan_in)`."""

    def __call__(self, array: Array) -> None:
        self._uniform(array, 3 / self._fans(array)[0])


class GlorotUniform(_Random):
    """Uniform values within `±scale * sqrt(6 / (fan_in + fan_out))`."""

    def __call__(self, array: Array) -> None:
        self._uniform(array, 6 / sum(self._fans(array)))


class HeUniform(_Random):
    """Uniform values within `±scale * sqrt(6 / fan_in)`."""

    def __call__(self, array: Array) -> None:
        self._uniform(array, 6 / self._fans(array)[0])


class Orthogonal(_Random):
    """`scale` times a random matrix of shape (out, all other axes) with orthonormal rows or columns.

    `mode` may demand rows ("projection"), columns ("embedding") or both ("basis"). "auto" takes the fewer.
    """

    def __init__(self, scale: float = 1.1, dtype: Any = None, mode: str = "auto", *, rng: Any = None) -> None:
        super().__init__(scale, dtype, rng=rng)
        self.mode = one_of("Orthogonal", "mode", mode, ("auto", "projection", "embedding", "basis"))

    def __call__(self, array: Array) -> None:
        rows, columns = math.prod(array.shape[:1]), math.prod(array.shape[1:])
        wide = columns > rows
        if rows != columns and self.mode not in ("auto", "projection" if wide else "embedding"):
            raise bad_value("Orthogonal", "the array", f"fit mode {self.mode!r}", f"shape {array.shape}")
        draw = (self.rng or np.random).normal(size=(rows, columns))
        q, r = np.linalg.qr(draw.T if wide else draw)
        q = q * np.copysign(self.scale, r.diagonal())  # These signs make all such matrices equally likely.
        fill(array, (q.T if wide else q).reshape(array.shape))


def generate_array(
    initializer: Callable[[Array], None], shape: Any, xp: Any = np, dtype: Any = None, device: Any = None
) -> Array:
    """A new array on `device`, or else of the module `xp`, filled by `initializer`.

    It is filled on the host, so one seed gives the same values on every device.
    """
    sizes: Shape = tuple(shape) if is_sequence(shape) else (shape,)
    sizes = tuple(integer("generate_array", "shape", size, least=0) for size in sizes)
    dtype = dtype_of(initializer) if dtype is None else float_dtype("generate_array", "dtype", dtype)
    array = np.empty(sizes, dtype)
    initializer(array)
    return xp.asarray(array) if device is None else get_device(device).send(array)


def dtype_of(initializer: object) -> np.dtype[Any]:
    dtype = getattr(initializer, "dtype", None)
    return config.dtype if dtype is None else float_dtype(type(initializer).__name__, "dtype", dtype)


def as_initializer(value: Any) -> Any:
    if value is None:
        return LeCunNormal()
    if isinstance(value, numbers.Real) or is_array(value):
        return Constant(value)
    if isinstance(value, type) or not callable(value):
        rule = "be an Initializer instance, a function, a number or an array"
        raise bad_type("Parameter", "initializer", rule, repr(value))
    return value


# Private in Chainer too, but layers that were derived from its own call it.
_get_initializer = as_initializer
