"""All that exists only for programs that were written for Chainer."""
