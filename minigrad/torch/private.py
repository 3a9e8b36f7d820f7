"""Queries that need torch's private names. If one is missing, the bridge is slower or raises."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad


def _lookup(module: str, *names: str) -> Any:
    try:
        owner = importlib.import_module(module)
    except ImportError:
        return None
    return next((getattr(owner, name) for name in names if hasattr(owner, name)), None)


def _or_default(query: Callable[[], Any] | None, default: bool) -> Callable[[], Any]:
    """`query` if it can be called with no arguments, and otherwise a function that returns `default`."""
    try:
        if query is not None:
            query()
            return query
    except Exception:
        pass
    return lambda: default


def _counts_dual_levels() -> bool:
    if getattr(forward_ad, "_current_level", None) != -1:
        return isinstance(getattr(forward_ad, "_current_level", None), int)  # Imported in forward mode.
    with torch.inference_mode(False), forward_ad.dual_level():
        return forward_ad._current_level >= 0


def _counts_versions() -> bool:
    with torch.inference_mode(False):
        x = torch.zeros(1, device="cpu")
        before = getattr(x, "_version", None)
        return before != getattr(x.add_(1), "_version", None)


COUNTS_DUAL_LEVELS = _counts_dual_levels()
# If not, a change in place cannot be seen, and the bridge computes on copies.
COUNTS_VERSIONS = _counts_versions()

# True is always safe for these two, and only costs memory.
is_transformed = _or_default(_lookup("torch._C", "_are_functorch_transforms_active"), True)
keeps_graph = _or_default(_lookup("torch._C._autograd", "_get_current_graph_task_keep_graph"), True)
_proxy_mode = _or_default(
    _lookup("torch.fx.experimental.proxy_tensor", "get_proxy_mode", "get_innermost_proxy_mode"), False
)


def may_have_tangents() -> bool:
    return not COUNTS_DUAL_LEVELS or getattr(forward_ad, "_current_level", 0) >= 0


def is_tracing() -> bool:
    """Whether a tracer is on, which sees only torch's own ops and would take our results for constants."""
    if torch.jit.is_tracing():
        return True
    mode = _proxy_mode()
    if mode is False:  # No answer. Every tracer overrides torch's functions, as do a few other modes.
        return torch.overrides.has_torch_function((_PLAIN,))
    return mode is not None


def version(x: torch.Tensor) -> int:
    """A counter that changes when `x` is written to, if `COUNTS_VERSIONS`."""
    return x._version


_PLAIN = torch.empty(0, device="cpu")
