"""Programs that fill a GPU several times and have long loops, and a way to judge one in about a second.

A race in a pipeline needs blocks that compete for a multiprocessor, and loops that reuse their stages many times.
Every element must have the same bits in each run. A few iterations of the grid are also compared with the float64
interpreter, which runs on the CPU so that many processes can share the GPU.
"""

from math import prod

import torch

from tests.generated.draft import LONG_LOOP, USUAL_TILE
from tests.generated.programs import write_program
from tilec.harness.compare import compare, least_error
from tilec.harness.judge import Verdict
from tilec.harness.memory import Arena
from tilec.harness.problems import example_call
from tilec.harness.sampling import choose_sample
from tilec.interpreter import interpret
from tilec.ir import Empty, For, Tensor
from tilec.ir.evaluate import evaluate_host, read_arguments
from tilec.ir.walk import blocks, walk, written
from tilec.language import load_text
from tilec.runtime.guards import as_tuple
from tilec.runtime.launchers import interpreter_tiles

RUNS = 4
SAMPLED_ITERATIONS = 6
MOST_ELEMENTS = 2**26  # of all tensors together
MOST_STEPS = 4000  # operations that one iteration of the grid runs
SHORT_LOOP = 4  # iterations of a `range`


def write_large_program(random, dtype=None):
    """Draws programs until one has a loop over tiles and is affordable."""
    while True:
        source = write_program(random, dtype, large=True)
        if _is_suitable(source):
            return source


def _is_suitable(source):
    definition = load_text(source, "generated.tile")["kernel"]
    call, problem = example_call(definition, definition.examples[0], {})
    program = call.program
    host = evaluate_host(program, read_arguments(program, call.arguments), lambda _: USUAL_TILE)
    tensors = [each for each in program.parameters if isinstance(each, Tensor)]
    tensors += [op.tensor for op in program.body if isinstance(op, Empty)]
    elements = sum(prod(host[size] for size in tensor.sizes) for tensor in tensors)
    has_long_loop = any(isinstance(op, For) and op.range.axis for op in walk(program.body))
    fits = max(elements, problem.elements) <= MOST_ELEMENTS
    return has_long_loop and fits and _steps(program.body, host) <= MOST_STEPS


def _steps(block, host):
    total = 0
    for op in block:
        iterations = 1
        if isinstance(op, For) and op.range.axis:
            iterations = host.get(op.range.stop, max(LONG_LOOP)) / USUAL_TILE
        elif isinstance(op, For):
            iterations = host.get(op.range.stop, SHORT_LOOP)
        total += 1 + iterations * sum(_steps(inner, host) for inner in blocks(op))
    return total


def judge_large(problem, run, tiles, device):
    """Like `judge`. `tiles` are those of the schedule, on which the result may depend."""
    program = problem.program
    inputs = [_on_cpu(each) for each in problem.arguments(Arena(device))]
    first = None
    for _ in range(RUNS):
        arena = Arena(device)
        arguments = problem.arguments(arena)
        results = _outputs(program, arguments, run(*arguments, empty=arena.empty))
        if first is None and (fault := arena.trespass()):
            return Verdict(fault)
        first = results if first is None else first
        for name, result in results.items():
            if not torch.equal(_bits(result), _bits(first[name])):
                return Verdict(f"two runs differ in {name}")

    exact, known = _interpreted(program, inputs, tiles, float64=True)
    rounded, _ = _interpreted(program, inputs, tiles, float64=False)
    compared = False
    for name, result in first.items():
        places = known[name].nonzero(as_tuple=True) if name in known else ...
        sampled = result.cpu()[places], exact[name][places], rounded[name][places]
        found = compare(*sampled, torch.tensor(True), least_error(program))
        if not found.passed:
            errors = f"{found.norm:.3g} times the interpreter's by norm and {found.worst:.3g} times at worst"
            return Verdict(f"the error in {name} is {errors}")
        compared = compared or not sampled[1].isnan().all()
    return Verdict(compared=compared)


def _interpreted(program, inputs, tiles, float64):
    """The outputs, and where the sampled iterations wrote them."""
    stored, tiles = written(program.body), interpreter_tiles(program, tiles)
    sample = choose_sample(program, inputs, tiles, SAMPLED_ITERATIONS)
    arguments = [
        value.to(torch.float64 if float64 else value.dtype, copy=True) if parameter in stored else value
        for parameter, value in zip(program.parameters, inputs, strict=True)
    ]
    returned = interpret(program, arguments, tiles, float64=float64, sample=sample)
    return _outputs(program, arguments, returned), sample.written


def _outputs(program, arguments, returned):
    stored = written(program.body)
    pairs = [*zip(program.parameters, arguments), *zip(program.returned, as_tuple(returned), strict=True)]
    return {each.name: value for each, value in pairs if isinstance(each, Tensor) and each in stored}


def _on_cpu(argument):
    return argument.cpu() if isinstance(argument, torch.Tensor) else argument


def _bits(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.itemsize])
