"""The language: from a `.tile` file or a Python function to the tile IR."""

from tilec.language.binding import bind_sizes
from tilec.language.checker import check
from tilec.language.definition import Definition, Example, Parameter
from tilec.language.draw import Draw
from tilec.language.files import load_file, load_text
from tilec.language.signature import from_function
from tilec.language.sizes import Dim, Size, evaluate

__all__ = [
    "Definition",
    "Dim",
    "Draw",
    "Example",
    "Parameter",
    "Size",
    "bind_sizes",
    "check",
    "evaluate",
    "from_function",
    "load_file",
    "load_text",
]
