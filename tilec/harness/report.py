"""The results of benchmarks and of tuning: as text, as JSON and as a plot."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, fields
from importlib.util import find_spec
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tilec.errors import TilecError
from tilec.harness.bench import Entry, Report, Result, Startup
from tilec.harness.jobs import Job
from tilec.harness.startup import BATCHES
from tilec.harness.timing import Roofline
from tilec.harness.tune import Tuning
from tilec.harness.workers import Failure
from tilec.schedule import format_schedule

FORMAT = 1

_ENTRY_FIELDS = {field.name for field in fields(Entry)}
_APART = "apart: with a small torch kernel between calls, whose own time is taken off"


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
    if report.startups:
        console.print(_startup_table(report.startups))


def write_json(report: Report, path: Path) -> None:
    def entry(result: Result, each: Entry) -> dict[str, object]:
        found = asdict(each) | {"speedup": result.speedup(each), "speedup_apart": result.speedup_apart(each)}
        return {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in found.items()}

    results = [asdict(result) | {"entries": [entry(result, e) for e in result.entries]} for result in report.results]
    content = {"format": FORMAT, "roofline": asdict(report.roofline), "versions": report.versions, "results": results}
    _write(path, content | {"startups": [asdict(each) for each in report.startups]})


def read_json(paths: Sequence[Path]) -> Report:
    """Joins the files that `write_json` made. A case that several hold is taken from the last."""
    results: dict[tuple[str, str], Result] = {}
    startups: dict[tuple[str, str], Startup] = {}
    for path in paths:
        try:
            content = json.loads(path.read_text(encoding="utf-8"))
            if content["format"] != FORMAT:
                raise ValueError(f"it has format {content['format']}, and this tilec reads format {FORMAT}")
            roofline, versions = Roofline(**content["roofline"]), content["versions"]
            startups |= {(each["name"], each["backend"]): Startup(**each) for each in content.get("startups", ())}
            for each in content["results"]:
                entries = [{name: entry[name] for name in entry.keys() & _ENTRY_FIELDS} for entry in each["entries"]]
                result = Result(**each | {"entries": tuple(Entry(**entry) for entry in entries)})
                results[result.workload, result.case] = result
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise TilecError(f"{path} is not what `tilec bench --json` writes: {error!r}") from None
    return Report(roofline, tuple(results.values()), versions, tuple(startups.values()))


def tuning_summary(job: Job, outcome: Tuning | Failure, shown: int) -> str:
    """One line, then at most `shown` finalists, and as many distinct reasons for a rejection."""
    if isinstance(outcome, Failure):
        return f"FAILED {job.label}: {outcome.trace or outcome.reason}"
    first = next(iter(outcome.times.values()))
    counts = f"{len(outcome.times)} timed, {len(outcome.rejected)} rejected"
    lines = [
        f"{job.label}: {outcome.microseconds:.2f} µs, from {first:.2f} ({counts}): {format_schedule(outcome.schedule)}"
    ]
    lines += [f"  {outcome.times[text]:10.2f} µs  {text}" for text in outcome.finalists[:shown]]
    reasons = {reason.strip().partition("\n")[0][:200]: text for text, reason in outcome.rejected.items()}
    rejections = [f"  rejected {text}: {reason}" for reason, text in reasons.items()]
    return "\n".join(lines + rejections[:shown])


def write_tunings(outcomes: Sequence[tuple[Job, Tuning | Failure]], path: Path) -> None:
    def record(job: Job, outcome: Tuning | Failure) -> dict[str, object]:
        known = {"case": job.label, "backend": job.place.backend, "class": job.place.shape_class, "sizes": job.sizes}
        if isinstance(outcome, Failure):
            return known | {"problem": outcome.reason}
        candidates = {"times": outcome.times, "finalists": outcome.finalists, "rejected": outcome.rejected}
        return {**known, "best": format_schedule(outcome.schedule), **candidates}

    _write(path, {"format": FORMAT, "tunings": [record(*each) for each in outcomes]})


def require_plotting() -> None:
    if find_spec("matplotlib") is None:
        raise TilecError("a plot needs matplotlib", hint="pip install matplotlib")


def write_plot(report: Report, path: Path) -> None:
    """A bar for each time of ours, as a multiple of the fastest peer's speed. Losses are red."""
    require_plotting()
    from matplotlib.figure import Figure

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


def _write(path: Path, content: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def _by_workload(report: Report) -> dict[str, list[Result]]:
    grouped: dict[str, list[Result]] = {}
    for result in report.results:
        grouped.setdefault(result.workload, []).append(result)
    return grouped


def _table(workload: str, results: list[Result]) -> Table:
    peers = list(dict.fromkeys(e.name for result in results for e in result.entries if e.microseconds and not e.ours))
    table = Table("case", "tilec", title=f"{workload}, in µs", title_justify="left", box=box.SIMPLE_HEAD)
    short = any(entry.apart for result in results for entry in result.entries)
    if short:
        table.caption, table.caption_justify = _APART, "left"
    for heading in ("time", *peers, "× fastest peer", "of roofline", *(("time apart", "× apart") if short else ())):
        table.add_column(heading, justify="right")
    for result in results:
        times = {entry.name: entry.microseconds for entry in result.entries}
        for entry in (entry for entry in result.entries if entry.ours):
            share = f"{result.floor / entry.microseconds:.0%}" if result.floor and entry.microseconds else "-"
            shown = [_time(times.get(name)) for name in (entry.name, *peers)]
            apart = (_time(entry.apart), _ratio(result.speedup_apart(entry))) if short else ()
            table.add_row(Text(result.case), Text(entry.name), *shown, _ratio(result.speedup(entry)), share, *apart)
    return table


def _startup_table(startups: Sequence[Startup]) -> Table:
    table = Table("kernel", "backend", title="startup: a first call, in ms", title_justify="left", box=box.SIMPLE_HEAD)
    for heading in ("cold", "of which tilec's passes", "warm", f"variants for batches of 1 to {BATCHES[-1]}"):
        table.add_column(heading, justify="right")
    for each in startups:
        times = (f"{1e3 * seconds:.0f}" for seconds in (each.cold, each.passes, each.warm))
        table.add_row(each.name, each.backend, *times, str(each.variants))
    return table


def _time(microseconds: float | None) -> str:
    if microseconds is None:
        return "-"
    return f"{microseconds:.2f}" if microseconds < 20 else f"{microseconds:.1f}"


def _ratio(speedup: float | None) -> Text:
    return Text("-") if speedup is None else Text(f"{speedup:.2f}", style="red" if speedup < 1 else "")


def _summaries(results: list[Result]) -> list[str]:
    """For each contender of ours: beside the fastest peer, the same apart, and CuTe DSL beside Triton."""
    speedups: dict[str, list[float]] = {}
    for result in results:
        times = {entry.name: entry.microseconds for entry in result.entries if entry.microseconds}
        for entry in (entry for entry in result.entries if entry.ours and entry.microseconds):
            found = {entry.name: result.speedup(entry), f"{entry.name} apart": result.speedup_apart(entry)}
            if entry.name == "cutedsl" and "triton" in times:
                found["cutedsl beside triton"] = times["triton"] / times["cutedsl"]
            for name, speedup in found.items():
                if speedup:
                    speedups.setdefault(name, []).append(speedup)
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
