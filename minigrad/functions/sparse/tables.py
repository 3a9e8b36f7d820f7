"""Tables of weights that are too large to keep, and are computed from coordinates a block at a time.

The *coordinates* are the Variables that the weights depend on: grids, offsets, masks or boxes. Their leading
axes broadcast to one shape, which is cut into tiles.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from minigrad.backends import blocks
from minigrad.backends.devices import Array, Shape, is_cuda
from minigrad.backends.settings import config, force_backprop_mode
from minigrad.engine import Variable, grad

# Items in the smallest block, whatever the workspace. A block costs hundreds of calls.
MIN_BLOCK_SIZE = 256


class Tile(NamedTuple):
    """A part of an array that is contiguous in C order."""

    slices: tuple[slice, ...]  # of the leading axes
    flat: blocks.Span

    @property
    def shape(self) -> Shape:
        return tuple(s.stop - s.start for s in self.slices)

    def of(self, array: Array) -> Array:
        """A view of this part of an array whose leading axes broadcast to the whole."""
        return array[tuple(slice(None) if n == 1 else s for s, n in zip(self.slices, array.shape))]


class Block(NamedTuple):
    """A part of a table. `weigh` takes the tile's part of the coordinates, and gives pattern and weights."""

    tile: Tile
    weigh: Callable[..., tuple[Any, Variable]]


Table: TypeAlias = Callable[[], Iterable[Block]]


def block_size(like: Array, bytes_each: int, count: float = math.inf) -> int:
    """How many of `count` items go in a block. It is all of them if their table is small enough to keep."""
    kept = (blocks.WORKSPACE if is_cuda(like) else 128 * blocks.SCRATCH) // bytes_each
    # A GPU pays for each launch, and a CPU for each array that leaves the cache.
    return max(kept if count <= kept or is_cuda(like) else kept // 4, MIN_BLOCK_SIZE)


def tiles(shape: Shape, most: int) -> list[Tile]:
    """Cut an array of this shape into one or more tiles of at most `most` items, or else of one each."""
    whole, most = tuple(slice(0, n) for n in shape), max(most, 1)
    if math.prod(shape) <= most:
        return [Tile(whole, blocks.Span(0, math.prod(shape)))]
    axis = next(a for a in range(len(shape)) if math.prod(shape[a + 1 :]) <= most)
    inner, found = math.prod(shape[axis + 1 :]), []
    for line, outer in enumerate(itertools.product(*map(range, shape[:axis]))):
        for span in spans(shape[axis], most // inner):
            flat = blocks.Span(*((line * shape[axis] + end) * inner for end in span))
            found.append(Tile((*(slice(i, i + 1) for i in outer), span.slice, *whole[axis + 1 :]), flat))
    return found


def spans(count: int, most: int) -> list[blocks.Span]:
    """Cut `range(count)` into one or more spans of at most `most`."""
    return blocks.split(count, -(-count // most)) or [blocks.Span(0, 0)]


def tiled(shape: Shape, most: int, weigh: Callable[..., tuple[Any, Variable]]) -> Table:
    """The table with a block for each tile. `weigh` takes the tile, and then its coordinates."""
    found = [Block(tile, functools.partial(weigh, tile)) for tile in tiles(shape, most)]
    return lambda: found


def tangent(table: Table, wrt: Sequence[int]) -> Table:
    """The table of the weights' derivative along a direction in each of the coordinates `wrt`.

    Its coordinates are those of `table`, and then the directions.
    """

    def weigh(block: Block, *parts: Variable) -> tuple[Any, Variable]:
        coords, directions = list(parts[: -len(wrt)]), parts[-len(wrt) :]
        for i in wrt:
            coords[i] = coords[i] if coords[i].requires_grad else Variable(coords[i].array)
        # A backward is linear in its seed, so the backward of one is the forward derivative.
        with force_backprop_mode():
            pattern, weights = block.weigh(*coords)
        seed = Variable(weights.xp.zeros(weights.shape, weights.dtype))
        coord_grads = grad([weights], [coords[i] for i in wrt], [seed], enable_double_backprop=True)
        used = [i for i, gradient in enumerate(coord_grads) if gradient is not None]
        ends, starts = [coord_grads[i] for i in used], [directions[i] for i in used]
        (along,) = grad(ends, [seed], starts, enable_double_backprop=config.enable_backprop, unused="zeros")
        return pattern, along

    return lambda: (Block(block.tile, functools.partial(weigh, block)) for block in table())
