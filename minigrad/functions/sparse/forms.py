"""Sums that are linear in some maps and in a table of weights, with every derivative in bounded memory.

An op is the gradient of such a *form* in its result. The backward of a gradient in a map is the same form
with that map replaced. That of a gradient in the coordinates is the same form on the table's `tangent`. So a
pass of any order holds one block of the table at a time, and the graph keeps only maps and coordinates.
"""

import abc
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from minigrad.backends import blocks
from minigrad.backends.arrays import kernels as array_kernels
from minigrad.backends.devices import Array, Shape, array_module, sum_dtype
from minigrad.backends.layout import move_channels_first
from minigrad.backends.settings import config, using_config
from minigrad.engine import Arrays, Gradients, Indexes, Op, Variable, grad
from minigrad.functions.shape import cast, flatten, reshape
from minigrad.functions.sparse import kernels
from minigrad.functions.sparse.nodes import ChannelsLast, channels_last_zeros
from minigrad.functions.sparse.patterns import Entries
from minigrad.functions.sparse.tables import Block, Table, block_size, tangent, tiled

# Operands go by number: the maps, of which the result is the last, and then the coordinates.
Maps = dict[int, Array]


@dataclasses.dataclass
class Form(abc.ABC):
    shapes: tuple[Shape, ...]  # of the maps, each (N, C, ...)
    dtype: Any  # of the maps
    entries: int  # about how many weights there are

    @abc.abstractmethod
    def add(self, pattern: Any, weights: Array, given: Maps, out: Maps, products: Array | None) -> None:
        """Add one block's gradients to the maps in `out`, and put its weights' gradient in `products`.

        Maps are contiguous and channels-last. `products` is zeros, or None if it is not wanted. An operand
        may be absent or empty if its own gradient is all that is wanted.
        """


class SlicedEntries(NamedTuple):
    """Entries between a slice of the cells of `x` and a slice of the result's. Each slice counts from 0."""

    entries: Entries
    sources: slice
    targets: slice


class SparseForm(Form):
    """`sum(y[targets] * weights * x[sources])`. A weight of 0 reads nothing, which avoids 0 * NaN."""

    def add(
        self, pattern: SlicedEntries, weights: Array, given: Maps, out: Maps, products: Array | None
    ) -> None:
        def cells(maps: Maps, k: int) -> Array:
            return maps[k].reshape(1, -1, self.shapes[k][1])[:, pattern.targets if k else pattern.sources]

        family, entries = kernels(pattern.entries.sources), pattern.entries
        for k in out:
            directed = entries if k else entries.transposed
            family.add_entries(cells(given, 1 - k), directed, weights, cells(out, k))
        if products is not None:
            family.products(cells(given, 0)[0], cells(given, 1)[0], entries, products)


class _ValueForm(Form):
    """`sum(y * weights)`, whose gradient in y is the table itself."""

    def add(
        self, pattern: blocks.Span, weights: Array, given: Maps, out: Maps, products: Array | None
    ) -> None:
        if out:
            out[0][0, pattern.slice] = weights
        if products is not None:
            products[...] = given[0][0, pattern.slice]


def evaluate(form: Form, maps: Sequence[Variable], table: Table, coords: Sequence[Variable]) -> Variable:
    """The form's last map, from the others. A table of one block is kept, and not computed again."""
    first, *more = itertools.islice(table(), 2)
    source: Table | _CachedBlock = table
    if more:
        coords = [coord * 1 for coord in coords]  # Copies, as the caller may refill its own.
    else:
        pattern, weights = first.weigh(*coords)
        source, coords = _CachedBlock(pattern, weights.size), [weights]
    if form.entries and any(coord.requires_grad for coord in coords):
        maps = [ChannelsLast().apply((x,))[0] for x in maps[:1]] + list(maps[1:])
    operands = dict(enumerate(maps)) | dict(enumerate(coords, len(maps) + 1))
    return _partials(form, source, operands, [len(maps)])[len(maps)]


def blockwise(
    function: Callable[..., Variable], coords: Sequence[Variable], shape: Shape, bytes_each: int, dtype: Any
) -> Variable:
    """`function(*coords)` as `dtype`, where each value of `shape` depends on its part of `coords`."""
    count = math.prod(shape)
    if count <= (most := block_size(coords[0].array, bytes_each, count)):
        return cast(function(*coords), dtype)
    table = tiled(shape, most, lambda tile, *parts: (tile.flat, flatten(function(*parts))))
    return reshape(evaluate(_ValueForm(((1, count),), dtype, count), [], table, coords), shape)


