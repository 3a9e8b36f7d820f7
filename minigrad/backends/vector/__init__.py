"""Kernels with explicit vectors, which are generated for the processor and run without the GIL.

`code` writes a kernel, `machine` compiles it, and a `program` lists the calls that make up one op. Sizes,
steps and offsets are in bytes unless their name says otherwise, and a *table* is an array of int64 offsets.
"""
