"""The derived gradient of a generated program: the derivation against autograd, and the backward on a backend."""

from dataclasses import replace

from tilec.autodiff.draft import Draft
from tilec.harness.gradients import check_derivation, derive_all
from tilec.ir import Load, Store
from tilec.ir.walk import expand, read, written
from tilec.language.coercion import WIDEST
from tilec.passes import tilings

TILES = (64, 32, 16, 48, 24)


def without_side_effects(problem):
    """The same problem with a new result for each argument that it writes. That starts as a copy if it is also read."""
    program, draft = problem.program, Draft(problem.program)
    outputs = [tensor for tensor in written(program.body) if tensor in program.parameters]
    loaded, copies = read(program.body), {}
    for each in outputs:
        fill = None if each in loaded else draft.host.const(0, WIDEST[each.dtype.kind])
        copies[each] = draft.allocate(f"new_{each.name}", each.dtype, each.sizes, program.location, fill)

    def redirected(op):
        return [replace(op, tensor=copies.get(op.tensor, op.tensor)) if isinstance(op, (Load, Store)) else op]

    grids = [replace(grid, body=expand(grid.body, redirected)) for grid in draft.grids]
    draft.grids = [draft.copying(each, copies[each], program.location) for each in outputs if each in loaded] + grids
    draft.returns = [*(each for each in draft.returns if each not in copies), *copies.values()]
    return replace(problem, program=draft.finish())


def derivation_verdict(problem, random):
    """A generated result may depend on the tiles, so only those that the derivation has added take other sizes."""
    derivation = derive_all(problem.program)
    tiles = {each.name: random.choice(TILES) for each in tilings(problem.program) if not each.fixed}
    added = {each.name: random.choice(TILES) for each in tilings(derivation.backward) if each.name not in tiles}
    return check_derivation(problem, tiles, added)
