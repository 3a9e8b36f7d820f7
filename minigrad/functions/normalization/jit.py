"""Normalization on the thread pool."""

import numpy as np

from minigrad.backends.devices import Array
from minigrad.backends.threads import run
from minigrad.engine import Arrays
from minigrad.functions.normalization.cpu import update_running
from minigrad.functions.normalization.fused import normalize, normalize_backward
from minigrad.functions.normalization.passes import Passes

__all__ = ["combine", "moments", "normalize", "normalize_backward", "update_running"]


def moments(a: Array, centre_a: Array | None, b: Array, centre_b: Array | None) -> tuple[Array, Array]:
    passes = Passes(b)  # The forward's input, whose order the gradients should keep.
    _fill(passes.centres, centre_a, centre_b)
    a, b = passes.arranged(a), passes.arranged(b)
    run(lambda span: passes.moments(a, b, *span), passes.spans())
    totals = passes.parts.sum(axis=2)
    return totals[0], totals[1]


def combine(centre: Array | None, alpha: Array, a: Array, shift: Array, addend: Arrays = ()) -> Array:
    passes, (beta, b) = Passes(a), addend or (None, None)
    _fill(passes.tables, centre, alpha, shift, beta)
    a, b = passes.arranged(a), None if b is None else passes.arranged(b)
    out = np.empty(a.shape, a.dtype)
    run(lambda span: passes.combine(a, b, out, *span), passes.spans())
    return passes.restored(out)


def _fill(stacked: Array, *tables: Array | None) -> None:
    for row, table in zip(stacked, tables):
        if table is not None:
            row[...] = table
