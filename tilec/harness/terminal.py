"""What commands show in the terminal: progress bars, and the report of a verification."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from tilec.harness.compare import NORM_MULTIPLE, WORST_MULTIPLE
from tilec.harness.judge import Verdict
from tilec.harness.verify import Outcome, Verification


def console() -> Console:
    return Console(width=None if sys.stdout.isatty() else 200, highlight=False, markup=False)


@contextmanager
def progress(doing: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function that takes how much is done, and the total."""
    stderr = Console(stderr=True)
    bar = Progress(console=stderr, transient=True, disable=not stderr.is_terminal, redirect_stdout=sys.stdout.isatty())
    with bar:
        task = bar.add_task(doing, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@contextmanager
def showing_outcomes() -> Iterator[Callable[[Outcome, int], None]]:
    """Gives `verify` its `on_outcome`. A failure is printed at once, in case the run is cut short."""
    done = itertools.count(1)
    with progress("verifying") as show:

        def on_outcome(outcome: Outcome, total: int) -> None:
            show(next(done), total)
            if outcome.verdict.fault:
                print(f"FAILED {_place(outcome)}:\n{outcome.verdict.fault.rstrip()}\n", flush=True)

        yield on_outcome


def print_verification(result: Verification) -> None:
    if result.outcomes:
        console().print(_table(result))
        print("The figures are errors by norm and by worst element, as multiples of the interpreter's own at the")
        print(f"kernel's dtypes. The limits are {NORM_MULTIPLE} and {WORST_MULTIPLE}.")
    noted = [each for each in (*result.outcomes, *result.race_checks) if each.verdict.note]
    notes = [f"note: {each.kernel}: {each.verdict.note}" for each in noted]
    for note in dict.fromkeys(notes):
        print(note)
    skipped = [each for each in result.outcomes if each.verdict.skipped]
    for each in skipped:
        print(f"not compared: {_place(each)}: {each.verdict.skipped}")
    for kernel in result.vacuous:
        slow = any(each.kernel == kernel for each in skipped)
        cause = "the reference was too slow" if slow else "the interpreter's results are all unwritten or NaN"
        print(f"FAILED {kernel}: {cause}, so nothing could be compared")
    for backend, reason in result.not_run.items():
        print(f"not run: {backend}: {reason}")
    if result.race_checks:
        racing = dict.fromkeys(each.kernel for each in result.race_checks if each.verdict.fault)
        print(f"race check: FAILED for {', '.join(racing)}" if racing else "race check: no race found")
    failed = len(result.failures)
    passed = len(result.outcomes) + len(result.race_checks) - failed - len(skipped)
    print(f"{passed} passed, {failed} failed" + (f", {len(skipped)} not compared" if skipped else ""))


def _place(outcome: Outcome) -> str:
    schedule = f" ({outcome.schedule})" if outcome.schedule else ""
    return f"{outcome.kernel} on {outcome.backend}{schedule}, {outcome.case}"


def _table(result: Verification) -> Table:
    backends = list(dict.fromkeys(outcome.backend for outcome in result.outcomes))
    rows: dict[tuple[str, str], dict[str, Text]] = {}
    for each in result.outcomes:
        rows.setdefault((each.kernel, each.case), {})[each.backend] = _cell(each.verdict)
    table = Table("kernel", "case", *backends, box=box.SIMPLE_HEAD)
    for (kernel, case), cells in rows.items():
        table.add_row(Text(kernel), Text(case), *(cells.get(backend, "") for backend in backends))
    return table


def _cell(verdict: Verdict) -> Text:
    if verdict.fault:
        return Text("FAILED", style="red")
    if verdict.skipped:
        return Text("slow reference" if not verdict.note else "no gradient", style="yellow")
    return Text(f"ok {verdict.norm:.1f} {verdict.worst:.1f}")
