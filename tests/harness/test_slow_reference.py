"""A reference that runs out of time is not a backend that hangs."""

import time
from functools import partial

import torch

from tilec.harness import verify
from tilec.harness.judge import Verdict, judge
from tilec.harness.problems import example_call
from tilec.harness.terminal import print_verification
from tilec.harness.workers import Failure, Workers, computing_reference
from tilec.language import load_text

ENDLESS = """import tilec as tc
@tc.kernel
@tc.example(steps=1000000000)
def endless(x: tc.Tensor[4], steps: int):
    for _ in tc.grid(1):
        for i in range(steps):
            x[:] += 1
"""


def instant_backend(*arguments, empty):
    pass


def hang_after_the_reference():
    with computing_reference():
        pass
    time.sleep(600)


def test_the_timeout_blames_the_part_that_was_running(monkeypatch, request):
    monkeypatch.syspath_prepend(request.config.rootpath)  # the children import this module
    definition = load_text(ENDLESS, "endless.tile")["endless"]
    problem = example_call(definition, definition.examples[0], {})[1]
    with Workers(jobs=1, seconds=120) as workers:

        def within_seconds(task):
            workers.seconds = 120
            assert workers.run(partial(instant_backend, empty=None)) is None  # the imports may take long
            workers.seconds = 2
            return workers.run(task)

        slow = within_seconds(partial(judge, problem, instant_backend, {}, torch.device("cpu")))
        hang = within_seconds(hang_after_the_reference)
    assert slow.slow_reference and slow.reason.startswith("the reference, not the backend, took more than 2 s")
    assert hang == Failure("it did not finish in 2 s")


def test_a_slow_reference_fails_only_a_kernel_with_no_other_case(capsys):
    trial = verify.Trial("kernel", "large", "triton", torch.device("cuda"), problem=None)
    slow = verify._outcome_of(trial, Failure("the reference took long", timed_out=True, slow_reference=True))
    small = verify.Outcome("kernel", "small", "triton", Verdict(compared=True))
    both, alone = verify.Verification((small, slow), {}), verify.Verification((slow,), {})
    assert both.passed and not alone.passed
    print_verification(both)
    report = capsys.readouterr().out
    assert "not compared: kernel on triton, large: the reference took long" in report
    assert "1 passed, 0 failed, 1 not compared" in report and "FAILED" not in report
    print_verification(alone)
    assert "FAILED kernel: the reference was too slow" in capsys.readouterr().out
