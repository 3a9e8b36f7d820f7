"""What a run has changed in its optimizers' settings, so that a snapshot can restore it.

Only changes are kept. The resuming program chooses any setting that the run never changed.
"""

import contextlib
import json
import numbers
from typing import Any

from minigrad.optimizers.hyperparameters import Hyperparameter


class SettingChanges:
    """The changes to hyperparameters, to the numbers that hooks hold, and to which parameters are frozen."""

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
        now, owners = self._values(), self._owners()
        for key, (first, last) in self._loaded.items():
            owner, _, name = key.rpartition(":")
            if owner in owners and now.get(key) == first:
                setattr(owners[owner][0], name, last)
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

    def _owners(self) -> dict[str, tuple[Any, list[str]]]:
        """Each object that has settings, with their names."""
        owners = {}
        for name, optimizer in self._updater.get_all_optimizers().items():
            hookable = {name: optimizer}
            for path, param in optimizer.target.namedparams():
                owners[f"{name}{path}"] = param, ["requires_grad"]
                if (rule := getattr(param, "update_rule", None)) is not None:
                    owners[f"{name}{path}:rule"] = rule, ["enabled"]
                    hookable[f"{name}{path}"] = rule
            for key, owner in hookable.items():
                if isinstance(values := getattr(owner, "hyperparam", None), Hyperparameter):
                    owners[f"{key}:hyperparam"] = values, list(vars(values))
                for hook_name, (_, hook) in getattr(owner, "_hooks", {}).items():
                    owners[f"{key}:hook:{hook_name}"] = hook, list(getattr(hook, "__dict__", ()))
        return owners

    def _values(self) -> dict[str, Any]:
        return {
            f"{key}:{name}": _json_number(value)
            for key, (owner, names) in self._owners().items()
            for name in names
            if not name.startswith("_") and isinstance(value := getattr(owner, name), numbers.Real)
        }


def _json_number(number: Any) -> float:
    """`number` as a Python bool, int or float, which JSON can hold."""
    if isinstance(number, int):
        return number
    return int(number) if isinstance(number, numbers.Integral) else float(number)
