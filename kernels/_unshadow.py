"""Python run in a checkout's root finds this folder as `kernels`, the name of a package that transformers needs."""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path


def step_aside() -> None:
    """Makes `import kernels` give the installed package of that name, if there is one."""
    outside_checkouts = [entry for entry in sys.path if not Path(entry, "kernels", Path(__file__).name).exists()]
    spec = PathFinder.find_spec("kernels", outside_checkouts)
    if spec and spec.loader:
        module = sys.modules["kernels"] = module_from_spec(spec)
        spec.loader.exec_module(module)
