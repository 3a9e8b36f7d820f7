"""The call of an op's `check_type_forward`."""

from typing import Any

from minigrad.backends.devices import Array
from minigrad.backends.settings import config


class InvalidType(ValueError):
    """The error for inputs that an op does not expect. Its message names the op and the inputs' types."""

    def __init__(self, expect: str, actual: str, msg: str | None = None) -> None:
        super().__init__(expect, actual, msg)
        self.expect, self.actual, self.msg = expect, actual, msg

    def __str__(self) -> str:
        return self.msg or f"expected {self.expect}, got {self.actual}"


class InTypes(tuple[Any, ...]):
    """The tuple of input arrays that `check_type_forward` gets."""

    def size(self) -> int:
        return len(self)


def check_types(node: Any, arrays: list[Array]) -> None:
    try:
        if config.type_check:
            node.check_type_forward(InTypes(arrays))
    except InvalidType as error:
        types = ", ".join("None" if a is None else f"{a.dtype} {a.shape}" for a in arrays)
        error.msg = f"{node.label}: {error}. The inputs are {types}"
        raise
