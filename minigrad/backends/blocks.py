"""How work is cut into blocks.

A cut depends on the problem alone and never on the number of threads, so results are bit-equal
whatever that number is.
"""

from typing import NamedTuple

# Elements in one task of a pass over memory: enough to be worth waking a thread.
STREAM = 1 << 17
# Multiply-adds of matrix product in one task, likewise.
PRODUCT = 1 << 22
# Elements of scratch memory in one task: a few megabytes, which stay in the last-level cache.
SCRATCH = 1 << 19
# Every block of a matrix product packs the other operand again. From about this many rows, that is cheap.
PANEL = 256
# The same two for a task of a generated program, which is cheaper to start.
LIGHT, LIGHT_PRODUCT = 1 << 14, 1 << 20
# Elements of a block that stays in the second-level cache while it is used again and again.
BLOCK = 48 << 10
# Bytes of scratch memory on a GPU. `cuda.set_max_workspace_size` changes it.
WORKSPACE = 256 << 20


class Span(NamedTuple):
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def slice(self) -> slice:
        return slice(self.start, self.stop)


def split(count: int, parts: int) -> list[Span]:
    """Cut `range(count)` into at most `parts` spans of nearly equal size, none of them empty."""
    parts = min(max(parts, 1), count)
    return [Span(count * i // parts, count * (i + 1) // parts) for i in range(parts)]


def every(count: int, step: int) -> list[Span]:
    """Spans of `step`, and a last one of what is left."""
    return [Span(start, min(start + step, count)) for start in range(0, count, step)]


def shares(count: int, step: int, parts: int) -> list[Span]:
    """Exactly `parts` spans that start at multiples of `step`, the longer ones first. Some may be empty."""
    steps = -(-count // step)
    edges = [min(-(-steps * i // parts) * step, count) for i in range(parts + 1)]
    return list(map(Span, edges, edges[1:]))


def in_steps(count: int, step: int, parts: int = 1, most: int | None = None) -> list[Span]:
    """About `parts` non-empty `shares`, or more if they would be longer than `most` and one step."""
    steps = -(-count // step)
    needed = 1 if most is None else -(-steps // max(most // step, 1))
    return shares(count, step, min(even(max(min(parts, 32), needed)), steps))


def task_count(multiply_adds: int) -> int:
    """The number of tasks for a generated program with this much work."""
    return even(min(multiply_adds // LIGHT_PRODUCT, 32))


def stream(count: int, elements_each: int) -> list[Span]:
    """Spans for a pass over memory: `count` items of `elements_each` elements."""
    return split(count, even(min(count * elements_each // STREAM, 32)))


def within_workspace(count: int, bytes_each: int) -> list[Span]:
    """As few spans as keep the scratch memory of each within the workspace, or else of one item each."""
    most = max(WORKSPACE // bytes_each, 1) if bytes_each else max(count, 1)
    return split(count, -(-count // most))


def tiles(rows: int, depth: int, columns: int) -> list[tuple[Span, Span]]:
    """Row and column spans that cover the result of a (rows, depth) by (depth, columns) product."""
    wanted = min(rows * depth * columns // PRODUCT, 32)
    row_parts = max(min(wanted, rows // PANEL), 1)
    column_parts = min(wanted // row_parts, columns // PANEL) if row_parts < 8 else 1
    if row_parts == 1 and column_parts <= 1 and wanted > 1:
        # Too narrow for full panels either way. Two thin halves are still better than an idle core.
        row_parts, column_parts = (2, 1) if rows >= columns else (1, 2)
    return [(r, c) for r in split(rows, even(row_parts)) for c in split(columns, even(column_parts))]


def even(parts: int) -> int:
    """`parts` rounded up to an even number, or 1. With an odd number of equal tasks, a core would wait."""
    return parts + parts % 2 if parts > 1 else 1
