"""Calling kernels: checking arguments, choosing a backend and a schedule, and remembering both."""

from tilec.runtime.selection import use_backend, use_schedule

__all__ = ["use_backend", "use_schedule"]
