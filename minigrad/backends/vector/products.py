"""Small matrix products on the register tile."""

from minigrad.backends import blocks
from minigrad.backends.vector import packing
from minigrad.backends.vector.program import ARRAYS, Program
from minigrad.backends.vector.tile import HEIGHT, multiply


def pays(rows: int, depth: int, columns: int) -> bool:
    """On large products the tile only equals BLAS. On these, holding BLAS to one thread costs too much."""
    fits = 0 < depth * columns <= blocks.BLOCK and depth <= blocks.BLOCK // 32
    return fits and rows > 1 and rows * depth * columns < 4 * blocks.PRODUCT


def plan(program: Program, rows: int, depth: int, columns: int, a_turned: bool, b_turned: bool) -> None:
    """A turned operand lies in memory as its transpose. Each task packs all of `b`."""
    (a, b, c), size, row = ARRAYS[:3], program.unit.size, program.unit.panel * program.unit.size
    packed = program.scratch(-(-columns // program.unit.panel) * depth * row)
    if b_turned:
        kernel, layout = (
            packing.transpose,
            {"rows": program.steps(columns, depth * size), "row_count": columns},
        )
        layout |= {"columns": program.steps(depth, row), "column_count": depth, "strip": depth + -depth % 8}
    else:
        kernel, layout = packing.pack, {"rows": program.steps(depth, columns * size), "row_count": depth}
        layout["columns"] = columns
    down, across = (size, rows * size) if a_turned else (depth * size, size)
    spans = blocks.in_steps(rows, HEIGHT, min(blocks.task_count(rows * depth * columns), rows // 48))
    given = {
        "rows": program.steps(spans[0].size, down),
        "c_rows": program.steps(spans[0].size, columns * size),
    }
    given |= {"depth": program.steps(depth, across), "depth_count": depth, "b": packed}
    for span in spans:
        program.task()
        program.call(kernel, source=b, target=packed, target_panel=depth * row, **layout)
        at = {"a": a + span.start * down, "c": c + span.start * columns * size}
        multiply(program, span.size, columns, depth * row, **given, **at)
