"""The `tilec` command: its arguments, and how errors end it. The commands themselves are in `harness.commands`."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from tilec.errors import TilecError
from tilec.runtime.selection import BACKENDS

_COMPILERS = ("cutedsl", "triton")
_LONGEST_WAIT = 2e6  # in seconds: the operating system counts a wait in 31 bits of milliseconds


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        self.exit(1, f"error: {message}\n")


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    from tilec.harness import commands  # after parsing, so that --help does not wait for torch

    try:
        status: int = getattr(commands, f"run_{options.command}")(options)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (TilecError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="tilec", description="Compiles, verifies, tunes and times tile kernels.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *shared: str) -> Any:
        sub = commands.add_parser(name, help=summary, description=summary)
        for flag in shared:
            sub.add_argument(flag, **_SHARED[flag])
        return sub.add_argument

    building = ("file", "--arch", "--kernel", "--example", "--set", "--schedule", "--backward")
    add = command("compile", "print a kernel's generated code, or write its PTX or cubins; needs no GPU", *building)
    add("--backend", choices=_COMPILERS, help="default: the fastest for the architecture")
    add("--emit", choices=("source", "ir", "plan", "ptx", "cubin"), default="source")
    add("--after", metavar="PASS", help="with --emit plan, show the plan as this pass leaves it")
    add("-o", dest="output", type=Path, metavar="PATH", help="a file; for ptx and cubin, a folder")

    add = command("explain", "summarise how a backend will run a kernel; needs no GPU", *building)
    add("--backend", choices=_COMPILERS, help="default: the fastest for the architecture")

    add = command("export", "build a package of compiled kernels; needs no GPU", "--arch", "--kernel", "--set")
    add("files", nargs="+", type=Path, metavar="FILE")
    add("--example", type=int, metavar="N", help="only this example, from 1 (default: all)")
    add("--schedule", **_SHARED["--schedule"])
    add("-o", dest="output", type=Path, metavar="FOLDER", required=True)

    running = ("--jobs", "--timeout")
    add = command("verify", "check each backend against the float64 interpreter", "--kernel", "--set", *running)
    add("files", nargs="+", type=Path, metavar="FILE")
    add("--backend", choices=BACKENDS, action="append", help="only this one, which must be able to run; repeatable")
    add("--schedule", **_SHARED["--schedule"])
    add("--backward", action="store_true", help="run the derived backward on every backend, not only the interpreter")
    add("--small", action="store_true", help="leave out the examples' own sizes on a GPU")
    add("--arch", choices=("sm_90a", "sm_100a", "sm_103a"), help="what the simulator imitates (default: sm_90a)")

    add = command("tune", "find and store the fastest schedules on this GPU", "--kernel", "--set", *running)
    add("names", nargs="+", metavar="FILE|NAME[:REGEX]", help="a file of kernels, or a workload of `tilec bench`")
    add("--example", type=int, metavar="N", help="only this example of a file, from 1 (default: all)")
    add("--backend", choices=_COMPILERS, help="default: the one that a call would use")
    add("--backward", **_SHARED["--backward"])
    add("--candidates", type=_count, default=48, metavar="N", help="the most schedules to try (default: 48)")
    add("--schedule", action="append", default=[], metavar="TEXT", help="try this one too; repeatable")
    add("--seconds", type=_seconds, default=0.2, help="of timing for each shape's finalists (default: 0.2)")
    add("-o", dest="output", type=Path, metavar="FOLDER", help="store the schedules here, not beside the source")
    add("--json", type=Path, metavar="PATH", help="write every candidate's time")

    add = command("bench", "time the library beside its peers on this GPU", *running)
    add("names", nargs="*", metavar="NAME[:REGEX]", help="a workload, or a file of kernels; the pattern picks cases")
    add("--list", action="store_true", help="name the cases and run nothing")
    add("--backend", choices=_COMPILERS, action="append", help="repeatable (default: the one that a call would use)")
    add("--schedule", action="append", metavar="TEXT", help="time this schedule ('' for the usual one); repeatable")
    add("--backward", **_SHARED["--backward"])
    add("--peers", metavar="WORDS", help="only peers whose names have one of these comma-separated words, or 'none'")
    add("--seconds", type=_seconds, default=0.3, help="of timing for each case (default: 0.3)")
    add("--json", type=Path, metavar="PATH")
    add("--plot", type=Path, metavar="PATH")
    add("--from", dest="read", nargs="+", type=Path, metavar="JSON", help="show earlier results; needs no GPU")

    add = command("cache", "show or clear the cache of compiled code")
    add("action", nargs="?", choices=("show", "clear"), default="show")
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**63:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count")
    return int(text)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text):
            return min(float(text), _LONGEST_WAIT)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")


_SHARED: dict[str, dict[str, Any]] = {
    "file": {"type": Path, "metavar": "FILE", "help": "a .tile or .py file"},
    "--arch": {"help": "such as sm_90a or gfx942 (default: the local GPU's, else sm_90a)"},
    "--kernel": {"metavar": "NAME", "help": "only this kernel"},
    "--example": {"type": int, "default": 1, "metavar": "N", "help": "the example to follow, from 1 (default: 1)"},
    "--set": {
        "action": "append",
        "default": [],
        "metavar": "NAME=VALUE",
        "help": "change a dimension, scalar or constant of the example; repeatable",
    },
    "--schedule": {"metavar": "TEXT", "help": "pin tile sizes and options, as in 'm=128 k=64 stages=4'"},
    "--backward": {"action": "store_true", "help": "take the derived backward of a file's kernels in their place"},
    "--jobs": {"type": _count, "metavar": "N", "help": "child processes (default: one a core; 0 runs in this process)"},
    "--timeout": {
        "type": _seconds,
        "default": 300,
        "metavar": "SECONDS",
        "help": "for a child's run (default: 300)",
    },
}
