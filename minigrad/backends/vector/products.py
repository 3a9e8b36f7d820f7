"""Small matrix products on the register tile."""

from minigrad.backends import blocks
from minigrad.backends.vector import packing
from minigrad.backends.vector.program import ARRAYS, Program
from minigrad.backends.vector.tile import HEIGHT, multiply


def is_faster(rows: int, depth: int, columns: int) -> bool:
    """Whether the register tile is faster than BLAS: on small products, where limiting BLAS is costly."""
    fits = 0 < depth * columns <= blocks.BLOCK and depth <= blocks.BLOCK // 32
    return fits and rows > 1 and rows * depth * columns < 4 * blocks.PRODUCT


def plan(program: Program, rows: int, depth: int, columns: int, transa: bool, transb: bool) -> None:
    """Plan `c = a @ b`. A transposed operand is column-major. Each task packs all of `b`."""
    (a, b, c), size, row = ARRAYS[:3], program.unit.size, program.unit.panel * program.unit.size
    packed = program.scratch(-(-columns // program.unit.panel) * depth * row)
    if transb:
        kernel = packing.transpose
        layout = {"rows": program.steps(columns, depth * size), "row_count": columns}
        layout |= {"columns": program.steps(depth, row), "column_count": depth, "strip": depth + -depth % 8}
    else:
        kernel, layout = packing.pack, {"rows": program.steps(depth, columns * size), "row_count": depth}
        layout["columns"] = columns
    down, across = (size, rows * size) if transa else (depth * size, size)
    spans = blocks.in_steps(rows, HEIGHT, min(blocks.task_count(rows * depth * columns), rows // 48))
    args = {"depth": program.steps(depth, across), "depth_count": depth, "b": packed}
    args["rows"], args["c_rows"] = (program.steps(spans[0].size, step) for step in (down, columns * size))
    for span in spans:
        program.task()
        program.call(kernel, source=b, target=packed, target_panel=depth * row, **layout)
        at = {"a": a + span.start * down, "c": c + span.start * columns * size}
        multiply(program, span.size, columns, depth * row, **args, **at)
