"""The errors that users see, and the source locations they point at."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Location:
    """A span of one source line. `caller` is the call that inlined the function it lies in."""

    file: str
    line: int
    column: int  # in characters, from 0
    width: int
    text: str  # the whole line
    caller: Location | None = None

    def render(self) -> str:
        indent = len(self.text) - len(self.text.lstrip())
        before = self.text[indent : self.column].expandtabs(4)
        shown = self.text[indent:].rstrip().expandtabs(4)
        return f"    {shown}\n    {' ' * len(before)}{'^' * max(self.width, 1)}"

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column + 1}"


NOWHERE = Location("<generated>", 0, 0, 0, "")


class TilecError(Exception):
    """A mistake that the user can mend. The command line prints it with no traceback."""

    def __init__(self, message: str, location: Location | None = None, hint: str | None = None) -> None:
        super().__init__(message, location, hint)
        self.message, self.location, self.hint = message, location, hint

    def __str__(self) -> str:
        place = self.location if self.location and self.location.line else None
        lines = [f"{place}: {self.message}", place.render()] if place else [self.message]
        while place and (place := place.caller):
            lines += [f"{place}: called from here", place.render()]
        if self.hint:
            lines.append(f"hint: {self.hint}")
        return "\n".join(lines)


class CompileError(TilecError):
    """The kernel's source is wrong."""


class ArgumentError(TilecError, ValueError):
    """A call's arguments do not fit the kernel's signature."""


class ScheduleError(TilecError):
    """A schedule cannot be met."""


class BackendError(TilecError, RuntimeError):
    """A backend that was asked for cannot run here."""


class FailedAssertion(TilecError, AssertionError):
    """A kernel's `assert` does not hold."""
