"""Updates on a GPU. Inside `batched`, all that share a formula, a dtype and a device take one launch."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import cupy
import numpy as np

from minigrad.backends.devices import Array
from minigrad.backends.launch import BLOCK, Source, address, parts, record

UPDATES = Source("optimizers/updates.cu")
_VALUES_PER_THREAD = 4  # as in updates.cu

_square = cupy.ElementwiseKernel("T g", "float64 y", "y = (double)g * (double)g", "minigrad_wide_square")

# The arrays and the scalars of one update.
_Update = tuple[Sequence[Array], Sequence[float]]
_pending: ContextVar[dict[tuple[str, Any, int], list[_Update]] | None] = ContextVar("pending", default=None)


@contextlib.contextmanager
def batched() -> Iterator[None]:
    """Delay the updates inside the block until its end, and then run them in any order."""
    pending: dict[tuple[str, Any, int], list[_Update]] = {}
    token = _pending.set(pending)
    try:
        yield
    finally:  # After an error too, as the rules so far have counted their step.
        _pending.reset(token)
        for (formula, _, device), updates in pending.items():
            with cupy.cuda.Device(device):
                _launch(formula, updates)


def _update(formula: str, arrays: Sequence[Array], scalars: Sequence[float]) -> None:
    w: Any = arrays[0]
    if (pending := _pending.get()) is None:
        _launch(formula, [(arrays, scalars)])
    elif w.size:
        pending.setdefault((formula, w.dtype, w.device.id), []).append((arrays, scalars))


def _launch(formula: str, updates: list[_Update]) -> None:
    entries, blocks = [], 0
    for arrays, scalars in updates:
        pointers = [*map(address, arrays), 0, 0, 0][:5]
        entries.append(record([blocks, arrays[0].size, *pointers, *[*map(float, scalars), *[0.0] * 6][:7]]))
        blocks += parts(arrays[0].size, BLOCK * _VALUES_PER_THREAD)
    table = cupy.asarray(np.frombuffer(b"".join(map(bytes, entries)), np.int64)) if len(entries) > 1 else None
    UPDATES.launch(formula, arrays[0].dtype, blocks * BLOCK, entries[0], table, len(entries))


def sgd(w: Array, g: Array, lr: float) -> None:
    _update("sgd", (w, g), (lr,))


def momentum(w: Array, g: Array, v: Array, lr: float, momentum: float) -> None:
    _update("momentum", (w, g, v), (lr, momentum))


def adam(w: Array, g: Array, m: Array, v: Array, scalars: tuple[float, ...]) -> None:
    _update("adam", (w, g, m, v), scalars)


def bounded_adam(w: Array, g: Array, m: Array, v: Array, vhat: Array, scalars: tuple[float, ...]) -> None:
    _update("bounded_adam", (w, g, m, v, vhat), scalars)


def rmsprop(w: Array, g: Array, ms: Array, scalars: tuple[float, ...]) -> None:
    _update("rmsprop", (w, g, ms), scalars)


def squared_norm(g: Array) -> Array:
    return _square(g).sum()
