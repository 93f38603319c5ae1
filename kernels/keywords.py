"""Keywords that a library function does not name. Other libraries have functions of the same names that take more."""

from __future__ import annotations

import difflib
import inspect
import warnings
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch


def check_keywords(
    function: Callable[..., Any],
    keywords: Mapping[str, object],
    unsupported: Mapping[str, object],
    harmless: Collection[str] = (),
    allow_misspelling: bool = False,
) -> None:
    """Refuses the keywords that would change the result, and warns of unknown ones.

    `unsupported` gives each such keyword the value with which it asks for nothing. `harmless` ones only steer another
    library's kernels. A keyword that is spelt nearly like a parameter was meant to change the result, so it is refused.
    """
    for name, value in keywords.items():
        if name in unsupported:
            if value is not None and (isinstance(value, torch.Tensor) or value != unsupported[name]):
                raise NotImplementedError(
                    f"{function.__name__}: `{name}` is not supported, and would change the result"
                )
        elif name not in harmless:
            _report_unknown(function, name, allow_misspelling)


@torch.compiler.assume_constant_result
def _report_unknown(function: Callable[..., Any], name: str, allow_misspelling: bool) -> None:
    parameters = [
        each.name for each in inspect.signature(function).parameters.values() if each.kind != each.VAR_KEYWORD
    ]
    similar = difflib.get_close_matches(name, parameters, n=1, cutoff=0.8)
    suggestion = f"; did you mean `{similar[0]}`?" if similar else ""
    if similar and not allow_misspelling:
        raise TypeError(f"{function.__name__} has no keyword `{name}`{suggestion}")
    warn(f"{function.__name__} ignores the unknown keyword `{name}`{suggestion}")


@torch.compiler.assume_constant_result  # torch.compile then warns as it traces, and does not break its graph.
def warn(message: str) -> None:
    """Warns at the line that called the library."""
    library, frame, level = Path(__file__).parent, inspect.currentframe(), 1
    while frame is not None and Path(frame.f_code.co_filename).parent == library:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
