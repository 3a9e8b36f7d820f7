"""Plans for Winograd's method: transforms into planes, the register tile on each plane, and a transform back.

A tile's outputs share their rounding, and would share a NaN or an infinity. So a program raises its alarm if
a result is not finite, and the caller then uses the direct method.
"""

import functools
import itertools
from typing import Any

import numpy as np

from minigrad.backends import blocks
from minigrad.backends.blocks import Span
from minigrad.backends.devices import Array, Shape
from minigrad.backends.vector import streams
from minigrad.backends.vector.program import ALARM, Program, odd_lines
from minigrad.backends.vector.tile import HEIGHT, multiply
from minigrad.functions.convolution.methods import Method
from minigrad.functions.convolution.packing import (
    OPERAND,
    RESULT,
    SOURCE,
    Problem,
    Weights,
    finishing,
    unpack,
)
from minigrad.functions.convolution.transforms import OFF_THE_MAP, Planes, from_planes, to_planes

# The source's channels whose weights are transformed together.
_DEPTH = 64


class _Layout:
    """The tables and scratch memory of one program."""

    def __init__(self, program: Program, problem: Problem, method: Method, transposed: bool) -> None:
        self.program, self.problem, self.method = program, problem, method
        self.window, self.size, self.planes = problem.window, program.unit.size, method.side**2
        self.origins = method.origins(self.window, transposed)
        self.tiles = problem.batch * len(self.origins[0]) * len(self.origins[1])
        self.phases = list(np.ndindex(self.window.stride))
        widest = max(problem.inputs, problem.outputs) + program.unit.panel
        self.zeros, self.unused = program.table(np.zeros(widest)), program.scratch(widest * self.size)

    def small(self, side: int, shift: int = 0) -> list[int]:
        """The table of a patch at each tile, in the small map."""
        places = [first[:, None] + np.arange(side) + shift for first in self.origins]
        return [self._table(places, self.window.small, self.problem.outputs)]

    def large(self, side: int) -> list[int]:
        """The same for each phase of the large map."""
        stride, tables = self.window.stride[0], []
        for phase in self.phases:
            axes = zip(self.origins, phase, self.window.before)
            places = [(first[:, None] + np.arange(side)) * stride + p - before for first, p, before in axes]
            tables.append(self._table(places, self.window.large, self.problem.inputs))
        return tables

    def _table(self, places: list[Array], shape: Shape, channels: int) -> int:
        cell = channels * self.size
        rows, columns = map(_on_map, places, shape, (shape[1] * cell, cell))
        images = np.arange(self.problem.batch)[:, None, None, None] * (shape[0] * shape[1] * cell)
        return self.program.table(
            np.concatenate(np.broadcast_arrays(images + rows[:, None], columns), axis=-1)
        )

    def kernels(self, count: int, channel: int, tap: int, flipped: bool = False) -> list[int]:
        """For each phase, the table of its kernel for `count` channels. `channel` and `tap` are steps."""
        ksize, order = self.window.ksize[0], np.arange(self.method.taps)[:: -1 if flipped else 1]
        tables = []
        for phase in self.phases:
            places = [order * self.window.stride[0] + p for p in phase]
            rows, columns = map(_on_map, places, (ksize, ksize), (ksize * tap, tap))
            both = np.broadcast_arrays(np.arange(count)[:, None] * channel + rows, columns)
            tables.append(self.program.table(np.hstack(both)))
        return tables

    def pitch(self, channels: int) -> int:
        """Channels fill whole vectors, so that a transform may store all lanes."""
        return (channels + -channels % self.program.unit.lanes) * self.size

    def in_rows(self, count: int, width: int, shared: bool = False) -> Planes:
        """Planes whose `count` patches are rows of `width` bytes: the tile's `a` or `c`."""
        plane = odd_lines(count * odd_lines(width))
        start = self.program.scratch(self.planes * plane, shared)
        return Planes(start, plane, odd_lines(width), self.program.unit.panel * self.size)

    def in_panels(self, count: int, columns: int, shared: bool = False) -> Planes:
        """The tile's `b`."""
        row = self.program.unit.panel * self.size
        plane = odd_lines(-(-columns // self.program.unit.panel) * odd_lines(count * row))
        return Planes(self.program.scratch(self.planes * plane, shared), plane, row, odd_lines(count * row))

    def part(self, planes: Planes, patch: int = 0, column: int = 0) -> Planes:
        panels, rest = divmod(column, self.program.unit.panel)
        return planes._replace(
            start=planes.start + patch * planes.patch + panels * planes.panel + rest * self.size
        )

    def spread(
        self, name: str, cells: int, tables: list[int], tiles: Span, channels: int, planes: Planes
    ) -> None:
        """Transform some tiles of a map. Its phases follow one another as channels."""
        matrix = self.method.matrix(name)
        for i, table in enumerate(tables):
            given = {
                "table": table + 16 * len(matrix[0]) * tiles.start,
                "count": tiles.size,
                "outside": self.zeros,
            }
            to = self.part(planes, column=i * self.pitch(channels) // self.size)
            to_planes(self.program, matrix, to, channels, cells=cells, **given)

    def multiply(self, a: Planes, b: Planes, c: Planes, count: int, columns: int, **given: Any) -> None:
        operands = {"a": (a.start, a.plane), "b": (b.start, b.plane), "c": (c.start, c.plane)}
        multiply(self.program, count, columns, b.panel, times=self.planes, **operands, **given)


def _on_map(places: Array, size: int, step: int) -> Array:
    return np.where((places >= 0) & (places < size), places * step, OFF_THE_MAP)


def plan_map(
    program: Program, problem: Problem, method: Method, transposed: bool, finish: tuple[bool, ...]
) -> None:
    """All tasks share the planes of the weights or those of the source, whichever are smaller."""
    layout, (size, _, _), panel = (
        _Layout(program, problem, method, transposed),
        program.unit,
        program.unit.panel,
    )
    if transposed:
        depth, columns = problem.outputs, problem.inputs
        sources, results = layout.small(method.side, 1 - method.taps), layout.large(method.tile)
    else:
        depth, columns = problem.inputs, problem.outputs
        sources, results = layout.large(method.side), layout.small(method.tile)
    tiles, taps, pitch = layout.tiles, problem.window.taps, layout.pitch(depth)
    depth_spans = blocks.in_steps(depth, 16, most=min(max(_DEPTH // len(sources), 16), blocks.PANEL))
    deepest = max(span.size for span in depth_spans)
    weights = Weights(program, problem.inputs, np.arange(taps), transposed)
    packed = program.scratch(weights.panel(deepest))
    kernels = functools.cache(lambda n: layout.kernels(n, weights.row, n * weights.row, transposed))
    tasks = blocks.task_count(layout.planes * (tiles + 8) * depth * columns * len(layout.phases))

    def transform_weights(deep: Span, some: Span, targets: list[Planes]) -> None:
        weights.pack(OPERAND, deep, some, packed)
        for table, target in zip(kernels(deep.size), targets, strict=True):
            given = {"table": table, "count": deep.size, "outside": layout.zeros}
            to_planes(program, method.matrix("G"), target, some.size, cells=packed, **given)

    def collect(planes: Planes, table: int, chunk: Span, some: Span) -> None:
        column = some.start * size
        given = {
            "table": table + 16 * method.tile * chunk.start,
            "count": chunk.size,
            "outside": layout.unused,
        }
        given |= finishing(finish, column)
        from_planes(
            program, method.matrix("AT"), planes, some.size, cells=RESULT + column, alarm=ALARM, **given
        )

    @functools.cache
    def depths(count: int) -> dict[str, int]:
        table = np.arange(len(sources))[:, None] * pitch + np.arange(count) * size
        return {"depth": program.table(table), "depth_count": table.size}

    panels = [Span(start, min(start + panel, columns)) for start in range(0, columns, panel)]
    if tiles <= min(columns * len(results) // 2, blocks.PANEL // 2) and len(panels) > 1:
        V, M = (
            layout.in_rows(tiles, len(sources) * pitch, shared=True),
            layout.in_rows(tiles, len(results) * weights.row),
        )
        U = layout.in_panels(len(sources) * deepest, len(results) * panel)
        rows = {"rows": program.steps(tiles, V.patch), "c_rows": program.steps(tiles, M.patch)}
        for chunk in blocks.split(tiles, min(tasks, 8)):
            program.task()
            layout.spread("BT", SOURCE, sources, chunk, depth, layout.part(V, chunk.start))
        program.barrier()
        for some in panels:
            program.task()
            for deep in depth_spans:
                places = itertools.product(range(len(sources)), range(len(results)))
                transform_weights(deep, some, [layout.part(U, i * deep.size, j * panel) for i, j in places])
                for j in range(len(results)):
                    a, b, c = (
                        layout.part(V, 0, deep.start),
                        layout.part(U, 0, j * panel),
                        layout.part(M, 0, j * panel),
                    )
                    layout.multiply(
                        a, b, c, tiles, some.size, add=deep.start > 0, **rows, **depths(deep.size)
                    )
            for j, table in enumerate(results):
                collect(layout.part(M, 0, j * panel), table, Span(0, tiles), some)
        return

    Us = [layout.in_panels(len(sources) * depth, columns, shared=True) for _ in results]
    for some in panels:
        program.task()
        for deep in depth_spans:
            pairs = itertools.product(range(len(sources)), Us)
            transform_weights(
                deep, some, [layout.part(U, i * depth + deep.start, some.start) for i, U in pairs]
            )
    program.barrier()
    # Each chunk of tiles reads all of the weights' planes, so larger weights take longer chunks.
    most = min(max(len(sources) * depth * columns // 512, 12), 48, blocks.PANEL)
    chunks = blocks.in_steps(tiles, HEIGHT, min(tasks, 2), most=most)
    longest = max(chunk.size for chunk in chunks)
    V, M = layout.in_rows(longest, len(sources) * pitch), layout.in_rows(longest, layout.pitch(columns))
    rows = {"rows": program.steps(longest, V.patch), "c_rows": program.steps(longest, M.patch)}
    for chunk in chunks:
        program.task()
        layout.spread("BT", SOURCE, sources, chunk, depth, V)
        for U, table in zip(Us, results):
            layout.multiply(V, U, M, chunk.size, columns, **rows, **depths(depth))
            collect(M, table, chunk, Span(0, columns))


def plan_weight_gradient(program: Program, problem: Problem, method: Method) -> None:
    """The sum runs over tiles. Few tiles are transformed once for all tasks, and many are cut into slabs."""
    layout, size, panel = _Layout(program, problem, method, False), program.unit.size, program.unit.panel
    inputs, outputs, tiles, taps = problem.inputs, problem.outputs, layout.tiles, problem.window.taps
    large, small, pitch = layout.large(method.side), layout.small(method.tile), layout.pitch(inputs)
    tasks = blocks.task_count(layout.planes * (tiles + 8) * inputs * outputs * len(large))
    slabs = blocks.split(tiles, blocks.even(min(tasks, tiles // (blocks.PANEL // 4 or 1), 8)))
    shared = len(slabs) == 1
    most = tiles if shared else max(blocks.PANEL * 3 // 8, 1)
    longest = min(most, max(slab.size for slab in slabs))

    input_spans = blocks.in_steps(inputs, 2 * HEIGHT, most=min(48, blocks.PANEL))
    column_spans = blocks.in_steps(outputs, panel, most=32)
    pieces = list(itertools.product(column_spans, input_spans))
    height, width = max(s.size for s in input_spans), layout.pitch(max(s.size for s in column_spans))
    V, Y = layout.in_rows(longest, len(large) * pitch, shared), layout.in_panels(longest, outputs, shared)
    M = layout.in_rows(height, width)
    tables = {"rows": program.steps(height, size), "depth": program.steps(longest, V.patch)}
    tables["c_rows"] = program.steps(height, M.patch)
    # A block's sums have W's order of rows. They last from one chunk of tiles to the next.
    block = height * taps * width
    is_kept = any(slab.size > most for slab in slabs)
    sums, sum_rows = (
        program.scratch(block * (len(pieces) if is_kept else 1)),
        program.steps(height * taps, width),
    )
    kernels, filters = (
        layout.kernels(height, taps * width, width),
        program.steps(width // size, inputs * taps * size),
    )
    count = outputs * inputs * taps
    parts = RESULT if shared else program.scratch(len(slabs) * count * size, shared=True)

    def spread(chunk: Span, first: int) -> None:
        layout.spread("BT", SOURCE, large, chunk, inputs, layout.part(V, first))
        layout.spread("A", OPERAND, small, chunk, outputs, layout.part(Y, first))

    def add_piece(index: int, depth: int, is_first: bool, gW: int | None) -> None:
        (some, deep), at = pieces[index], sums + index * block * is_kept
        for i, table in enumerate(kernels):
            a, b = layout.part(V, 0, i * pitch // size + deep.start), layout.part(Y, 0, some.start)
            layout.multiply(a, b, M, deep.size, some.size, depth_count=depth, **tables)
            given = {
                "table": table,
                "count": deep.size,
                "outside": layout.unused,
                "residual": 0 if is_first else at,
            }
            from_planes(program, method.matrix("GT"), M, some.size, cells=at, alarm=ALARM, **given)
        if gW is not None:
            to = gW + (some.start * inputs + deep.start) * taps * size
            unpack(program, at, sum_rows, deep.size * taps, to, filters, some.size)

    if shared:
        for chunk in blocks.split(tiles, min(tasks, 8)):
            program.task()
            spread(chunk, chunk.start)
        program.barrier()
        for some in blocks.split(len(pieces), tasks):
            program.task()
            for index in range(*some):
                add_piece(index, tiles, True, RESULT)
        return
    for i, slab in enumerate(slabs):
        program.task()
        for chunk in blocks.split(slab.size, -(-slab.size // most)):
            spread(Span(slab.start + chunk.start, slab.start + chunk.stop), 0)
            for index in range(len(pieces)):
                add_piece(
                    index,
                    chunk.size,
                    chunk.start == 0,
                    parts + i * count * size if chunk.stop == slab.size else None,
                )
    streams.add_up(program, parts, count * size, len(slabs), RESULT, count)
