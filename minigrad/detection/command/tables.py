"""The measurements that `predict` writes, as tables that spreadsheets open."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..model.counting import Objects
from ..model.inference import Detection
from .outputs import writing

COUNTS, OBJECTS = "counts.csv", "objects.csv"
_OBJECT_COLUMNS = (
    *("file", "object", "class", "score", "area", "centroid_x", "centroid_y"),
    *("box_left", "box_top", "box_right", "box_bottom", "whole_area"),
)


class Tables:
    def __init__(self, class_names: list[str]) -> None:
        # Programs find a column by its name, so no two may have the same.
        columns = [f"{name} (class)" if name in ("file", "total") else name for name in class_names]
        self.counts: list[Sequence[object]] = [["file", "total", *columns]]
        self.objects: list[Sequence[object]] = [_OBJECT_COLUMNS]

    def add(self, name: str, objects: Objects, kept: list[Detection]) -> None:
        self.counts.append([name, len(objects), *objects.counts.values()])
        for i, (box, _, score, mask) in enumerate(kept):
            (y, x), (top, left, bottom, right) = objects.centroids[i].tolist(), box.tolist()
            coordinates = [round(value, 2) for value in (x, y, left, top, right, bottom)]
            row = [name, i + 1, objects.classes[i], round(score, 4), objects.areas[i], *coordinates]
            self.objects.append([*row, mask.pixels.sum()])

    def write(self, out: Path) -> None:
        _write(out / COUNTS, self.counts)
        _write(out / OBJECTS, self.objects)


def _write(file: Path, rows: Iterable[Sequence[object]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows(map(_as_text, row) for row in rows)
    with writing(file) as stream:
        # Excel takes a file for UTF-8 only by its byte order mark.
        stream.write(text.getvalue().encode("utf-8-sig", "backslashreplace"))


def _as_text(cell: object) -> object:
    """The cell, with an apostrophe before a name that a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
