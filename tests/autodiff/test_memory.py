"""The memory that a derived backward holds, and the zeros that it need not write."""

import weakref

import pytest
import torch

import tilec as tc
from tests.autodiff.test_derivation import ROOT, outline, problem_of, verdict_of
from tests.language.sources import kernel
from tilec.autodiff import derive, overlay
from tilec.backends import simulator
from tilec.backends.host import Host
from tilec.backends.naming import Writer
from tilec.harness.gradients import backward_problem, derive_all, memory_report
from tilec.harness.judge import judge
from tilec.ir import Empty
from tilec.passes import canonical
from tilec.runtime.arguments import bind
from tilec.runtime.devices import backend_module, target_of
from tilec.runtime.selection import named_backend
from tilec.schedule import Schedule
from tilec.variant import Target, describe

MIB = 2**20


def peak_bytes(problem, tiles):
    """Runs the generated host code on meta tensors, with its launches left out."""
    variant, writer = describe(problem.program, problem.meta_arguments(), Target()), Writer()
    Host(variant, canonical(variant, tiles), writer).write(lambda position, grid: writer.line("pass"))
    module = {"torch": torch}
    exec("\n".join(writer.lines), module)
    made, peaks = [], []

    def empty(**options):
        tensor = torch.empty(**options)
        made.append(weakref.ref(tensor))
        peaks.append(sum(each().nbytes for each in made if each() is not None))
        return tensor

    module["launch"](*problem.meta_arguments(), empty=empty)
    return max(peaks)


def allocations(program):
    return {op.tensor.name: op for op in program.body if isinstance(op, Empty)}


@pytest.mark.parametrize(("batch", "length", "ours", "mamba_ssm"), [(8, 4096, 1331, 1396), (1, 8192, 330, 347)])
def test_the_scan_needs_less_memory_than_mamba_ssm(batch, length, ours, mamba_ssm):
    """In MiB, with the output and the gradients. mamba-ssm's were measured on an H200."""
    problem = backward_problem(problem_of("mamba2", "kernels/mamba2.tile", Batch=batch, L=length, span=length))
    output = batch * length * 80 * 64 * 2
    assert round((output + peak_bytes(problem, {"t": 64, "chunk": 64})) / MIB) == ours < mamba_ssm


def test_the_scans_gradient_is_autograds_and_repeats_no_dot():
    problem = problem_of("mamba2", "kernels/mamba2.tile", Batch=2, L=200, H=2, span=128)
    verdict, backward = verdict_of(problem), derive_all(problem.program).backward
    assert verdict.compared and not verdict.fault, verdict
    assert [dots for dots, *_ in outline(backward)[1:6]] == [1, 1, 2, 4, 4]
    assert not any(allocations(backward)[name].fill for name in ("dx", "ddt", "dB", "dC"))
    assert all(len(op.tensor.sizes) <= 5 for op in allocations(backward).values())  # or TMA could not copy it


def test_states_are_released_first_if_the_recurrence_does_not_read_them():
    problem = problem_of("linear_attention")
    backward = backward_problem(problem, derive(problem.program, ("q", "k", "v")))
    gradient, tape = 90 * 2 * 64 * 2, 2 * 6 * 64 * 64 * 2
    assert peak_bytes(backward, {}) == 3 * gradient + tape


@pytest.mark.parametrize("flip", [False, True])
def test_a_backend_writes_gradients_over_states(device, flip):
    problem = problem_of("linear_attention", flip=flip)
    backward = backward_problem(problem)
    assert allocations(backward.program)["dstate_tape"].reuses == "state_tape"
    if named_backend() == "interpreter":
        verdict = verdict_of(problem)
    else:
        backend = backend_module(named_backend())
        variant = describe(backward.program, backward.meta_arguments(), target_of(device))
        schedule = backend.choose_schedule(variant, backward.sizes, Schedule())
        verdict = judge(backward, backend.load(variant, schedule), schedule.tiles, device)
    assert verdict.compared and not verdict.fault, verdict


def test_a_tape_that_is_written_over_another_is_reported_once():
    report = memory_report(backward_problem(problem_of("linear_attention")), {})
    assert "  state_tape:" in report and "  dstate_tape:" not in report


def test_the_simulator_notices_a_state_that_is_overwritten_too_soon(monkeypatch):
    monkeypatch.setattr(overlay, "_LAG", -1)
    problem = problem_of("linear_attention")
    backward = backward_problem(problem, derive(problem.program, ("q", "k", "v", "decay")))
    variant = describe(backward.program, backward.meta_arguments(), Target())
    schedule = simulator.choose_schedule(variant, backward.sizes, Schedule())
    with pytest.raises(simulator.Fault, match="state_tape is (read|written) while"):
        judge(backward, simulator.load(variant, schedule), schedule.tiles, torch.device("cpu"))


@pytest.mark.parametrize(
    ("requirement", "segments", "stop", "reached"),
    [
        ("span > 0", "(M + span - 1) // span", "(s + 1) * span", "all"),
        ("span >= 1", "tc.maximum(M - 1, 0) // span + 1", "(s + 1) * span", "all"),
        ("span >= 0", "(M + span - 1) // span", "(s + 1) * span", [1] * 10),
        ("span > 0", "M // span", "(s + 1) * span", [1] * 8 + [0] * 2),
        ("span > 0", "(M + span - 1) // span", "(s + 1) * span - 1", [1, 1, 1, 0, 1, 1, 1, 0, 1, 1]),
    ],
)
def test_a_gradient_is_zeroed_unless_its_segments_reach_all_of_it(requirement, segments, stop, reached):
    body = f"""
        tc.require({requirement})
        out = tc.zeros([M])
        for s in tc.grid({segments}):
            for m in tc.tiles(s * span, tc.minimum({stop}, M)):
                out[m] = x[m]
        return out
    """
    copy, x = kernel(body, "x: tc.Tensor[M], span: int"), torch.ones(10, requires_grad=True)
    copy(x, 4).sum().backward()
    assert x.grad.tolist() == ([1] * 10 if reached == "all" else reached)
    backward = derive_all(bind(copy.definition, {"x": x, "span": 4}).program).backward
    assert (allocations(backward)["dx"].fill is None) == (reached == "all")


def test_a_recurrence_inside_another_loop_is_overlaid():
    """The gradient of the initial states is a sum over segments, which then become a loop of the grid."""
    definition = tc.load(ROOT / "kernels/mamba2.tile").mamba2.definition
    x, B = torch.empty(1, 256, 2, 64), torch.empty(1, 256, 1, 128)
    given = {"x": x, "dt": x[..., 0], "A": x[0, 0, :, 0], "B": B, "C": B, "span": 128}
    defaults = dict.fromkeys(("D", "D_channel", "z", "dt_bias", "seq_idx", "cu_seqlens"))
    defaults |= {"keep_final": False, "softplus": False, "dt_min": 0.0, "dt_max": 1.0}
    call = bind(definition, given | defaults | {"initial_states": torch.empty(1, 2, 64, 128)})
    assert allocations(derive_all(call.program).backward)["dstate_tape"].reuses
