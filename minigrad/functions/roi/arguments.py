"""Checks of boxes and of the index that each box carries. Both return a copy, for the backward to keep."""

from typing import Any

import numpy as np

from minigrad._errors import bad_type, bad_value
from minigrad.backends.devices import Array
from minigrad.backends.dispatch import kernels
from minigrad.configuration import config
from minigrad.functions._arguments import every_row, shaped, variable

FAMILY = "minigrad.functions.roi"


def box_array(op: str, name: str, boxes: Any) -> Array:
    checked = variable(op, name, boxes)
    if checked.ndim != 2 or checked.shape[1] != 4:
        rule = "be (R, 4) as (y1, x1, y2, x2), not (R, 5) as (batch, x1, y1, x2, y2)"
        raise bad_value(op, name, rule, f"shape {checked.shape}")
    if checked.dtype.kind not in "iuf":
        raise bad_type(op, name, "hold real numbers", checked.dtype)
    array = checked.array.astype(np.float64, order="C")
    if config.check_values:
        every_row(op, name, "be finite", checked.xp.isfinite(array).all(axis=1), array)
    return array


def row_indices(op: str, name: str, indices: Any, rows: int, limit: int) -> Array:
    """Floats pass if they are whole, since indices are often a column cut from the boxes."""
    checked = shaped(op, name, variable(op, name, indices), (rows,))
    if checked.dtype.kind not in "iuf":
        raise bad_type(op, name, "hold integers", checked.dtype)
    valid = kernels(FAMILY, checked.array).indices_within(checked.array, limit)
    if config.check_values:
        every_row(op, name, f"be whole numbers in [0, {limit})", valid >= 0, checked.array)
    return valid
