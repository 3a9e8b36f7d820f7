"""Convolution, transposed convolution and the weight gradient: three faces of one trilinear form."""
