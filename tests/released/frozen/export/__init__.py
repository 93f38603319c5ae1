from pathlib import Path as _Path

from ._loader import load_kernels as _load_kernels

globals().update(_load_kernels(_Path(__file__).parent))
