"""The library: ready-made kernels behind the signatures that their callers already use."""
