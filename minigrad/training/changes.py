"""What a run has changed in its optimizers' settings, so that a snapshot can bring that back.

Only changes are kept. A setting that the run never touched is the resuming program's to choose.
"""

import contextlib
import json
import numbers
from typing import Any

from minigrad.optimizers.hyperparameters import Hyperparameter


class Changes:
    """Of hyperparameters, the numbers that hooks hold, and which parameters are frozen."""

    def __init__(self, updater: Any) -> None:
        self._updater = updater
        self._at_start: dict[str, Any] | None = None
        # From a snapshot: what each changed setting was when its run began, and what it had become.
        self._loaded: dict[str, list[Any]] = {}

    def start(self) -> None:
        if self._at_start is None:
            self._at_start = self._values()

    def resume(self) -> None:
        """Repeat the loaded changes, but not where the program now starts from another value."""
        now, places = self._values(), self._places()
        for key, (first, last) in self._loaded.items():
            owner, _, name = key.rpartition(":")
            if owner in places and now.get(key) == first:
                setattr(places[owner][0], name, last)
        self._loaded = {}

    def serialize(self, serializer: Any, is_running: bool) -> None:
        now = self._values()
        start = now if self._at_start is None else self._at_start
        changes = {key: [start.get(key), value] for key, value in now.items() if value != start.get(key)}
        text = json.dumps(changes | self._loaded)
        with contextlib.suppress(KeyError):  # Chainer's snapshots and those of version 0.1 lack it.
            # An extension that goes back to a snapshot keeps the settings that it has chosen.
            if (saved := serializer("changes", text)) != text and not is_running:
                self._loaded = json.loads(saved)

    def _places(self) -> dict[str, tuple[Any, list[str]]]:
        """Each object that has settings, with their names."""
        places = {}
        for name, optimizer in self._updater.get_all_optimizers().items():
            hookable = {name: optimizer}
            for path, param in optimizer.target.namedparams():
                places[f"{name}{path}"] = param, ["requires_grad"]
                if (rule := getattr(param, "update_rule", None)) is not None:
                    places[f"{name}{path}:rule"] = rule, ["enabled"]
                    hookable[f"{name}{path}"] = rule
            for key, owner in hookable.items():
                if isinstance(values := getattr(owner, "hyperparam", None), Hyperparameter):
                    places[f"{key}:hyperparam"] = values, list(vars(values))
                for hook_name, (_, hook) in getattr(owner, "_hooks", {}).items():
                    places[f"{key}:hook:{hook_name}"] = hook, list(getattr(hook, "__dict__", ()))
        return places

    def _values(self) -> dict[str, Any]:
        return {
            f"{key}:{name}": _plain(value)
            for key, (owner, names) in self._places().items()
            for name in names
            if not name.startswith("_") and isinstance(value := getattr(owner, name), numbers.Real)
        }


def _plain(number: Any) -> float:
    """What JSON can hold, of the same kind."""
    if isinstance(number, int):
        return number
    return int(number) if isinstance(number, numbers.Integral) else float(number)
