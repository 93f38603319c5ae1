"""A tile-level kernel language and its compiler."""

from pathlib import Path

# In a checkout, `backends/` and `kernels/` lie beside this package; a wheel holds them inside it.
if not (Path(__file__).parent / "backends").is_dir():
    __path__.append(str(Path(__file__).parent.parent))
