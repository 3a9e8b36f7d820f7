"""Plans for the direct method: each face is the register tile with other tables.

For a convolution and its transpose, rows are positions, and the depth runs over taps and channels. For the
weight gradient the two change places.
"""

import functools
import itertools
import math

import numpy as np

from minigrad.backends import blocks
from minigrad.backends.blocks import Span
from minigrad.backends.vector import moves, streams
from minigrad.backends.vector.program import Program, odd_lines
from minigrad.backends.vector.tile import HEIGHT, multiply
from minigrad.functions.convolution.packing import OPERAND, RESULT, Problem, Weights, finishing, unpack
from minigrad.functions.convolution.padding import Padded, offsets, steps_of
from minigrad.functions.convolution.stencils import Phase, phases_of, stencil_of


def plan_map(program: Program, problem: Problem, transposed: bool, finish: tuple[bool, ...]) -> None:
    """With many positions, tasks share the packed weights. With few, each packs the columns that it has."""
    (window, batch, groups, depth, columns), size = problem, program.unit.size
    if transposed:
        phases, depth, columns = phases_of(window), columns, depth
    else:
        phases = [
            Phase((slice(0, None, 1),) * len(window.small), list(range(window.taps)), stencil_of(window))
        ]
    source = Padded(program, batch, [phase.stencil for phase in phases], groups * depth * size)
    steps = steps_of(window.large if transposed else window.small, groups * columns * size)
    if depthwise := groups > 1 and depth == columns == 1:
        groups, columns = 1, groups

    positions, taps = ([of(phase.stencil) for phase in phases] for of in (source.positions, source.taps))
    rows, c_rows = [program.table(each) for each in positions], []
    for cells, _, stencil in phases:
        start = sum(axis.start * step for axis, step in zip(cells, steps[1:]))
        strides = [steps[0], *(axis.step * step for axis, step in zip(cells, steps[1:]))]
        c_rows.append(program.table(offsets((batch, *stencil.grid), strides, start)))
    used = [tap for phase in phases for tap in phase.taps]
    order = np.argsort(used + sorted(set(range(window.taps)) - set(used)))
    firsts = list(itertools.accumulate((len(phase.taps) for phase in phases), initial=0))

    count, panel = sum(map(len, positions)), program.unit.panel
    work = sum(len(p) * len(t) for p, t in zip(positions, taps)) * groups * depth * max(columns, panel)
    tasks = blocks.task_count(work * (8 if depthwise else 1))
    weights = Weights(program, 1 if depthwise else problem.inputs, order, transposed and not depthwise)
    depth_spans = blocks.in_steps(depth, 16, most=blocks.BLOCK // 32 // max(1, *map(len, taps)))
    depths = functools.cache(lambda i, n: program.table(taps[i][:, None] + np.arange(n) * size))
    shared = tasks > 1 and (depthwise or len(positions[0]) >= columns)
    if shared:
        row_parts, column_spans = blocks.even(min(tasks, count // 48)), [Span(0, columns)]
    else:
        most = blocks.BLOCK // (window.taps * depth_spans[0].size)
        row_parts, column_spans = 1, blocks.in_steps(columns, panel, min(tasks, columns // 64 + 2), most)
    # A block has the packed weights of one span of depth, for each group.
    group_step = -(-column_spans[0].size // panel) * weights.panel(depth_spans[0].size)
    packed = program.scratch(groups * group_step * (len(depth_spans) if shared else 1), shared)

    def pack(deep: Span, some: Span, target: int) -> None:
        for group in range(groups):
            weights.pack(
                OPERAND + group * problem.outputs * weights.filter, deep, some, target + group * group_step
            )

    if shared:
        for some in blocks.in_steps(columns, panel, groups * depth * columns * window.taps // blocks.LIGHT):
            program.task()
            for i, deep in enumerate(depth_spans):
                pack(
                    deep,
                    some,
                    packed + i * groups * group_step + some.start // panel * weights.panel(deep.size),
                )
    shares = list(zip(*(blocks.shares(len(each), HEIGHT, row_parts) for each in positions)))
    bands = [source.band(list(zip(positions, taps, share))) for share in shares]
    source.prepare(bands, len(column_spans))
    program.barrier()

    for (share, band), some in itertools.product(zip(shares, bands), column_spans):
        program.task()
        a, column = source.address(*band), some.start * size
        for block, deep in enumerate(depth_spans):
            if not shared:
                pack(deep, some, packed)
            b, last = packed + shared * block * groups * group_step, finishing(finish, column, columns * size)
            for i, span in enumerate(share):
                multiply(
                    program,
                    span.size,
                    some.size,
                    weights.panel(deep.size),
                    depthwise,
                    times=groups,
                    a=(a + (column if depthwise else deep.start * size), depth * size),
                    rows=rows[i] + 8 * span.start,
                    depth=depths(i, deep.size),
                    depth_count=len(taps[i]) * deep.size,
                    b=(b + firsts[i] * deep.size * weights.row, group_step),
                    c=(RESULT + column, columns * size),
                    c_rows=c_rows[i] + 8 * span.start,
                    add=deep.start > 0,
                    **last if deep.stop == depth else {},
                )


def plan_weight_gradient(program: Program, problem: Problem) -> None:
    """A task sums one block of the weights over one *slab* of positions. Then the slabs are added up."""
    (window, batch, groups, inputs, outputs), unit = problem, program.unit
    size, stencil = unit.size, stencil_of(window)
    source, cell = Padded(program, batch, [stencil], groups * inputs * size), groups * outputs * size
    if depthwise := groups > 1 and inputs == outputs == 1:
        groups, outputs = 1, groups
    positions, taps = source.positions(stencil), source.taps(stencil)
    depth, count = program.table(positions), groups * outputs * inputs * window.taps

    column_spans = blocks.in_steps(outputs, unit.panel, most=outputs if depthwise else blocks.PANEL // 2)
    widest = max(span.size for span in column_spans)
    tasks = blocks.task_count(len(positions) * count * (8 if depthwise else 1))
    most_slabs = max(len(positions) // (2 * blocks.PANEL), 1)
    wanted = min(-(-tasks // (most_slabs * len(column_spans))), inputs * window.taps // 48)
    input_spans = blocks.in_steps(inputs, 16, wanted, most=blocks.BLOCK // (widest * window.taps))
    pieces = list(itertools.product(input_spans, column_spans))
    slabs = blocks.split(len(positions), blocks.even(min(tasks // len(pieces), most_slabs)))

    pitch, longest = odd_lines(widest * size), max(blocks.PANEL // (4 if depthwise else 2), 1)
    most_rows = max(span.size for span in input_spans) * window.taps
    sums, sum_rows = program.scratch(most_rows * pitch), program.steps(most_rows, pitch)
    panel = longest * unit.panel * size
    packed = program.scratch(-(-widest // unit.panel) * odd_lines(panel))
    rows = functools.cache(lambda n: program.table(taps[:, None] + np.arange(n) * size))
    # Where windows do not overlap, the source is read once, and from far away. Packing reads it in order.
    packs_source = inputs >= unit.panel and window.taps <= math.prod(window.stride)
    tap_step = -(-input_spans[0].size // unit.panel) * odd_lines(panel)
    copied = program.scratch(window.taps * tap_step * packs_source)

    @functools.cache
    def copied_rows(count: int) -> int:
        panels, lanes = np.divmod(np.arange(count), unit.panel)
        return program.table(
            np.arange(window.taps)[:, None] * tap_step + panels * odd_lines(panel) + lanes * size
        )

    def pack(source: int, rows: int, count: int, columns: int, target: int) -> None:
        given = {"row_count": count, "columns": columns, "target": target, "target_panel": odd_lines(panel)}
        program.call(moves.pack, source=source, rows=rows, **given)

    as_in_w = functools.cache(lambda n: program.table(np.arange(n * window.taps).reshape(-1, n).T * pitch))
    filters = program.steps(widest, inputs * window.taps * size)
    parts = RESULT if len(slabs) == 1 else program.scratch(len(slabs) * count * size, shared=True)

    bands = [source.band([(positions, taps, slab)]) for slab in slabs]
    source.prepare(bands, len(pieces))
    for (i, slab), (deep, some) in itertools.product(enumerate(slabs), pieces):
        program.task()
        a = source.address(*bands[i])
        for group in range(groups):
            column, row_count = group * outputs + some.start, deep.size * window.taps
            for block in blocks.split(slab.size, math.ceil(slab.size / longest)):
                first = slab.start + block.start
                gy = OPERAND + first * cell + column * size
                if depthwise:
                    b = {"b": gy, "b_step": cell, "b_panel": unit.panel * size}
                else:
                    b = {"b": packed, "b_panel": odd_lines(panel)}
                    pack(gy, program.steps(longest, cell), block.size, some.size, packed)
                x = a + (column if depthwise else group * inputs + deep.start) * size
                if packs_source:
                    for tap, offset in enumerate(taps.tolist()):
                        pack(x + offset, depth + 8 * first, block.size, deep.size, copied + tap * tap_step)
                    b |= {
                        "a": copied,
                        "rows": copied_rows(deep.size),
                        "depth": program.steps(longest, unit.panel * size),
                    }
                else:
                    b |= {"a": x, "rows": rows(deep.size), "depth": depth + 8 * first}
                multiply(
                    program,
                    row_count,
                    some.size,
                    depthwise=depthwise,
                    depth_count=block.size,
                    c=sums,
                    c_rows=sum_rows,
                    add=block.start > 0,
                    **b,
                )
            gW = parts + (i * count + (column * inputs + deep.start) * window.taps) * size
            unpack(program, sums, as_in_w(deep.size), row_count, gW, filters, some.size)
    if len(slabs) > 1:
        streams.add_up(program, parts, count * size, len(slabs), RESULT, count)
