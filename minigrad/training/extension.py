"""What a Trainer calls after an update."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

PRIORITY_WRITER = 300
"""For extensions that add to `trainer.observation`. A higher priority runs earlier."""
PRIORITY_EDITOR = 200
"""For extensions that change what is there."""
PRIORITY_READER = 100
"""For extensions that only read it. The default."""
PRIORITY_SNAPSHOT = -100


class Extension:
    """Define `__call__(trainer)`. `trigger`, `priority` and `default_name` are the defaults of `extend`."""

    trigger: Any = 1, "iteration"
    priority = PRIORITY_READER
    name: str | None = None

    @property
    def default_name(self) -> str:
        """The name of the class."""
        return type(self).__name__

    def __call__(self, trainer: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} defines no __call__")

    def initialize(self, trainer: Any) -> None:
        """Called before the first update of a run, and after any snapshot is loaded."""

    def finalize(self) -> None:
        """Called at the end of a run, also of one that fails."""

    def on_error(self, trainer: Any, exc: Exception, tb: Any) -> None:
        """Called before `finalize` if an update or an extension raises."""

    def serialize(self, serializer: Any) -> None:
        """Save or load the state for a snapshot, as in `self.count = serializer("count", self.count)`."""


def make_extension(
    trigger: Any = None,
    default_name: str | None = None,
    priority: int | None = None,
    finalizer: Callable[[], Any] | None = None,
    initializer: Callable[[Any], Any] | None = None,
    on_error: Callable[..., Any] | None = None,
) -> Callable[[Function], Function]:
    """A decorator that gives a function of the trainer the attributes of an `Extension`."""

    def decorate(function: Function) -> Function:
        vars(function).update(
            trigger=Extension.trigger if trigger is None else trigger,
            default_name=default_name or function.__name__,
            priority=Extension.priority if priority is None else priority,
            finalize=finalizer,
            initialize=initializer,
            on_error=on_error,
        )
        return function

    return decorate
