"""Schedules of a hyperparameter. Their time counts the firings of their trigger."""

from typing import Any

from minigrad._errors import bad_value, real
from minigrad.training.extension import Extension


class _Shift(Extension):
    def __init__(self, attr: str, optimizer: Any) -> None:
        self._attr, self._optimizer, self._t = attr, optimizer, 0
        self._last_value: float | None = None

    def _value(self) -> float:
        raise NotImplementedError

    def _target_of(self, trainer: Any) -> Any:
        optimizer = trainer.updater.get_optimizer("main") if self._optimizer is None else self._optimizer
        if not hasattr(optimizer, self._attr):
            raise bad_value(type(self).__name__, "attr", "be an attribute of the optimizer", repr(self._attr))
        return optimizer

    def initialize(self, trainer: Any) -> None:
        if self._last_value is None:
            self._last_value = self._value()
        setattr(self._target_of(trainer), self._attr, self._last_value)

    def __call__(self, trainer: Any) -> None:
        self._t += 1
        self._last_value = self._value()
        setattr(self._target_of(trainer), self._attr, self._last_value)

    def serialize(self, serializer: Any) -> None:
        self._t, value = serializer("_t", self._t), serializer("_last_value", self._last_value)
        self._last_value = None if value is None else float(value)


class ExponentialShift(_Shift):
    """Sets the optimizer's `attr` to `init * rate**t`, up to `target`. `init` defaults to its value."""

    def __init__(
        self,
        attr: str,
        rate: float,
        init: float | None = None,
        target: float | None = None,
        optimizer: Any = None,
    ) -> None:
        super().__init__(attr, optimizer)
        self._rate, self._target = real("ExponentialShift", "rate", rate, low=0), target
        self._init: Any = init

    def initialize(self, trainer: Any) -> None:
        if self._init is None:
            self._init = getattr(self._target_of(trainer), self._attr)
        super().initialize(trainer)

    def _value(self) -> float:
        if self._t and self._last_value == self._target:  # The power would overflow in the end.
            return self._last_value or 0.0
        value = self._init * self._rate**self._t
        if self._t and self._target and (value / self._target > 1) == (self._rate > 1):
            return self._target
        return value


class LinearShift(_Shift):
    """Moves the optimizer's `attr` evenly across `value_range` during `time_range`, both (first, last)."""

    def __init__(self, attr: str, value_range: Any, time_range: Any, optimizer: Any = None) -> None:
        super().__init__(attr, optimizer)
        (self._first, self._last), (self._start, self._end) = value_range, time_range

    def _value(self) -> float:
        if not self._start < self._t < self._end:
            return self._first if self._t <= self._start else self._last
        return self._first + (self._t - self._start) / (self._end - self._start) * (self._last - self._first)
