"""Compiled kernels as a folder that runs without tilec: `writer` makes one, and `loader`, copied into it, reads it."""
