"""Plans for Winograd's method: transforms into planes, the register tile on each plane, and a transform back.

A tile's sums share their rounding, so `checks` follows each transform back. A map's program notes in SPOILT
the positions that the caller must compute directly. Where that is so of the whole result, as with a NaN or an
infinity, a program raises its alarm.
"""

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np

from minigrad.backends import blocks
from minigrad.backends.blocks import Span
from minigrad.backends.vector.program import ALARM, Program, odd_lines
from minigrad.backends.vector.tile import HEIGHT
from minigrad.functions.convolution import checks
from minigrad.functions.convolution.methods import Method, rounding
from minigrad.functions.convolution.operands import (
    OPERAND,
    RESULT,
    SOURCE,
    SPOILT,
    Problem,
    Weights,
    finishing,
    unpack,
)
from minigrad.functions.convolution.padding import offsets
from minigrad.functions.convolution.tiling import Tiling, whole
from minigrad.functions.convolution.transforms import Planes

_LONGEST_SUM = 256
# Terms that are taken one by one cost as much as the direct method does for this many times as many.
_MENDED = 64


def plan_map(
    program: Program, problem: Problem, method: Method, transposed: bool, finish: tuple[bool, ...]
) -> None:
    """All tasks share the planes of the source or those of the weights, whichever are smaller."""
    plan = _Map(program, problem, method, transposed, finish)
    is_few = plan.tiles <= min(plan.columns * len(plan.results) // 2, blocks.PANEL // 2)
    (plan.by_columns if is_few and plan.columns > program.unit.panel else plan.by_tiles)()


class _Map(Tiling):
    """V are the planes of the source, U those of the weights, and M their products."""

    def __init__(
        self, program: Program, problem: Problem, method: Method, transposed: bool, finish: tuple[bool, ...]
    ) -> None:
        super().__init__(program, problem, method, transposed)
        self.finish, self.panel, side, tile = finish, program.unit.panel, method.side, method.tile
        # The tables of the source and of the result, one for each phase.
        if transposed:
            self.depth, self.columns = problem.outputs, problem.inputs
            self.sources, self.results = self.small(side, 1 - method.taps), self.large(tile)
        else:
            self.depth, self.columns = problem.inputs, problem.outputs
            self.sources, self.results = self.large(side), self.small(tile)
        self.tasks = blocks.task_count(
            self.planes * (self.tiles + 8) * self.depth * self.columns * len(self.phases)
        )
        # Channels whose weights are transformed together, and stay in the cache until they are used.
        self.deep = min(
            whole(max(blocks.PANEL // (4 if self.panel < 64 else 8) // len(self.sources), 1)), self.depth
        )
        self.weights = weights = Weights(program, problem.inputs, np.arange(self.window.taps), transposed)
        self.packed = program.scratch(weights.panel(self.deep))
        self.kernel_tables = functools.cache(
            lambda n: self.kernels(n, weights.row, n * weights.row, transposed)
        )
        # For each phase of the result, those of the source with their kernels as they lie in W.
        kernels = self.kernels(1, 0, self.size, transposed)
        pairs = (
            [[(self.sources[0], k)] for k in kernels] if transposed else [list(zip(self.sources, kernels))]
        )
        self.windows = dict(zip(self.results, map(program.table, pairs)))

    def reserve_checks(self, tiles: int, columns: int) -> None:
        """Scratch memory for the levels and the suspects of a block of the result."""
        step = whole(columns) * self.size
        self.findings = {"levels": self.program.scratch(tiles * step), "level_step": step}
        self.findings |= self.marks(tiles * self.method.tile**2, columns)

    def by_columns(self) -> None:
        program, everything = self.program, Span(0, self.tiles)
        V = self.for_source(self.tiles, len(self.sources), self.depth, shared=True)
        Us = [self.in_panels(len(self.sources) * self.deep, self.panel) for _ in self.results]
        Ms = [self.in_rows(self.tiles, self.panel) for _ in self.results]
        tables = functools.cache(lambda depth: self.tables(V, self.tiles, depth))
        self.reserve_checks(self.tiles, self.panel)
        for chunk in blocks.split(self.tiles, min(self.tasks, 8)):
            program.task()
            self.spread_phases(SOURCE, self.sources, chunk, self.depth, self.part(V, chunk.start))
        program.barrier()

        def add_block(some: Span, deep: Span) -> None:
            self.spread_weights(some, deep, Us, deep.size)
            for U, M in zip(Us, Ms):
                a = self.part(V, 0, deep.start)
                self.multiply(a, U, M, self.tiles, some.size, add=deep.start, **tables(deep.size))

        for some in blocks.every(self.columns, self.panel):
            program.task()
            program.repeat(functools.partial(add_block, some), self.depth, self.deep)
            for table, M in zip(self.results, Ms):
                self.write(table, everything, some, M)

    def by_tiles(self) -> None:
        program, depth, columns = self.program, self.depth, self.columns
        Us = [self.in_panels(len(self.sources) * depth, columns, shared=True) for _ in self.results]

        def transform_block(some: Span, deep: Span) -> None:
            self.spread_weights(some, deep, [self.part(U, deep.start, some.start) for U in Us], depth)

        for some in blocks.every(columns, self.panel):
            program.task()
            program.repeat(functools.partial(transform_block, some), depth, self.deep)
        program.barrier()
        # Each chunk of tiles reads all of U, so larger weights take longer chunks.
        most = min(max(len(self.sources) * depth * columns // 512, 12), 48, blocks.PANEL)
        chunks = blocks.in_steps(self.tiles, HEIGHT, min(self.tasks, 2), most)
        V = self.for_source(chunks[0].size, len(self.sources), depth)
        M, tables = self.in_rows(chunks[0].size, columns), self.tables(V, chunks[0].size, depth)
        self.reserve_checks(chunks[0].size, columns)
        for chunk in chunks:
            program.task()
            self.spread_phases(SOURCE, self.sources, chunk, depth, V)
            for table, U in zip(self.results, Us):
                # One long sum would round too much, as the planes' values are far larger than the result's.
                for deep in blocks.every(tables["depth_count"], _LONGEST_SUM):
                    block = tables | {"depth": tables["depth"] + 8 * deep.start, "depth_count": deep.size}
                    self.multiply(
                        V, self.part(U, deep.start), M, chunk.size, columns, add=deep.start, **block
                    )
                self.write(table, chunk, Span(0, columns), M)

    def spread_weights(self, some: Span, deep: Span, Us: list[Planes], phase_rows: int) -> None:
        self.weights.pack(OPERAND, deep, some, self.packed)
        targets = [self.part(U, i * phase_rows) for i in range(len(self.sources)) for U in Us]
        for table, target in zip(self.kernel_tables(deep.size), targets, strict=True):
            self.spread("G", self.packed, table, Span(0, deep.size), some.size, target)

    def tables(self, V: Planes, tiles: int, depth: int) -> dict[str, int]:
        columns = np.arange(len(self.sources))[:, None] * whole(self.depth) + np.arange(depth)
        rows, table = self.program.steps(tiles, V.patch), self.program.table(self.offset(V, columns))
        return {"rows": rows, "depth": table, "depth_count": columns.size}

    def write(self, table: int, tiles: Span, some: Span, M: Planes) -> None:
        column, weights = some.start * self.size, self.weights
        given = finishing(self.finish, column) | self.findings
        ahead = self.method.tile * math.isqrt(len(self.results)) * self.columns * self.size
        self.collect("AT", RESULT + column, table, tiles, some.size, M, ahead=ahead, **given)
        steps = (weights.filter, weights.kernel) if weights.transposed else (weights.kernel, weights.filter)
        self.check(
            checks.check_map,
            count=tiles.size,
            source=SOURCE,
            patches=16 * self.method.side * tiles.start,
            phases=self.windows[table],
            phase_count=len(self.sources),
            depth=self.depth,
            zeros=self.zeros,
            weights=OPERAND + some.start * steps[1],
            depth_step=steps[0],
            column_step=steps[1],
            cells=RESULT + column,
            table=table + 16 * self.method.tile * tiles.start,
            columns=some.size,
            spoilt=SPOILT,
            alarm=ALARM,
            cell_size=self.columns * self.size,
            **given,
        )


def plan_weight_gradient(program: Program, problem: Problem, method: Method) -> None:
    """The sum runs over tiles. Few tiles are transformed once for all tasks, and many are cut into slabs."""
    tiling = Tiling(program, problem, method, transposed=False)
    tasks = blocks.task_count(
        tiling.planes * (tiling.tiles + 8) * problem.inputs * problem.outputs * len(tiling.phases)
    )
    slabs = blocks.split(tiling.tiles, blocks.even(min(tasks, 4 * tiling.tiles // blocks.PANEL, 8)))
    if len(slabs) == 1:
        _Gradient(tiling, tiling.tiles, 1).by_blocks(tasks)
    else:
        longest = max(slab.size for slab in slabs)
        chunks = -(-longest // max(blocks.PANEL * 3 // 8, 1))
        _Gradient(tiling, -(-longest // chunks), len(slabs)).by_slabs(slabs, tasks)


class _Gradient:
    """V and Y are the planes of a chunk of the large and the small map, and M a block of their products."""

    def __init__(self, tiling: Tiling, chunk: int, slabs: int) -> None:
        """Tasks share the planes if there is one slab, and else the sums of all slabs."""
        self.tiling, self.program, self.chunk, self.slabs = tiling, tiling.program, chunk, slabs
        (window, _, _, self.inputs, self.outputs), (size, _, _) = tiling.problem, tiling.program.unit
        self.large, (self.small,) = tiling.large(tiling.method.side), tiling.small(tiling.method.tile)
        self.V = tiling.for_source(chunk, len(self.large), self.inputs, shared=slabs == 1)
        self.Y = tiling.in_panels(chunk, self.outputs, shared=slabs == 1)
        self.height = min(whole(min(48, blocks.PANEL)), self.inputs)
        self.width, self.kernel = whole(32, self.program.unit.panel), window.taps * size
        self.M, self.row = tiling.in_rows(self.height, self.width), self.width * size
        self.rows = self.program.table(tiling.offset(self.V, np.arange(self.height)))
        # For each input, sums have a row for each tap, in W's order, and then one of levels for each phase.
        self.input_step = (window.taps + len(self.large)) * self.row
        self.kernels = tiling.kernels(self.height, self.input_step, self.row)
        self.tap_rows = self.program.table(offsets((self.height, window.taps), (self.input_step, self.row)))
        kept = self.inputs * -(-self.outputs // self.width) if slabs > 1 else self.height
        self.slab_step = odd_lines(kept * self.input_step)
        self.sums = self.program.scratch(slabs * self.slab_step, shared=slabs > 1)
        self.marks = tiling.marks(self.height * tiling.method.taps**2, self.width)
        # The longer the sums, the more suspects can be looked at in a given share of the time.
        self.tiny = self.program.number(checks.TINY * min(max(tiling.tiles / 48, 0.5), 8))
        # Of the small map, and of each phase of the large one.
        self.supports = [_Support(tiling, OPERAND, self.small, tiling.method.tile, self.outputs)]
        self.supports += [_Support(tiling, SOURCE, t, tiling.method.side, self.inputs) for t in self.large]

    def by_blocks(self, tasks: int) -> None:
        for tiles in blocks.split(self.chunk, min(tasks, 8)):
            self.program.task()
            self.spread(tiles, tiles.start)

        def whole_block(some: Span, deep: Span) -> None:
            self.add_block(0, Span(0, self.chunk), some, deep)
            self.write(some, deep)

        self.each_block(tasks, whole_block)

    def by_slabs(self, slabs: list[Span], tasks: int) -> None:
        def add_columns(i: int, chunk: Span, some: Span) -> None:
            self.program.repeat(functools.partial(self.add_block, i, chunk, some), self.inputs, self.height)

        for i, slab in enumerate(slabs):
            self.program.task()
            for chunk in blocks.every(slab.size, self.chunk):
                self.spread(Span(slab.start + chunk.start, slab.start + chunk.stop), 0)
                self.program.repeat(functools.partial(add_columns, i, chunk), self.outputs, self.width)
        self.each_block(tasks, self.write)

    def each_block(self, tasks: int, body: Callable[[Span, Span], None]) -> None:
        """After all earlier tasks, about this many that call `body` on blocks of outputs and inputs."""
        self.program.barrier()
        columns = blocks.every(self.outputs, self.width)
        spans = blocks.in_steps(self.inputs, self.height, tasks // len(columns))
        for some, inputs in itertools.product(columns, spans):
            self.program.task()
            self.program.repeat(functools.partial(body, some), inputs.stop, self.height, inputs.start)

    def spread(self, tiles: Span, first: int) -> None:
        """Transform some tiles into the planes from patch `first` on, and find their supports meanwhile."""
        tiling, start = self.tiling, tiles.start
        while start < tiles.stop:
            part = Span(start, min(whole(start + 1, checks.GROUP), tiles.stop))
            patch, start = first + part.start - tiles.start, part.stop
            tiling.spread_phases(SOURCE, self.large, part, self.inputs, tiling.part(self.V, patch))
            tiling.spread("A", OPERAND, self.small, part, self.outputs, tiling.part(self.Y, patch))
            if part.stop % checks.GROUP == 0 or part.stop == tiling.tiles:
                for support in self.supports:
                    support.find(Span(part.start // checks.GROUP * checks.GROUP, part.stop))

    def block(self, some: Span, deep: Span) -> int:
        """The address of a block of the first slab's sums."""
        before = some.start // self.width * self.inputs + deep.start if self.slabs > 1 else 0
        return self.sums + before * self.input_step

    def levels(self, sums: int, phase: int) -> dict[str, int]:
        return {"levels": sums + (self.tiling.window.taps + phase) * self.row, "level_step": self.input_step}

    def add_block(self, slab: int, chunk: Span, some: Span, deep: Span) -> None:
        """Add a chunk's share to a block of a slab's sums."""
        tiling, sums = self.tiling, self.block(some, deep) + slab * self.slab_step
        tables = {
            "rows": self.rows,
            "depth": self.program.steps(self.chunk, self.V.patch),
            "depth_count": chunk.size,
        }
        for i, table in enumerate(self.kernels):
            a = tiling.part(self.V, 0, i * whole(self.inputs) + deep.start)
            tiling.multiply(a, tiling.part(self.Y, 0, some.start), self.M, deep.size, some.size, **tables)
            given = self.levels(sums, i) | {
                "residual": sums if chunk.start else 0,
                "ahead": 2 * self.input_step,
            }
            tiling.collect("GT", sums, table, Span(0, deep.size), some.size, self.M, **given)

    def write(self, some: Span, deep: Span) -> None:
        """Add up a block's slabs, check the sums and write them to the result."""
        tiling, program, method, sums = self.tiling, self.program, self.tiling.method, self.block(some, deep)
        terms = deep.size * some.size * tiling.tiles * (method.tile * method.taps) ** 2
        for i, table in enumerate(self.kernels):
            given = {"sums": sums, "kernels": table, "inputs": deep.size, "columns": some.size}
            given |= self.levels(sums, i) | self.marks
            slabs = {"slab_step": self.slab_step, "slabs_end": self.slabs * self.slab_step, "tiny": self.tiny}
            program.call(checks.mark_gradient, gains=rounding(method, "GT").gains, **given, **slabs)
            given |= self.supports[1 + i].arguments("x", deep.start) | self.supports[0].arguments(
                "y", some.start
            )
            given |= {"groups": -(-tiling.tiles // checks.GROUP), "budget": terms // _MENDED + 4096}
            tiling.check(checks.check_gradient, alarm=ALARM, **given)
        filters = program.steps(self.width, self.inputs * self.kernel)
        target = RESULT + (some.start * self.inputs + deep.start) * self.kernel
        unpack(program, sums, self.tap_rows, deep.size * tiling.window.taps, target, filters, some.size)


class _Support:
    """Where the patches of one map, or of one phase of it, are not 0."""

    def __init__(self, tiling: Tiling, cells: int, table: int, side: int, channels: int) -> None:
        self.tiling, self.cells, self.table, self.side, self.channels = tiling, cells, table, side, channels
        self.step = odd_lines(whole(channels, 4 * tiling.program.unit.lanes) * tiling.size)
        self.start = tiling.program.scratch(-(-tiling.tiles // checks.GROUP) * side**2 * self.step, True)

    def find(self, group: Span) -> None:
        self.tiling.program.call(
            checks.support,
            cells=self.cells,
            table=self.table + 16 * self.side * group.start,
            count=group.size,
            channels=self.channels,
            zeros=self.tiling.zeros,
            target=self.start + group.start // checks.GROUP * self.side**2 * self.step,
            target_step=self.step,
            side=self.side,
        )

    def arguments(self, name: str, channel: int) -> dict[str, int]:
        """For `check_gradient`, from this channel on."""
        return {
            name: self.cells + channel * self.tiling.size,
            f"{name}_table": self.table,
            f"{name}_support": self.start + channel * self.tiling.size,
            f"{name}_step": self.step,
        }