class _CachedBlock(NamedTuple):
    """The only block of a table, already computed. Its weights are an operand in which the form is linear."""

    pattern: Any
    size: int


def _partials(
    form: Form, table: Table | _CachedBlock, operands: dict[int, Variable], wanted: list[int]
) -> dict[int, Variable]:
    linear = len(form.shapes) + isinstance(table, _CachedBlock)
    given = sorted(k for k in operands if k >= linear or wanted != [k])
    varying = [k for k in given if operands[k].requires_grad]
    retained = [k for k in given if k >= linear or varying != [k]]
    node = _Partials(form, table, linear, given, retained, wanted)
    return dict(zip(wanted, node.apply([operands[k] for k in given])))


@dataclasses.dataclass(eq=False)
class _Partials(Op):
    """The form's gradients in the `wanted` operands, in one pass, as they share most of their work."""

    form: Form
    table: Table | _CachedBlock
    linear: int  # The form is linear in the operands before this one.
    given: list[int]
    retained: list[int]
    wanted: list[int]

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs(map(self.given.index, self.retained))
        form, table, wanted, count = self.form, self.table, self.wanted, len(self.form.shapes)
        xp, dtype, arrays = array_module(inputs[0]), sum_dtype(form.dtype), dict(zip(self.given, inputs))
        maps = [k for k in wanted if k < count]
        coord_grads = {
            k: xp.zeros(table.size, dtype) if isinstance(table, _CachedBlock) else xp.zeros_like(arrays[k])
            for k in wanted
            if k >= count
        }
        if not (form.entries and all(map(math.prod, form.shapes))):
            return tuple(
                coord_grads[k] if k in coord_grads else xp.zeros(form.shapes[k], form.dtype) for k in wanted
            )
        out = {k: channels_last_zeros(xp, form.shapes[k], dtype, form.entries) for k in maps}
        given = {k: array_kernels(a).channels_last(a) for k, a in arrays.items() if k < count}
        if isinstance(table, _CachedBlock):
            weights = xp.ascontiguousarray(arrays[count]) if count in arrays else xp.zeros(0, dtype)
            form.add(table.pattern, weights, given, out, coord_grads.get(count))
        else:
            coords = {k: a for k, a in arrays.items() if k >= count}
            with using_config("enable_backprop", bool(coord_grads)):
                for block in table():
                    self._add(block, coords, given, out, coord_grads)
        found = {
            k: move_channels_first(a.astype(form.dtype, copy=False)) for k, a in out.items()
        } | coord_grads
        return tuple(found[k] for k in wanted)

    def _add(self, block: Block, coords: Maps, given: Maps, out: Maps, coord_grads: Maps) -> None:
        parts = {k: Variable(block.tile.of(a), requires_grad=k in coord_grads) for k, a in coords.items()}
        pattern, weights = block.weigh(*parts.values())
        if not weights.size:
            return
        products = weights.xp.zeros(weights.size, weights.dtype) if coord_grads else None
        self.form.add(pattern, weights.xp.ascontiguousarray(weights.array), given, out, products)
        del pattern
        if coord_grads:
            gradients = grad([weights], [parts[k] for k in coord_grads], [products])
            for total, gradient in zip(coord_grads.values(), gradients):
                if gradient is not None:
                    own = block.tile.of(total)
                    own += gradient.array

    def backward(self, indexes: Indexes, grads: Sequence[Variable | None]) -> Gradients:
        operands = dict(zip(self.retained, self.get_retained_inputs()))
        asked, count = [self.given[i] for i in indexes], len(self.form.shapes)
        seeds = {k: g for k, g in zip(self.wanted, grads) if g is not None}
        terms = []
        for k, g in seeds.items():
            if k < self.linear and (others := [other for other in asked if other != k]):
                if k < count and config.enable_backprop and self.form.entries and others[-1] >= count:
                    (g,) = ChannelsLast().apply((g,))  # Once, and not in each later pass.
                terms.append(_partials(self.form, self.table, operands | {k: g}, others))
        if wrt := [k for k in seeds if k >= self.linear]:
            assert not isinstance(self.table, _CachedBlock)
            directions = dict(enumerate((seeds[k] for k in wrt), self.given[-1] + 1))
            table = tangent(self.table, [k - count for k in wrt])
            terms.append(_partials(self.form, table, operands | directions, asked))
        totals: dict[int, Variable] = {}
        for k, term in itertools.chain(*(found.items() for found in terms)):
            totals[k] = totals[k] + term if k in totals else term
        return [totals.get(k) for k in asked]
