"""The language: from a `.tile` file or a Python function to the tile IR."""

from tilec.language.definition import Definition, Draw, Example, Parameter
from tilec.language.sizes import Dim, Size, evaluate

__all__ = ["Definition", "Dim", "Draw", "Example", "Parameter", "Size", "evaluate"]
