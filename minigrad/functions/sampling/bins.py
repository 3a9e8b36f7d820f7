"""The mean of RoIAlign's samples, for bins that are turned, moved or read from planes of their own."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from minigrad._errors import bad_value
from minigrad.backends.devices import Array, Shape, array_module, sum_dtype
from minigrad.engine import Variable, as_variable
from minigrad.functions.broadcasting import broadcast_to
from minigrad.functions.indexing import GetItem, where
from minigrad.functions.joining import separate
from minigrad.functions.roi.arguments import Boxes
from minigrad.functions.roi.geometry import FAR
from minigrad.functions.sampling.interpolation import NOWHERE, corners, evenly, linear, read
from minigrad.functions.shape import cast, flatten

# In one call. Each takes about 400 bytes, however many channels there are.
MOST_SAMPLES = 2**26


class Planes(NamedTuple):
    """Where bins read: cell (i, j) of a bin's plane is cell `origin + (i * width + j) * step` of `x`."""

    x: Variable
    size: Shape
    origins: Array  # broadcasts to (R, oh, ow)
    step: int = 1


@dataclasses.dataclass
class Bins:
    """Variables broadcast to (R, oh, ow), and are in cells. Pairs are for down and across."""

    shape: Shape
    edges: list[Variable]
    sides: list[Variable]
    # For turned boxes, whose edges lie along their own axes: cy, cx, and the angle's cosine and sine.
    frame: tuple[Variable, Variable, Variable, Variable] | None = None

    @classmethod
    def of(cls, starts: list[Variable], lengths: list[Variable], outsize: Shape) -> "Bins":
        xp, sides = starts[0].xp, [length / n for length, n in zip(lengths, outsize)]
        numbers = xp.arange(outsize[0], dtype=np.float64)[:, None], xp.arange(outsize[1], dtype=np.float64)
        edges = [start + side * i for start, side, i in zip(starts, sides, numbers)]
        return cls((len(starts[0]), *outsize), edges, sides)

    def mean(self, op: str, planes: Planes, ratios: tuple[int | None, ...]) -> Variable:
        """(R, C, oh, ow)."""
        x, xp, dtype = planes.x, planes.x.xp, sum_dtype(planes.x.dtype)
        counts = [
            xp.full_like(side.array, ratio) if ratio else xp.maximum(xp.ceil(side.array), 0)
            for side, ratio in zip(self.sides, ratios)
        ]
        owners, numbers, each = self._samples(op, planes.size, ratios, counts)
        divisors = [xp.maximum(count, 1) for count in counts]
        v, u = (
            each(edge) + each(side / divisor) * (number + 0.5)
            for edge, side, divisor, number in zip(self.edges, self.sides, divisors, numbers)
        )
        if self.frame is not None:
            cy, cx, cos, sin = map(each, self.frame)
            v, u = cy + v * cos + u * sin, cx - v * sin + u * cos
        axes = []
        for source, size, stride in zip((v, u), planes.size, (planes.size[1] * planes.step, planes.step)):
            places = source.array
            held = xp.where((places >= -1) & (places <= size), xp.clip(places, 0.0, size - 1.0), -2.0)
            axes.append(linear(source, held, (places >= 0) & (places < size - 1), size, stride, dtype))
        shares = each((1 / divisors[0] / divisors[1]).astype(dtype))
        sources, weights = corners(axes, each(planes.origins).array, shares)
        if owners is None:
            targets = evenly(len(sources), math.prod(self.shape), sources)
        else:
            targets = owners[evenly(len(sources), len(owners), sources)]
        return read(x, (self.shape[0], x.shape[1], *self.shape[1:]), sources, targets, weights)

    def _samples(
        self, op: str, size: Shape, ratios: tuple[int | None, ...], counts: list[Array]
    ) -> tuple[Array | None, list[Array], Callable[[Any], Variable]]:
        """Each sample's bin (None if all have as many), its place there, and a getter of bins' values."""
        xp = self.sides[0].xp
        check_count(op, math.prod(self.shape) * (ratios[0] or 1) * (ratios[1] or 1))
        if ratios[0] and ratios[1]:
            down, across = (xp.arange(ratio, dtype=np.float64) for ratio in ratios)
            return None, [down[:, None], across], lambda values: as_variable(values)[..., None, None]
        # A huge box has any number of samples, so take only those that may fall on the map.
        firsts, taken = [], []
        for edge, side, count, ratio, (low, high) in zip(
            self.edges, self.sides, counts, ratios, self._reach(size)
        ):
            first, end = xp.zeros_like(count), count
            if not ratio:
                step = xp.maximum(side.array / xp.maximum(count, 1), 0.5)
                first, end = (
                    xp.where(count > 1, xp.clip(xp.floor((place - edge.array) / step) + more, 0, count), few)
                    for place, more, few in ((low, -1, first), (high, 2, end))
                )
                end = xp.minimum(end, first + 2 * (high - low) // 1 + 4)
            firsts.append(first)
            taken.append(xp.where(end > first, end - first, 0))
        owners, numbers = cells_of_bins(op, self.shape, firsts, taken)

        def each(values: Any) -> Variable:
            return GetItem((owners,)).apply((flatten(broadcast_to(values, self.shape)),))[0]

        return owners, numbers, each

    def _reach(self, size: Shape) -> list[tuple[Any, Any]]:
        """The bounds of the map along each axis of a box."""
        if self.frame is None:
            return [(-1.0, float(n)) for n in size]
        cy, cx, cos, sin = (value.array for value in self.frame)
        dy, dx, half_y, half_x = (
            (size[0] - 1) / 2 - cy,
            (size[1] - 1) / 2 - cx,
            (size[0] + 1) / 2,
            (size[1] + 1) / 2,
        )
        middles = dy * cos - dx * sin, dy * sin + dx * cos
        halves = half_y * abs(cos) + half_x * abs(sin), half_y * abs(sin) + half_x * abs(cos)
        return [(middle - half, middle + half) for middle, half in zip(middles, halves)]


def cells_of_bins(
    op: str, shape: Shape, firsts: list[Array], counts: list[Array]
) -> tuple[Array, list[Array]]:
    """Lists a rectangle of whole numbers for each bin: each point's bin, and its row and its column."""
    xp = array_module(firsts[0])
    top, left, height, width = (xp.broadcast_to(values, shape).reshape(-1) for values in (*firsts, *counts))
    check_count(op, total := int((height * width).sum()) if height.size else 0)
    areas, width = (height * width).astype(np.int64), xp.maximum(width, 1).astype(np.int64)
    ends, numbers = xp.cumsum(areas), xp.arange(total)
    owners = xp.searchsorted(ends, numbers, "right")
    numbers, width = numbers - (ends - areas)[owners], width[owners]
    return owners, [top[owners] + numbers // width, left[owners] + numbers % width]


def check_count(op: str, samples: int) -> None:
    if samples > MOST_SAMPLES:
        raise bad_value(op, "the boxes", f"have at most {MOST_SAMPLES} samples in one call", samples)


def in_cells(boxes: Boxes, scales: list[float], box_grad: bool) -> list[Variable]:
    """Each column times its scale, as (R, 1, 1) in float64. A bad row, with `check_values` off, is zeros."""
    xp, send = boxes.corners.xp, boxes.corners.device.send
    reach = send(np.array([FAR / scale for scale in scales]))
    held = as_variable(xp.clip(xp.where(usable(boxes)[:, None], boxes.array, 0.0), -reach, reach))
    if box_grad and boxes.corners.requires_grad:
        held = where(held.array == boxes.array, cast(boxes.corners, np.float64), held)
    return list(separate((held * send(np.array(scales)))[..., None, None], 1))


def usable(boxes: Boxes) -> Array:
    return boxes.corners.xp.isfinite(boxes.array).all(axis=1) & (boxes.images >= 0)


def first_cells(boxes: Boxes, cells_an_image: int) -> Array:
    """That of each box's image, as (R, 1, 1)."""
    return boxes.corners.xp.where(usable(boxes), boxes.images * cells_an_image, NOWHERE)[:, None, None]


def at_least(x: Variable, least: float) -> Variable:
    return where(x.array >= least, x, x.xp.full((), least, np.float64))
