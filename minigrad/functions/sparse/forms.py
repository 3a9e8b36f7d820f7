"""Sums that are linear in some maps and in a table of weights, with every derivative in bounded memory.

An op is the gradient of such a *form* in its result. The backward of a gradient in a map is the same form
with that map replaced. That of a gradient in the places is the same form on the table's `tangent`. So a pass
of any order holds one block of the table at a time, and the graph keeps only maps and places.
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

# Operands go by number: the maps, of which the result is the last, and then the places.
Maps = dict[int, Array]


@dataclasses.dataclass
class Form(abc.ABC):
    shapes: tuple[Shape, ...]  # of the maps, each (N, C, ...)
    dtype: Any  # of the maps
    entries: int  # about how many weights there are

    @abc.abstractmethod
    def add(self, pattern: Any, weights: Array, given: Maps, out: Maps, products: Array | None) -> None:
        """Add one block's gradients to the maps in `out`, and put that in its weights into `products`.

        Maps are contiguous and channels-last. `products` is zeros, or None if it is not wanted. An operand
        may be absent or empty if its own gradient is all that is wanted.
        """


class Reads(NamedTuple):
    """Entries that count their cells from the start of a slice of those of `x`, and of the result's."""

    entries: Entries
    sources: slice
    targets: slice


class SparseForm(Form):
    """`sum(y[targets] * weights * x[sources])`. A weight of 0 reads nothing, which keeps NaN in its place."""

    def add(self, pattern: Reads, weights: Array, given: Maps, out: Maps, products: Array | None) -> None:
        def cells(maps: Maps, k: int) -> Array:
            return maps[k].reshape(1, -1, self.shapes[k][1])[:, pattern.targets if k else pattern.sources]

        family, entries = kernels(pattern.entries.sources), pattern.entries
        for k in out:
            family.add_entries(
                cells(given, 1 - k), entries if k else entries.transposed, weights, cells(out, k)
            )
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


def evaluate(form: Form, maps: Sequence[Variable], table: Table, places: Sequence[Variable]) -> Variable:
    """The form's last map, from the others. A table of one block is kept, and not computed again."""
    first, *more = itertools.islice(table(), 2)
    source: Table | _Kept = table
    if more:
        places = [place * 1 for place in places]  # Copies, as the caller may refill its own.
    else:
        pattern, weights = first.weigh(*places)
        source, places = _Kept(pattern, weights.size), [weights]
    if form.entries and any(place.requires_grad for place in places):
        maps = [ChannelsLast().apply((x,))[0] for x in maps[:1]] + list(maps[1:])
    operands = dict(enumerate(maps)) | dict(enumerate(places, len(maps) + 1))
    return _partials(form, source, operands, [len(maps)])[len(maps)]


def blockwise(
    function: Callable[..., Variable], places: Sequence[Variable], shape: Shape, bytes_each: int, dtype: Any
) -> Variable:
    """`function(*places)` as `dtype`, where each value of `shape` depends on its own part of the places."""
    count = math.prod(shape)
    if count <= (most := block_size(places[0].array, bytes_each, count)):
        return cast(function(*places), dtype)
    table = tiled(shape, most, lambda tile, *parts: (tile.flat, flatten(function(*parts))))
    return reshape(evaluate(_ValueForm(((1, count),), dtype, count), [], table, places), shape)


class _Kept(NamedTuple):
    """In place of a table: its one block, whose weights are an operand in which the form is linear."""

    pattern: Any
    size: int


def _partials(
    form: Form, table: Table | _Kept, operands: dict[int, Variable], wanted: list[int]
) -> dict[int, Variable]:
    linear = len(form.shapes) + isinstance(table, _Kept)
    given = sorted(k for k in operands if k >= linear or wanted != [k])
    varying = [k for k in given if operands[k].requires_grad]
    retained = [k for k in given if k >= linear or varying != [k]]
    node = _Partials(form, table, linear, given, retained, wanted)
    return dict(zip(wanted, node.apply([operands[k] for k in given])))


@dataclasses.dataclass(eq=False)
class _Partials(Op):
    """The form's gradients in the `wanted` operands, in one pass, as they share most of their work."""

    form: Form
    table: Table | _Kept
    linear: int  # The form is linear in the operands before this one.
    given: list[int]
    retained: list[int]
    wanted: list[int]

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs(map(self.given.index, self.retained))
        form, table, count = self.form, self.table, len(self.form.shapes)
        xp, dtype, arrays = array_module(inputs[0]), sum_dtype(form.dtype), dict(zip(self.given, inputs))
        maps = [k for k in self.wanted if k < count]
        slopes = {
            k: xp.zeros(table.size, dtype) if isinstance(table, _Kept) else xp.zeros_like(arrays[k])
            for k in self.wanted
            if k >= count
        }
        if not (form.entries and all(map(math.prod, form.shapes))):
            return tuple(
                xp.zeros(form.shapes[k], form.dtype) if k in maps else slopes[k] for k in self.wanted
            )
        out = {k: channels_last_zeros(xp, form.shapes[k], dtype, form.entries) for k in maps}
        given = {k: array_kernels(a).channels_last(a) for k, a in arrays.items() if k < count}
        if isinstance(table, _Kept):
            weights = xp.ascontiguousarray(arrays[count]) if count in arrays else xp.zeros(0, dtype)
            form.add(table.pattern, weights, given, out, slopes.get(count))
        else:
            places = {k: a for k, a in arrays.items() if k >= count}
            with using_config("enable_backprop", bool(slopes)):
                for block in table():
                    self._add(block, places, given, out, slopes)
        found = {k: move_channels_first(a.astype(form.dtype, copy=False)) for k, a in out.items()} | slopes
        return tuple(found[k] for k in self.wanted)

    def _add(self, block: Block, places: Maps, given: Maps, out: Maps, slopes: Maps) -> None:
        parts = {k: Variable(block.tile.of(a), requires_grad=k in slopes) for k, a in places.items()}
        pattern, weights = block.weigh(*parts.values())
        if not weights.size:
            return
        products = weights.xp.zeros(weights.size, weights.dtype) if slopes else None
        self.form.add(pattern, weights.xp.ascontiguousarray(weights.array), given, out, products)
        del pattern
        if slopes:
            for total, slope in zip(slopes.values(), grad([weights], [parts[k] for k in slopes], [products])):
                if slope is not None:
                    own = block.tile.of(total)
                    own += slope.array

    def backward(self, indexes: Indexes, grads: Sequence[Variable | None]) -> Gradients:
        operands = dict(zip(self.retained, self.get_retained_inputs()))
        asked, count = [self.given[i] for i in indexes], len(self.form.shapes)
        seeds = {k: g for k, g in zip(self.wanted, grads) if g is not None}
        terms = []
        for k, g in seeds.items():
            if k < self.linear and (others := [other for other in asked if other != k]):
                if k < count and config.enable_backprop and self.form.entries and others[-1] >= count:
                    (g,) = ChannelsLast().apply((g,))  # It is kept, for passes that each would transpose it.
                terms.append(_partials(self.form, self.table, operands | {k: g}, others))
        if moved := [k for k in seeds if k >= self.linear]:
            assert not isinstance(self.table, _Kept)
            directions = dict(enumerate((seeds[k] for k in moved), self.given[-1] + 1))
            table = tangent(self.table, [k - count for k in moved])
            terms.append(_partials(self.form, table, operands | directions, asked))
        totals: dict[int, Variable] = {}
        for k, term in itertools.chain(*(found.items() for found in terms)):
            totals[k] = totals[k] + term if k in totals else term
        return [totals.get(k) for k in asked]
