"""What is known to have happened before what: vector clocks, and the barriers that pass them on.

A race is found from what a warp group can know, so it is found whether or not this interleaving loses it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from tilec.backends.simulator.faults import BARRIER, require

# A warp group and a count of its steps, or a barrier and a count of its phases.
Moment = tuple[Hashable, int]
MOST_BYTES = 2**20 - 1


class Clock(dict[Hashable, int]):
    """For each warp group, the step that all its threads are known to have passed; for each barrier, its phases."""

    def knows(self, moment: Moment) -> bool:
        return self.get(moment[0], 0) >= moment[1]

    def learn(self, moments: Iterable[Moment]) -> None:
        for who, count in moments:
            if self.get(who, 0) < count:
                self[who] = count


class Stage(int):
    """A pipeline's stage, which remembers how many times its role had gone round."""

    lap = 0


class Phase(Stage):
    """A phase bit, which likewise remembers the phase that is meant."""


@dataclass(eq=False)
class Barrier:
    """An mbarrier. A phase ends when `expected` arrivals are in and every announced byte has landed."""

    name: str
    expected: int
    phases: int = 0
    arrived: int = 0
    bytes: int = 0
    published: Clock = field(default_factory=Clock)  # by the phases that have ended
    gathered: Clock = field(default_factory=Clock)
    arrivals: list[Moment] = field(default_factory=list)
    endings: list[list[Moment]] = field(default_factory=list)  # what ended each phase

    @property
    def ending(self) -> Moment:
        """The end of the current phase."""
        return self, self.phases + 1

    def known_to_reach(self, phases: int, clock: Clock) -> bool:
        if phases <= 0 or clock.knows((self, phases)):
            return True
        return phases <= self.phases and all(map(clock.knows, self.endings[phases - 1]))

    def join(self, clock: Clock) -> None:
        early = f"{self.name} may still be in its previous phase, which this would count towards"
        require(self.known_to_reach(self.phases, clock), BARRIER, early)
        self.gathered.learn(clock.items())

    def arrive(self, count: int, clock: Clock, moment: Moment, announced: int = 0) -> None:
        self.join(clock)
        self.arrived, self.bytes = self.arrived + count, self.bytes + announced
        surplus = f"{self.name} expects {self.expected} arrivals and gets {self.arrived}"
        require(self.arrived <= self.expected, BARRIER, surplus)
        require(self.bytes <= MOST_BYTES, BARRIER, f"{self.name} cannot count {self.bytes} bytes")
        self.arrivals.append(moment)
        self.gathered.learn([moment])
        self._end_if_complete()

    def land(self, count: int, clock: Clock) -> None:
        self.join(clock)
        self.bytes -= count
        self.arrivals.append(self.ending)
        self._end_if_complete()

    def passes(self, parity: int) -> bool:
        """What the hardware tests, which is only one bit."""
        return self.phases & 1 != parity

    def state(self) -> str:
        return f"{self.arrived} of {self.expected} arrivals, {self.bytes} bytes to come"

    def _end_if_complete(self) -> None:
        if self.arrived == self.expected and not self.bytes:
            self.published.learn([*self.gathered.items(), self.ending])
            self.endings.append(self.arrivals)
            self.phases, self.arrived, self.arrivals = self.phases + 1, 0, []
