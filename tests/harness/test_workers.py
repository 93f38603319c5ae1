import os
import signal
import time
from functools import partial

from tilec.harness.workers import Failure, Workers


def test_an_error_a_crash_and_a_hang_each_cost_one_task():
    tasks = [
        partial(int, "x"),
        partial(signal.raise_signal, signal.SIGKILL),
        partial(time.sleep, 600),
        os.getpid,
    ]
    with Workers(jobs=1, seconds=3) as workers:
        error, crash, hang, child = (result for _, result in sorted(workers.each(tasks)))
    assert error.reason.startswith("ValueError") and "Traceback" in error.trace
    assert crash == Failure("its process died (Killed)")
    assert hang == Failure("it did not finish in 3 s")
    assert child != os.getpid() and not os.path.exists(f"/proc/{child}")


def test_a_child_finishes_its_group_before_it_takes_another():
    with Workers(jobs=0, seconds=3) as workers:
        assert [position for position, _ in workers.each([int] * 5, groups="abacb")] == [0, 2, 1, 4, 3]
