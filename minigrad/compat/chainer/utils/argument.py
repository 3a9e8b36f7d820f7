"""Keyword-only arguments, as Chainer's layers read them."""

from typing import Any

__all__ = ["assert_kwargs_empty", "check_unexpected_kwargs", "parse_kwargs"]


def check_unexpected_kwargs(kwargs: dict[str, Any], **unexpected: str) -> None:
    """Raise a ValueError for a key that is named in `unexpected`, with the message given there."""
    for name, message in unexpected.items():
        if name in kwargs:
            raise ValueError(message)


def parse_kwargs(
    kwargs: dict[str, Any], *name_and_values: tuple[str, Any], **unexpected: str
) -> tuple[Any, ...]:
    """Take from `kwargs` the value of each `(name, default)`. Any other key is an error."""
    values = tuple(kwargs.pop(name, default) for name, default in name_and_values)
    check_unexpected_kwargs(kwargs, **unexpected)
    if kwargs:
        raise TypeError(f"got unexpected keyword argument(s) {', '.join(map(repr, sorted(kwargs)))}")
    return values


def assert_kwargs_empty(kwargs: dict[str, Any]) -> None:
    """Raise a TypeError for any key."""
    parse_kwargs(kwargs)
