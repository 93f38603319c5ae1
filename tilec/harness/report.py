"""A benchmark's results as a table, as JSON and as a plot."""

from __future__ import annotations

import json
import math
import statistics
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tilec.errors import TilecError
from tilec.harness.bench import Entry, Report, Result

FORMAT = 1
_PACKAGES = ("torch", "triton", "nvidia-cutlass-dsl")


def progress_line(result: Result) -> str:
    times = [f"{e.name} {e.microseconds:.2f}" if e.microseconds else f"{e.name} FAILED" for e in result.entries]
    return f"{result.workload} {result.case}: {', '.join(times)}"


def print_report(report: Report, console: Console) -> None:
    card = report.roofline
    console.print(f"{card.device}; measured {card.bytes_per_second / 1e12:.2f} TB/s, {card.flops / 1e12:.0f} TFLOP/s")
    for workload, results in _by_workload(report).items():
        console.print(_table(workload, results))
        for line in (*_summaries(results), *_problems(results)):
            console.print(Text(line), soft_wrap=True)


def write_json(report: Report, path: Path) -> None:
    def entry(result: Result, each: Entry) -> dict[str, object]:
        found = asdict(each) | {"speedup": result.speedup(each)}
        return {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in found.items()}

    results = [asdict(result) | {"entries": [entry(result, e) for e in result.entries]} for result in report.results]
    content = {"format": FORMAT, "roofline": asdict(report.roofline), "versions": _versions(), "results": results}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def write_plot(report: Report, path: Path) -> None:
    """A bar for each time of ours, as a multiple of the fastest peer's speed. Losses are red."""
    try:
        from matplotlib.figure import Figure
    except ModuleNotFoundError:
        raise TilecError("a plot needs matplotlib", hint="pip install matplotlib") from None
    bars = [
        (f"{result.workload}  {result.case}  ({entry.name})", speedup)
        for result in report.results
        for entry in result.entries
        if entry.ours and (speedup := result.speedup(entry))
    ]
    figure = Figure(figsize=(10, 1.2 + 0.22 * len(bars)), layout="constrained")
    axes = figure.subplots()
    speeds = [speed for _, speed in bars]
    drawn = axes.barh(range(len(bars)), speeds, color=["tab:blue" if speed >= 1 else "tab:red" for speed in speeds])
    axes.bar_label(drawn, fmt="%.2f", padding=2, fontsize=8)
    axes.set_yticks(range(len(bars)), [label for label, _ in bars], fontsize=8)
    axes.set(ylim=(len(bars), -1), xlabel="speed, as a multiple of the fastest peer's", title=report.roofline.device)
    axes.axvline(1, color="black", linewidth=0.8)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def _by_workload(report: Report) -> dict[str, list[Result]]:
    grouped: dict[str, list[Result]] = {}
    for result in report.results:
        grouped.setdefault(result.workload, []).append(result)
    return grouped


def _table(workload: str, results: list[Result]) -> Table:
    peers = list(dict.fromkeys(e.name for result in results for e in result.entries if e.microseconds and not e.ours))
    table = Table("case", "tilec", title=f"{workload}, in µs", title_justify="left", box=box.SIMPLE_HEAD)
    for heading in ("time", *peers, "× fastest peer", "of roofline"):
        table.add_column(heading, justify="right")
    for result in results:
        times = {entry.name: entry.microseconds for entry in result.entries}
        for entry in (entry for entry in result.entries if entry.ours):
            speedup = result.speedup(entry)
            ratio = Text("-") if speedup is None else Text(f"{speedup:.2f}", style="red" if speedup < 1 else "")
            share = f"{result.floor / entry.microseconds:.0%}" if result.floor and entry.microseconds else "-"
            shown = [_time(times.get(name)) for name in (entry.name, *peers)]
            table.add_row(Text(result.case), Text(entry.name), *shown, ratio, share)
    return table


def _time(microseconds: float | None) -> str:
    return "-" if microseconds is None else f"{microseconds:.{2 if microseconds < 20 else 1}f}"


def _summaries(results: list[Result]) -> list[str]:
    speedups: dict[str, list[float]] = {}
    for result in results:
        for entry in result.entries:
            if entry.ours and (speedup := result.speedup(entry)):
                speedups.setdefault(entry.name, []).append(speedup)
    return [
        f"{name}, {len(found)} of {len(results)} cases: geometric mean {statistics.geometric_mean(found):.2f}×,"
        f" worst {min(found):.2f}×, best {max(found):.2f}×, slower in {sum(each < 1 for each in found)}"
        for name, found in speedups.items()
        if len(found) > 1
    ]


def _problems(results: list[Result]) -> list[str]:
    """The end of each distinct message. The JSON has all of it."""
    cases: dict[tuple[str, str], list[str]] = {}
    for result in results:
        for entry in (entry for entry in result.entries if entry.problem):
            ending = "\n".join(entry.problem.strip().splitlines()[-4:])[-500:]
            cases.setdefault((entry.name, ending), []).append(result.case)
    return [
        f"{name} has no time in {names[0] if len(names) == 1 else f'{len(names)} cases'}: {problem}"
        for (name, problem), names in cases.items()
    ]


def _versions() -> dict[str, str]:
    return {name: each.version for name in _PACKAGES for each in metadata.distributions(name=name)}
