"""How work is cut into blocks.

A cut depends on the problem alone and never on the number of threads, so results are bit-equal
whatever that number is.
"""

from typing import NamedTuple

# Elements that one task streams through: enough to pay for waking a thread.
STREAM = 1 << 17
# Multiply-adds of matrix product in one task, likewise.
PRODUCT = 1 << 22
# Elements of scratch memory in one task: a few megabytes, which stay in the last-level cache.
SCRATCH = 1 << 19
# Every block of a matrix product packs the other operand anew, which pays from about this many rows.
PANEL = 256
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


def stream(count: int, elements_each: int) -> list[Span]:
    """Spans for a pass over memory: `count` items of `elements_each` elements."""
    return split(count, even(min(count * elements_each // STREAM, 32)))


def within_workspace(count: int, bytes_each: int) -> list[Span]:
    """As few spans as keep the scratch memory of each within the workspace, or else of one item each."""
    most = max(WORKSPACE // bytes_each, 1) if bytes_each else max(count, 1)
    return split(count, -(-count // most))


def tiles(rows: int, depth: int, columns: int, row_limit: int | None = None) -> list[tuple[Span, Span]]:
    """Row and column spans that cover the result of a (rows, depth) by (depth, columns) product."""
    wanted = min(rows * depth * columns // PRODUCT, 32)
    row_parts = max(min(wanted, rows // PANEL), -(-rows // (row_limit or max(rows, 1))), 1)
    column_parts = min(wanted // row_parts, columns // PANEL) if row_parts < 8 else 1
    if row_parts == 1 and column_parts <= 1 and wanted > 1:
        # Too narrow for full panels either way. Two thin halves still beat an idle core.
        row_parts, column_parts = (2, 1) if rows >= columns else (1, 2)
    return [(r, c) for r in split(rows, even(row_parts)) for c in split(columns, even(column_parts))]


def even(parts: int) -> int:
    """Core counts are even, so an odd number of equal tasks would leave a core waiting."""
    return parts + parts % 2 if parts > 1 else 1
