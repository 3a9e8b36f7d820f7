"""One row for each differentiable op. test_op_table.py derives every generic test from it."""

from . import convolution, light, losses, normalization, peers, points, pooling, roi, roi_pooling

_MODULES = light, losses, convolution, pooling, normalization, roi, roi_pooling, points, peers
ROWS = [row for module in _MODULES for row in module.ROWS]
