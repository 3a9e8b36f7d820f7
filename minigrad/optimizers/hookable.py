"""The list of hooks that an optimizer and an update rule each keep."""

from collections.abc import Callable
from typing import Any

from minigrad._errors import bad_type, one_of

Hook = Callable[..., Any]


def never_writes(hook: Hook) -> bool:
    """Whether `hook` is known to leave gradient arrays as they are. A subclass does not inherit that."""
    return "_never_writes" in vars(type(hook))


class Hookable:
    def __init__(self) -> None:
        self._hooks: dict[str, tuple[str, Hook]] = {}

    def add_hook(self, hook: Hook, name: str | None = None, timing: str = "auto") -> None:
        """Call `hook` before ("pre") or after ("post") each update. Hooks run in the order of adding.

        An update rule calls `hook(rule, param)`. An optimizer calls `hook(optimizer)`, or the first form
        for each parameter if `hook.call_for_each_param` is true. "auto" is `hook.timing`, or else "pre".
        `name` must be new, and defaults to `hook.name` or the function's name.
        """
        if not callable(hook):
            raise bad_type("add_hook", "hook", "be callable", type(hook).__name__)
        if one_of("add_hook", "timing", timing, ("pre", "post", "auto")) == "auto":
            timing = one_of("add_hook", "hook.timing", getattr(hook, "timing", "pre"), ("pre", "post"))
        if name is None:
            name = str(getattr(hook, "name", getattr(hook, "__name__", type(hook).__name__)))
        if name in self._hooks:
            raise KeyError(f"add_hook: name must be new, got {name!r}")
        self._hooks[name] = timing, hook

    def remove_hook(self, name: str) -> None:
        """Stop calling the hook that was added under `name`."""
        if self._hooks.pop(name, None) is None:
            raise KeyError(f"remove_hook: name must be one of {list(self._hooks)}, got {name!r}")

    def _hooks_at(self, timing: str) -> list[Hook]:
        return [hook for when, hook in self._hooks.values() if when == timing]
