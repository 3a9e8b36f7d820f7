"""Variables that an optimizer updates."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from minigrad import initializers
from minigrad._state import Outline
from minigrad.backends.devices import Shape
from minigrad.variable import Variable

if TYPE_CHECKING:
    from minigrad.optimizers.base import UpdateRule

__all__ = ["Parameter"]


class Parameter(Variable):
    """A Variable filled by an initializer: now if the shape is known, else when `initialize` is called.

    `initializer` is an Initializer, a function that fills an array in place, a number or an array. An
    array also gives the shape, if there is none. None fills with NaN.
    """

    # What a link knows of the shape before its first input, with None for a size that it does not.
    _outline: Outline | None = None

    def __init__(
        self, initializer: Any = None, shape: int | Shape | None = None, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self.update_rule: UpdateRule | None = None
        if shape is None and isinstance(initializer, np.ndarray):
            self.initializer = initializers.Constant(initializer, initializer.dtype)
            self.array = np.require(initializer, requirements=["C", "W"])
            return
        self.initializer = initializers.as_initializer(np.nan if initializer is None else initializer)
        if shape is not None:
            self.initialize(shape)

    def initialize(self, shape: int | Shape) -> None:
        self.array = initializers.generate_array(self.initializer, shape)
        self.cleargrad()

    def _known_shape(self) -> Outline | None:
        return self._outline if self._array is None else self.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return initializers.dtype_of(self.initializer) if self._array is None else self._array.dtype
