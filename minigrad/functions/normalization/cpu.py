"""The passes of normalization in NumPy. Sums are in float64, since NumPy's are pairwise on one axis only."""

import numpy as np

from minigrad.backends.devices import Array


def sums(a: Array) -> Array:
    return a.sum(axis=2, dtype=np.float64)


def moments(a: Array, centre_a: Array | None, b: Array, centre_b: Array | None) -> tuple[Array, Array]:
    u = _centred(a, centre_a)
    v = u if b is a and centre_b is centre_a else _centred(b, centre_b)
    return sums(u), np.einsum("ncs,ncs->nc", u, v, dtype=np.float64)


def combine(
    centre: Array | None,
    alpha: Array,
    a: Array,
    shift: Array,
    beta: Array | None = None,
    b: Array | None = None,
) -> Array:
    if centre is None:
        out = np.multiply(a, _spread(alpha, a), out=np.empty_like(a))
    else:
        out = np.subtract(a, _spread(centre, a), out=np.empty_like(a))
        out *= _spread(alpha, a)
    out += _spread(shift, a)
    if beta is not None and b is not None:
        out += b * _spread(beta, a)
    return out


def decay_toward(running: Array, value: Array, decay: float) -> None:
    running[...] = decay * running.astype(np.float64) + (1 - decay) * value


def _centred(a: Array, centre: Array | None) -> Array:
    return a if centre is None else a - _spread(centre, a)


def _spread(table: Array, like: Array) -> Array:
    return table.astype(like.dtype, copy=False)[:, :, None]
