"""Winograd's transforms, `matrix @ patch @ matrix.T`, generated with the matrix's numbers in the code.

On one side are *cells* of a channels-last array. For each patch, a table has the offsets of its rows and then
of its columns, and where their sum is negative the cell is off the map. On the other side are *planes*, one
for each entry of a transformed patch, whose channels lie in panels. One more plane has each patch's largest
magnitude, so that its products say how large the terms of a sum are even where they cancel.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from minigrad.backends.vector.code import Code, Value
from minigrad.backends.vector.program import Kernel, Program
from minigrad.backends.vector.tile import apply_epilogue, shifted, whole_and_rest
from minigrad.functions.convolution.checks import MARK, TINY, sum_level, suspects

Matrix = tuple[tuple[float, ...], ...]

OFF_THE_MAP = -(1 << 50)
# The weight of the last plane in a level. Its terms never cancel, so with more it would hide the others.
_PEAKS = 2.0**-5


class Planes(NamedTuple):
    """An address, the steps from one plane, patch and panel to the next, and the channels in a panel."""

    start: int
    plane: int
    patch: int
    panel: int
    width: int


class Rounding(NamedTuple):
    """Along one axis of a transform back: each plane's weight in the level, and each cell's error gain."""

    weights: tuple[float, ...]
    gains: tuple[float, ...]


def _times(matrix: Matrix, xs: list[Value]) -> list[Value]:
    """`matrix @ xs`. The rows or columns of points p and -p differ only in signs, and share their work."""
    known: dict[Any, Value] = {}

    def dot(terms: tuple[tuple[int, float], ...]) -> Value:
        if terms not in known:
            weights, parts = dict(terms), []
            while weights:
                weight = weights.pop(i := next(iter(weights)))
                x, twin = xs[i], weights.get(i + 1)
                if twin is not None and abs(twin) == abs(weight) and i % 2:
                    del weights[i + 1]
                    pair = x + xs[i + 1] if twin == weight else x - xs[i + 1]
                    x = known.setdefault((i, twin == weight), pair)
                parts.append((weight != 1, x if weight == 1 else x * weight))
            known[terms] = functools.reduce(operator.add, [x for _, x in sorted(parts, key=lambda p: p[0])])
        return known[terms]

    results = []
    for row in matrix:
        terms = tuple((i, weight) for i, weight in enumerate(row) if weight)
        even, odd = (tuple(term for term in terms if term[0] % 2 == parity) for parity in (0, 1))
        mirrored = tuple(-weight if i % 2 else weight for i, weight in enumerate(row))
        opposite = tuple(-weight for weight in mirrored)
        if even and odd and (mirrored in matrix or opposite in matrix):
            a, b = (dot(tuple((i, w if half[0][1] > 0 else -w) for i, w in half)) for half in (even, odd))
            signs = even[0][1] > 0, odd[0][1] > 0
            results.append(
                a + b if all(signs) else a - b if signs[0] else b - a if signs[1] else (a + b) * -1.0
            )
        else:
            results.append(dot(terms))
    return results


def _transform(
    matrix: Matrix, load: Callable[[int, int], Value], store: Callable[[int, list[Value]], None]
) -> None:
    side = len(matrix[0])
    columns = [_times(matrix, [load(i, j) for i in range(side)]) for j in range(side)]
    for i in range(len(matrix)):
        store(i, _times(matrix, [column[i] for column in columns]))


def _cells(
    code: Code, table: Value, patch: Value, side: int, start: Value, outside: Value
) -> list[list[Value]]:
    offsets = [code.int64(table, patch * (2 * side) + i) for i in range(2 * side)]
    places = [[row + column for column in offsets[side:]] for row in offsets[:side]]
    return [[(place >= 0).where(start + place, outside) for place in row] for row in places]


@Kernel
def _to_planes(
    code: Code,
    cells: Value,
    table: Value,
    count: Value,
    channels: Value,
    outside: Value,
    planes: Value,
    plane_step: Value,
    patch_step: Value,
    panel_step: Value,
    ahead: Value,
    *,
    matrix: Matrix,
    fetched: int,
    masked: bool,
    panel: int,
) -> None:
    """Transform `count` patches into planes.

    `outside` has a cell of zeros. The last `fetched` columns of the patch `ahead` are prefetched.
    """
    size, mask = code.unit.size, code.first_lanes(channels) if masked else None

    def one_vector(sources: list[list[Value]], channel: Value, to: Value) -> None:
        def store(i: int, row: list[Value]) -> None:
            for j, vector in enumerate(row):
                code.store(to + plane_step * (i * len(row) + j), vector)

        def load(i: int, j: int) -> Value:
            vector = code.load(sources[i][j] + channel * size, mask)
            if j >= len(matrix[0]) - fetched:
                code.prefetch(sources[i][j] + channel * size + ahead)
            peaks[j % 2] = abs(vector).at_least(peaks[j % 2])
            return vector

        peaks = [code.zeros()] * 2
        _transform(matrix, load, store)
        code.store(to + plane_step * len(matrix) ** 2, peaks[0].at_least(peaks[1]))

    for patch in code.range(0, count):
        sources = _cells(code, table, patch, len(matrix[0]), cells, outside)
        for c in code.range(0, channels, code.unit.lanes):
            one_vector(sources, c, planes + patch * patch_step + c // panel * panel_step + c % panel * size)


@Kernel
def _from_planes(
    code: Code,
    cells: Value,
    table: Value,
    count: Value,
    channels: Value,
    outside: Value,
    planes: Value,
    plane_step: Value,
    patch_step: Value,
    panel_step: Value,
    scale: Value,
    bias: Value,
    residual: Value,
    slope: Value,
    failed: Value,
    levels: Value,
    level_step: Value,
    marks: Value,
    mark_step: Value,
    ahead: Value,
    *,
    matrix: Matrix,
    rounding: Rounding,
    adds: bool,
    masked: bool,
    panel: int,
) -> None:
    """Transform `count` patches back from planes, and set `failed` if a sum is not finite.

    `outside` takes the cells that are off the map. The cells that lie `ahead` are prefetched. `levels` gets a
    row for each patch, and `marks` a row of suspects for each cell. With `adds`, the sums are not complete,
    so none is marked, and a residual is an earlier part of them whose levels are in `levels`.
    """
    size, mask = code.unit.size, code.first_lanes(channels) if masked else None
    side, tile, lanes = len(matrix[0]), len(matrix), code.unit.lanes
    weights, gains = rounding

    def one_vector(
        targets: list[list[Value]], addends: list[list[Value]], patch: Value, c: Value, start: Value
    ) -> None:
        checks, column = [], c * size
        # The level of each column of planes.
        parts: dict[int, Value] = {}

        def load(i: int, j: int) -> Value:
            vector = code.load(start + plane_step * (i * side + j), mask)
            parts[j] = abs(vector) * weights[i] + parts[j] if i else abs(vector) * weights[i]
            return vector

        @functools.cache
        def level() -> Value:
            peaks = code.load(start + plane_step * side**2, mask) * _PEAKS
            total = functools.reduce(lambda total, j: parts[j] * weights[j] + total, parts, peaks)
            place = levels + patch * level_step + column
            if adds:
                (total,) = code.either(residual > 0, lambda: [sum_level(total, code.load(place))], [total])
            code.store(place, total)
            return total

        def store(i: int, row: list[Value]) -> None:
            checks.append(functools.reduce(operator.add, row))
            residuals = residual, [addend + column for addend in addends[i]]
            results = apply_epilogue(code, row, [mask], scale, bias, residuals, slope, column)
            for target, vector in zip(targets[i], results):
                code.store(target + column, vector, mask)
                code.prefetch(target + column + ahead, to_write=True)
            for j, sums in enumerate(() if adds else row):
                own = marks + (patch * tile**2 + i * tile + j) * mark_step + c // lanes * (MARK // 8)
                code.store(own, suspects(code, sums, level(), TINY * gains[i] * gains[j]).truncated(MARK))

        _transform(matrix, load, store)
        level()
        with code.when(code.any_nan(functools.reduce(operator.add, checks) * 0.0)):
            code.store(failed, code.value(1))

    for patch in code.range(0, count):
        targets, addends = (_cells(code, table, patch, tile, start, outside) for start in (cells, residual))
        for c in code.range(0, channels, code.unit.lanes):
            start = planes + patch * patch_step + c // panel * panel_step + c % panel * size
            one_vector(targets, addends, patch, c, start)


def _call(
    kernel: Kernel, program: Program, matrix: Matrix, planes: Planes, channels: int, **args: Any
) -> None:
    size, lanes, _ = program.unit
    for first, count in whole_and_rest(channels, lanes):
        steps = dict.fromkeys(("cells", "scale", "bias", "residual", "levels"), first * size)
        steps["marks"] = first // lanes * MARK // 8
        program.call(
            kernel,
            **args | {name: shifted(args[name], by) for name, by in steps.items() if args.get(name)},
            channels=count,
            planes=planes.start + first // planes.width * planes.panel + first % planes.width * size,
            plane_step=planes.plane,
            patch_step=planes.patch,
            panel_step=planes.panel,
            matrix=matrix,
            masked=count < lanes,
            panel=planes.width,
        )


to_planes, from_planes = functools.partial(_call, _to_planes), functools.partial(_call, _from_planes)
