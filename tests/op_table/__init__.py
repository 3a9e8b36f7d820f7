"""One row for each differentiable op. test_op_table.py derives every generic test from it."""

from . import convolution, light, losses, normalization, pooling, roi

ROWS = [*light.ROWS, *losses.ROWS, *convolution.ROWS, *pooling.ROWS, *normalization.ROWS, *roi.ROWS]
