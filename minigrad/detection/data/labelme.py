"""labelme's files: one JSON for each image, with its shapes."""

import base64
import collections
import dataclasses
import io
import itertools
from pathlib import Path
from typing import Any

import numpy as np
from PIL.PngImagePlugin import PngImageFile

from ..errors import UserError, note, short_list
from ..model.boxes import Array
from ..model.patches import Patch
from . import listing, masks
from .files import OVERLAY, nfc, stem_of
from .finder import Finder
from .listing import BACKGROUND, IGNORE_CLASS, DataOptions, Entry, Labelled, Listing
from .masks import RLE

# Half the width of a point or a line, as labelme's own exports draw them.
RADIUS = 5
IGNORE = "__ignore__"
_OUTLINES = ("polygon", "oriented_rectangle", "rotation", "quadrilateral")
_THIN = ("point", "points", "line", "linestrip")


def read(contents: dict[Path, Any], broken: dict[Path, str], finder: Finder, options: DataOptions) -> Listing:
    """The listing of parsed labelme files. `broken` has the errors of those that could not be parsed."""
    beside = collections.defaultdict(list)
    for file in finder.files:
        beside[file.parent, stem_of(file)].append(file)

    def check(item: tuple[int, Path], upright: bool) -> Entry:
        number, file = item
        content, same_name = contents[file], beside.get((file.parent, stem_of(file)), [])
        # Files that are renamed together keep their old imagePath.
        image = same_name[0] if len(same_name) == 1 else finder.find(str(content.get("imagePath")), file)
        stated = [masks.as_integer(content.get(side) or 0) for side in ("imageHeight", "imageWidth")]
        entry = listing.new_entry(number, image, options.rule, stated, f"{file} has", upright)
        entry.objects.extend(_objects(file, content["shapes"], entry.size))
        if any(shape.get("shape_type") in _THIN for shape in content["shapes"]):
            remark = f"Points and lines are objects {2 * RADIUS} pixels wide, as labelme draws them"
            return dataclasses.replace(entry, remarks=(*entry.remarks, remark))
        return entry

    entries, problems = listing.check_with_one_rotation(check, list(enumerate(contents, 1)))
    uses = collections.Counter(entry.file for entry in entries)
    problems += [f"{file} must have one labelme file, got {n}" for file, n in uses.items() if n > 1]
    problems += broken.values()
    folders, stems = {file.parent for file in uses}, {stem_of(file) for file in (*contents, *broken)}
    rest = [file for file in finder.files if file.parent in folders and file not in uses]
    if unlabelled := [
        file.name for file in rest if stem_of(file) not in stems and not file.name.endswith(OVERLAY)
    ]:
        names = short_list(unlabelled)
        note(f"Images with no labelme file are not used: {names}. One with no shapes marks a background.")
    entries = [entry for entry in entries if uses[entry.file] == 1]
    return Listing(
        entries, listing.numbered(sorted({o.class_name for e in entries for o in e.objects})), problems
    )


def _objects(file: Path, shapes: list[Any], size: tuple[int, int]) -> list[Labelled]:
    """The objects of a file. Shapes with one label and group are one object. Background shapes cut holes."""
    listing.check_count(file, len(shapes))
    groups: dict[tuple[str, object], list[RLE]] = {}
    problems = []
    for number, shape in enumerate(shapes, 1):
        try:
            label = shape.get("label") if isinstance(shape, dict) else None
            if label is None or not (name := nfc(str(label)).strip()):
                raise ValueError("has no label")
            mask, group = _mask(shape, size), shape.get("group_id")
        except ValueError as error:
            problems.append(f"{file}: shape {number} {error}")
            continue
        if BACKGROUND.fullmatch(name):
            groups = {key: [masks.subtract(masks.union(parts), mask)] for key, parts in groups.items()}
        else:
            key = (number,) if group in (None, "") else masks.as_integer(group)
            groups.setdefault((name, key), []).append(mask)
    if problems:
        raise UserError("\n".join(problems))
    merged = [(name, masks.union(parts)) for (name, _), parts in groups.items()]
    merged = [(IGNORE_CLASS if name == IGNORE else name, mask) for name, mask in merged if masks.area(mask)]
    return [Labelled(name, mask, crowd=name == IGNORE_CLASS) for name, mask in merged]


def _mask(shape: dict[str, Any], size: tuple[int, int]) -> RLE:
    kind, points = shape.get("shape_type") or "polygon", masks.numbers(shape.get("points"))
    if points.ndim != 2 or points.shape[1] != 2:
        raise ValueError(f"must have a list of x, y points, got {shape.get('points')!r:.40}")
    if kind in ("circle", "mask") and len(points) != 2:
        raise ValueError(f"must have 2 points, as a {kind}, got {len(points)}")
    if kind == "mask":
        return _decode_mask(shape.get("mask"), points.min(axis=0), size)
    if kind in _OUTLINES:
        polygons = [points]
    elif kind == "rectangle":
        (left, top), (right, bottom) = points.min(axis=0), points.max(axis=0)
        polygons = [np.array([[left, top], [right, top], [right, bottom], [left, bottom]])]
    elif kind == "circle":
        polygons = [_disc(points[0], np.hypot(*(points[1] - points[0])))]
    elif kind in ("point", "points"):
        polygons = [_disc(point, RADIUS) for point in points]
    elif kind in _THIN:
        polygons = [_band(a, b) for a, b in itertools.pairwise(points) if (a != b).any()]
        polygons += [_disc(point, RADIUS) for point in points[1:-1]]
    else:
        raise ValueError(f"has the shape_type {kind!r:.40}, which is not one of labelme's")
    return masks.from_segmentation([polygon.ravel().tolist() for polygon in polygons] or [[0, 0]], size)[0]


def _disc(centre: Array, radius: float) -> Array:
    angles = np.linspace(0, 2 * np.pi, 128, endpoint=False)
    return centre + radius * np.stack([np.cos(angles), np.sin(angles)], axis=1)


def _band(start: Array, stop: Array) -> Array:
    across = (stop - start)[::-1] * [RADIUS, -RADIUS] / np.hypot(*(stop - start))
    return np.array([start + across, stop + across, stop - across, start - across])


def _decode_mask(encoded: Any, corner: Array, size: tuple[int, int]) -> RLE:
    """The run lengths of a "mask" shape, which is a PNG of its box in base 64."""
    try:
        with PngImageFile(io.BytesIO(base64.b64decode(encoded))) as image:
            fits = image.height <= size[0] + 1 and image.width <= size[1] + 1
            pixels = np.asarray(image.convert("L")) > 0 if fits else None
    except (TypeError, ValueError, OSError, SyntaxError):
        raise ValueError("must have a PNG in base 64 as its mask") from None
    if pixels is None:
        raise ValueError(f"has a mask of {image.width}x{image.height}, which is larger than its image")
    patch = Patch(int(corner[1]), int(corner[0]), pixels)
    top, left = max(patch.top, 0), max(patch.left, 0)
    rows, columns = np.minimum(pixels.shape, (size[0] - top, size[1] - left)).clip(0)
    if not (inside := patch.window(top, left, rows, columns)).any():
        raise ValueError("has a degenerate mask, which covers no pixel of the image")
    return masks.encode(Patch(top, left, inside), size)
