"""Sparse maps on a GPU. Only the scatter of picks has atomics, and not under `deterministic`."""

import math

import cupy
import numpy as np

from minigrad.backends.arrays.cuda import add_in_order, channels_last
from minigrad.backends.devices import Array, sum_dtype
from minigrad.backends.launch import Source, address, record
from minigrad.backends.layout import move_channels_first
from minigrad.backends.settings import config
from minigrad.functions.sparse.patterns import Members, Picks

SPARSE = Source("functions/sparse/sparse.cu")


def gather(x: Array, picks: Picks) -> Array:
    y = cupy.empty(picks.cells.shape, x.dtype)
    if y.size:
        SPARSE.launch("gather_picks", x.dtype, y.size, _packed(picks), channels_last(x), y)
    return move_channels_first(y)


def scatter(y: Array, picks: Picks) -> Array:
    batch, channels, *size = picks.shape
    x = cupy.zeros((batch, *size, channels), sum_dtype(y.dtype))
    if y.size:
        arguments = y.dtype, y.size, _packed(picks), channels_last(y)
        if config.deterministic:
            places, terms = cupy.empty(y.size, np.int64), cupy.empty(y.size, x.dtype)
            for corner in range(1 if picks.fractions is None else 4):
                SPARSE.launch("list_picks", *arguments, corner, places, terms)
                add_in_order(x, places, terms)
        else:
            SPARSE.launch("scatter_picks", *arguments, x)
    return move_channels_first(x.astype(y.dtype, copy=False))


def _packed(picks: Picks) -> Array:
    (_, channels, *size), count = picks.shape, picks.cells.size
    pointers = [0 if array is None else address(array) for array in picks[1:]]
    return record((*pointers, count, count // len(picks.cells), channels, math.prod(size), size[-1]))


def sum_members(x: Array, members: Members) -> Array:
    out = cupy.zeros((members.shape[0], x.shape[1]), x.dtype)
    _by_run("sum_members", x, members, members.targets, members.weights, out)
    return out


def best_members(x: Array, members: Members) -> Array:
    winners = cupy.empty((len(members.starts) - 1, x.shape[1]), np.int32)
    _by_run("best_members", x, members, winners)
    return winners


def _by_run(name: str, x: Array, members: Members, *others: Array) -> None:
    runs, channels = len(members.starts) - 1, x.shape[1]
    arguments = cupy.ascontiguousarray(x), members.starts, members.sources, runs, channels
    SPARSE.launch(name, x.dtype, runs * channels, *arguments, *others)
