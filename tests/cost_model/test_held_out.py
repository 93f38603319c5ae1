"""The cost model's error on timings that its constants are not fitted to."""

from dataclasses import replace

import pytest

from tests.cost_model.fit import fitted, read_cases, summary
from tilec.backends.cutedsl.tuning.rates import RATES


@pytest.fixture(scope="module")
def cases():
    return read_cases()


def test_the_constants_in_use_predict_the_held_out_cases(cases):
    held_out = [case for case in cases if case.is_held_out]
    error, mean_regret, worst_regret = summary(held_out, RATES)
    assert len(held_out) >= 8 and error < 0.2 and mean_regret < 1.05 and worst_regret < 1.15


def test_the_fitter_mends_a_wrong_constant(cases, monkeypatch):
    wrong = replace(RATES, shared_bytes_per_cycle=RATES.shared_bytes_per_cycle / 3)
    monkeypatch.setattr("tests.cost_model.fit.RATES", wrong)
    fitting, held_out = ([case for case in cases if case.is_held_out == held] for held in (False, True))
    assert summary(held_out, fitted(fitting))[0] < summary(held_out, wrong)[0] / 2
