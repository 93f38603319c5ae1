"""What a team computes in its registers. A fragment is one tensor of its padded extents."""

from __future__ import annotations

import torch

from tilec.backends.cutedsl import plan as p
from tilec.backends.simulator.team import Team, executes
from tilec.ir import Arrange, Const, Iota, Map, Reduce, Scan, Value
from tilec.ir.functions import FUNCTIONS, convert, fit, torch_dtype


def poisoned(value: Value) -> torch.Tensor:
    filler = {"float": torch.nan, "int": 0x5EADBEEF, "bool": True}[value.dtype.kind]
    return torch.full(p.layout_of(value).extents, filler, dtype=torch_dtype(value.dtype))


@executes(Const)
def _const(team: Team, op: Const) -> None:
    team.values[op.result] = fit(op.value, op.result.dtype)


@executes(Map)
def _map(team: Team, op: Map) -> None:
    function, result = FUNCTIONS[op.function], op.result
    if not result.shape:
        team.values[result] = fit(function.scalar(*map(team.get, op.operands)), result.dtype)
        return
    tile = function.tensor(*map(team.tensor, op.operands))
    team.values[result] = convert(tile, result.dtype).expand(p.layout_of(result).extents)


@executes(Iota)
def _iota(team: Team, op: Iota) -> None:
    team.set(op.result, torch.arange(p.layout_of(op.result).extents[0], dtype=torch_dtype(op.result.dtype)))


@executes(Arrange)
def _arrange(team: Team, op: Arrange) -> None:
    extents = p.layout_of(op.result).extents
    ordered = team.tensor(op.operand).permute(sorted(range(len(op.dims)), key=op.dims.__getitem__))
    key = tuple(slice(None) if dim in op.dims else None for dim in range(len(extents)))
    team.set(op.result, ordered[key].expand(extents))


@executes(p.Fill)
def _fill(team: Team, op: p.Fill) -> None:
    tile = team.get(op.operand).clone()
    tile.transpose(0, op.dim)[max(team.get(op.count), 0) :] = op.fill
    team.set(op.result, tile)


@executes(Reduce, Scan, p.WarpsReduce, p.WarpsScan)
def _collective(team: Team, op: Reduce | Scan) -> None:
    for scratch in p.buffers_of(op):
        team.shared(team.touch(op, writes=True), scratch, None).view(torch.uint8).fill_(0xFF)
        team.clock.learn([team.now])
        team.step += 1
        team.shared(team.touch(op, writes=False), scratch, None)
    tile, dtype = team.get(op.operand), torch_dtype(op.result.dtype)
    if isinstance(op, Scan):
        flips = [op.dim] * op.reverse
        team.set(op.result, tile.flip(flips).cumsum(op.dim, dtype=dtype).flip(flips))
    else:
        team.set(op.result, getattr(tile, "sum" if op.kind == "sum" else f"a{op.kind}")(op.dim).to(dtype))


def product(a: torch.Tensor, b: torch.Tensor, accumulator: torch.Tensor | None) -> torch.Tensor:
    """In float64, which no setting of torch's makes less exact, and rounded once."""
    exact = a.double() @ b.double()
    return (exact if accumulator is None else exact + accumulator).float()


@executes(p.FmaDot)
def _fma_dot(team: Team, op: p.FmaDot) -> None:
    a, b = (team.view(team.touch(op, writes=False), view) for view in (op.a, op.b))
    team.set(op.result, product(a, b, team.get(op.accumulator) if op.accumulator else None))
