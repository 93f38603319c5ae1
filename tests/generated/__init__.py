"""Random well-typed kernels, and what runs them through the backends."""
