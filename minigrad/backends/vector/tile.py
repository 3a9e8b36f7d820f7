"""The GEMM microkernel, or register tile: `c[m, :] = sum over k of a[rows[m] + depth[k]] * b[k, :]`.

Rows and depth are tables of offsets (an indirect GEMM), so one kernel serves any window, stride and layout
with no im2col copy of `a`. `b` is packed in *panels*, each as wide as the tile.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from minigrad.backends import blocks
from minigrad.backends.vector.code import Code, Value
from minigrad.backends.vector.program import LINE, Kernel, Program

HEIGHT = 6
_HEIGHTS = (HEIGHT, 5, 4, 2)
# The arguments that move along with the columns.
_BY_COLUMN = ("c", "scale", "bias", "residual")


def apply_epilogue(
    code: Code,
    sums: Sequence[Value],
    masks: Sequence[Value | None],
    scale: Value,
    bias: Value,
    residuals: tuple[Value, Sequence[Value]],
    slope: Value,
    column: Value,
) -> list[Value]:
    """`leaky_relu(sums * scale + bias + residual)`, without each part whose address is 0.

    The sums come row after row, with a vector for each mask. `residuals` has an address for each sum.
    """
    width, (residual, places) = code.unit.lanes * code.unit.size, residuals
    each = len(sums) // len(masks)

    def by_column(start: Value) -> list[Value]:
        return [code.load(start + column + j * width, mask) for j, mask in enumerate(masks)] * each

    def with_residual() -> list[Value]:
        return [s + code.load(place, mask) for s, place, mask in zip(sums, places, [*masks] * each)]

    def rectified() -> list[Value]:
        factor = code.broadcast(slope)
        # A slope of 0 must give 0 even for -inf.
        return [(s <= 0).where(((factor < 0) | (factor > 0)).where(s * factor, 0), s) for s in sums]

    sums = code.either(scale > 0, lambda: [s * v for s, v in zip(sums, by_column(scale))], sums)
    sums = code.either(bias > 0, lambda: [s + v for s, v in zip(sums, by_column(bias))], sums)
    sums = code.either(residual > 0, with_residual, sums)
    return code.either(slope > 0, rectified, sums)


@Kernel
def tile(
    code: Code,
    a: Value,
    rows: Value,
    row_count: Value,
    block: Value,
    depth: Value,
    depth_count: Value,
    b: Value,
    b_step: Value,
    b_panel: Value,
    ahead: Value,
    c: Value,
    c_rows: Value,
    columns: Value,
    add: Value,
    scale: Value,
    bias: Value,
    residual: Value,
    slope: Value,
    *,
    height: int,
    vectors: int,
    masked: bool,
    depthwise: bool,
) -> None:
    """Compute `c`, or with `add`, add to it. With `depthwise`, `a` has a value for each column.

    A `block` of rows stays in the cache while all panels pass over it.
    """
    size, lanes, _ = code.unit
    width = lanes * size

    def one_tile(row: Value, column: Value, panel: Value, share: Value) -> None:
        # A short last tile repeats its last row.
        indexes = [(row + m).at_most(row_count - 1) for m in range(height)]
        sources = [(a + column if depthwise else a) + code.int64(rows, i) for i in indexes]
        for i in indexes:
            for line in range(0, vectors * width, LINE):
                code.prefetch(c + column + code.int64(c_rows, i) + line)

        def step(k: Value, values: list[Value]) -> list[Value]:
            weights_at, coming, *sums = values
            offset = code.int64(k)
            weights = [code.load(weights_at + j * width, mask) for j, mask in enumerate(masks)]
            # Each tile of this panel prefetches a share of the next panel.
            code.prefetch(coming)
            for m, source in enumerate(sources):
                shared = None if depthwise else code.broadcast(source + offset)
                for j, mask in enumerate(masks):
                    factor = shared or code.load(source + offset + j * width, mask)
                    sums[m * vectors + j] += factor * weights[j]
            return [weights_at + b_step, coming + ahead, *sums]

        start = [panel, panel + b_panel + share * depth_count * ahead, *[code.zeros()] * (height * vectors)]
        sums = code.fold(depth, depth + depth_count * 8, 8, step, start)[2:]
        starts = [code.int64(c_rows, i) + column for i in indexes]
        places, every = [start + j * width for start in starts for j in range(vectors)], masks * height
        sums = code.either(
            add > 0, lambda: [s + code.load(c + p, m) for s, p, m in zip(sums, places, every)], sums
        )

        def with_epilogue() -> list[Value]:
            residuals = residual, [residual + p for p in places]
            return apply_epilogue(code, sums, masks, scale, bias, residuals, slope, column)

        sums = code.either((scale | bias | residual | slope) > 0, with_epilogue, sums)
        for total, place, mask in zip(sums, places, every):
            code.store(c + place, total, mask)

    last = code.first_lanes(columns - (vectors - 1) * lanes) if masked else None
    masks = [None] * (vectors - 1) + [last]
    for top in code.range(0, row_count, block):
        for column in code.range(0, columns, vectors * lanes):
            for row in code.range(top, (top + block).at_most(row_count), height):
                one_tile(row, column * size, b + column // code.unit.panel * b_panel, (row - top) // height)


@functools.lru_cache(maxsize=1024)
def height_for(rows: int) -> int:
    """The height that wastes least. Under 4 rows, the sums wait for one another and gain little."""
    return min(_HEIGHTS, key=lambda height: -(-rows // height) * (max(height, 3.5) + 0.3))


def multiply(
    program: Program, row_count: int, columns: int, b_panel: int, depthwise: Any = False, **args: Any
) -> None:
    """Call `tile` for the whole panels, and then for the columns that are left."""
    size, lanes, vectors = unit = program.unit
    if not row_count:
        return
    height = height_for(row_count)
    args.setdefault("b_step", unit.panel * size)
    # A depthwise product uses nothing twice, so it reads memory in its order.
    tiles = 1 if depthwise else min(max(blocks.BLOCK // 2 // max(args["depth_count"], 1), 48), 192) // height
    tiles = -(-row_count // height // -(-row_count // (height * (tiles + tiles // 2))))
    args["block"], args["ahead"] = tiles * height, min(-(-unit.panel * size // tiles), LINE)
    for first, count in whole_and_rest(columns, unit.panel):
        moves = {name: first * size for name in _BY_COLUMN + ("a",) * depthwise if args.get(name)}
        moves["b"] = first // unit.panel * b_panel
        program.call(
            tile,
            **args | {name: shifted(args[name], by) for name, by in moves.items()},
            row_count=row_count,
            columns=count,
            b_panel=b_panel,
            height=height,
            vectors=min(-(-count // lanes), vectors),
            masked=count % lanes > 0,
            depthwise=depthwise,
        )


def whole_and_rest(count: int, width: int) -> Iterator[tuple[int, int]]:
    """The start and count of the part that `width` divides, and of the rest, unless they are empty."""
    whole = count // width * width
    return ((first, n) for first, n in [(0, whole), (whole, count - whole)] if n)


def shifted(argument: int | tuple[int, int], by: int) -> int | tuple[int, int]:
    return (argument[0] + by, argument[1]) if isinstance(argument, tuple) else argument + by
