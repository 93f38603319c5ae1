"""Verifying, timing and tuning kernels from their examples."""
