"""Fits Hopper's cost model to timings.csv, and prints its error on the cases that are held out.

A row is the time of one schedule of one case, which is a kernel at some sizes, on an H100. Only the differences within
a case decide which schedule is chosen, so a case's common error counts for little. The timings do not pin down every
constant, so each is also drawn towards its present value.
"""

import argparse
import csv
import re
import zlib
from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from tests.simulator.plans import kernels_of
from tilec.backends.cutedsl.tuning import rates as rates_module
from tilec.backends.cutedsl.tuning.model import SPARE_REGISTERS, cycles, footprint, spare_registers
from tilec.backends.cutedsl.tuning.rates import RATES
from tilec.backends.cutedsl.tuning.workload import workloads
from tilec.backends.summary import CYCLES_PER_MICROSECOND
from tilec.harness.problems import example_call
from tilec.runtime.devices import target_named
from tilec.runtime.launchers import read_schedule
from tilec.variant import describe

TIMINGS = Path(__file__).with_name("timings.csv")
HELD_OUT = 4  # one case in so many
COMMON_WEIGHT = 0.3
PRIOR_WEIGHT = 0.25
OUTLIER = 0.08  # an error, as a logarithm, beyond which it counts linearly and not as a square
STEPS = 12


@dataclass
class Case:
    name: str
    work: object  # of the kernel's one grid with dots
    schedules: list  # of (footprint, options)
    microseconds: np.ndarray

    @property
    def is_held_out(self):
        return zlib.crc32(self.name.encode()) % HELD_OUT == 0

    def errors(self, rates):
        predicted = [cycles(self.work, one, options, rates) for one, options in self.schedules]
        return np.log(np.array(predicted) / CYCLES_PER_MICROSECOND / self.microseconds)

    def regret(self, rates):
        """The time of the schedule that the model prefers, over that of the fastest."""
        return self.microseconds[np.argmin(self.errors(rates) + np.log(self.microseconds))] / self.microseconds.min()


def read_cases():
    rows = defaultdict(list)
    with TIMINGS.open() as file:
        for row in csv.DictReader(file):
            rows[row["file"], row["kernel"], int(row["example"]), row["sizes"]].append(row)
    return [_case(*key, found) for key, found in rows.items()]


def _case(file, kernel, example, sizes, rows):
    definition = kernels_of(file)[kernel]
    changes = {name: int(size) for name, size in (each.split("=") for each in sizes.split())}
    call = example_call(definition, definition.examples[example], changes)[0]
    works = workloads(describe(call.program, call.arguments, target_named("sm_90a")), call.sizes)
    [(position, work)] = [(position, work) for position, work in enumerate(works) if work.dots and work.runs]
    schedules, times = [], []
    for row in rows:
        schedule = read_schedule(call.program, row["schedule"])
        options = schedule.grid(position)
        one = footprint(work, schedule.tiles, options)
        if cycles(work, one, options) and spare_registers(work, one, options) >= SPARE_REGISTERS:  # it is offered
            schedules.append((one, options))
            times.append(float(row["microseconds"]))
    return Case(f"{kernel} {sizes}", work, schedules, np.array(times))


def fitted(cases, names=()):
    """By Gauss-Newton steps on the logarithms of these constants, or of all."""
    names = names or list(asdict(RATES))
    start = [getattr(RATES, name) for name in names]

    def rates_at(moves):
        return replace(RATES, **dict(zip(names, np.exp(moves) * start, strict=True)))

    def residuals(moves):
        errors = [case.errors(rates_at(moves)) for case in cases]
        within = np.concatenate([each - (1 - COMMON_WEIGHT) * np.median(each) for each in errors])
        return np.concatenate([within / (1 + (within / OUTLIER) ** 2) ** 0.25, PRIOR_WEIGHT * moves])

    moves = np.zeros(len(names))
    for _ in range(STEPS):
        here = residuals(moves)
        slopes = np.stack([(residuals(moves + 0.01 * unit) - here) / 0.01 for unit in np.eye(len(names))], axis=1)
        moves -= 0.5 * np.linalg.lstsq(slopes, here, rcond=None)[0]
    return rates_at(moves)


def summary(cases, rates):
    """The median error of a time, and the geometric mean and the worst of the cases' regrets."""
    errors = np.concatenate([case.errors(rates) for case in cases])
    regrets = np.array([case.regret(rates) for case in cases])
    return np.expm1(np.median(abs(errors))), np.exp(np.log(regrets).mean()), regrets.max()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.cost_model.fit", description=__doc__)
    parser.add_argument("--write", action="store_true", help="put the new constants in rates.py")
    parser.add_argument("--only", nargs="+", choices=list(asdict(RATES)), metavar="CONSTANT", help="leave the others")
    options = parser.parse_args()
    cases = read_cases()
    fitting, held_out = ([case for case in cases if case.is_held_out == held] for held in (False, True))
    new = fitted(fitting, options.only)
    for label, rates in (("present", RATES), ("fitted", new)):
        for part, some in (("fitting", fitting), ("held-out", held_out)):
            error, mean, worst = summary(some, rates)
            print(f"{label}, {len(some)} {part} cases: error {error:.1%}, regret {mean:.3f}, at worst {worst:.3f}")
    if options.write:
        path = Path(rates_module.__file__)
        text = path.read_text()
        for name, value in asdict(new).items():
            text = re.sub(rf"(?m)(?<=^    {name}: float = )[\d.]+", f"{float(f'{value:.3g}'):g}", text)
        path.write_text(text)


if __name__ == "__main__":
    main()
