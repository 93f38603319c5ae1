"""What concerns a whole block: its start, its registers, its barriers, and the launches before and after it."""

from __future__ import annotations

from tilec.backends.cutedsl import plan as p
from tilec.backends.cutedsl.plan.layout import WARPGROUP
from tilec.backends.simulator.faults import BARRIER, ILLEGAL, UNFINISHED, fault, require
from tilec.backends.simulator.ordering import Clock
from tilec.backends.simulator.warp_group import Pause, Steps, WarpGroup, executes

# What the order barrier is before each step, and after it.
_TURNS = {"open": ("closed", "free"), "take": ("free", "held"), "pass": ("held", "free"), "close": ("free", "closed")}


@executes(p.Identity)
def _identity(group: WarpGroup, op: p.Identity) -> None:
    block = group.block
    group.values[op.result] = {
        "block": block.number,
        "blocks": group.cluster.launched,
        "packed": block.packed,
        "warp": group.first_warp,
        "copy": group.copy,
    }[op.of]


def reallocate_registers(group: WarpGroup) -> Steps:
    """`setmaxnreg`. The idle warps of a last warpgroup do as the role before them."""
    plan, pool, wanted = group.cluster.plan, group.block.registers, group.role.registers
    if wanted is None:
        return
    is_last = group.role is plan.roles[-1] and group.copy == group.role.copies - 1
    warps = plan.warps - group.first_warp if is_last else group.role.warps
    more = warps * (wanted - pool.at_launch)
    increases = group.role is plan.compute
    direction = f"setmaxnreg.{'inc' if increases else 'dec'} cannot go from {pool.at_launch} to {wanted} registers"
    require(more >= 0 if increases else more <= 0, ILLEGAL, direction)
    yield Pause(lambda: pool.free >= more, lambda: f"waits for {wanted} registers a thread, which the pool never has")
    pool.free -= more


@executes(p.InitBarriers)
def _init_barriers(group: WarpGroup, op: p.InitBarriers) -> None:
    if group.first_warp == 0:
        group.block.initialised = ((group.block, "barriers"), 1)
        group.clock.learn([group.block.initialised])


@executes(p.BlockSync)
def _block_sync(group: WarpGroup, op: p.BlockSync) -> Steps:
    members = [each for each in group.cluster.groups if op.cluster or each.block.number == group.block.number]
    # A cluster's barrier is relaxed. It tells only that barriers are initialised and that TMEM is freed.
    told = Clock(group.announcements() if op.cluster else {**group.clock, group: group.step})
    group.arrivals.append(told)
    count = len(group.arrivals)
    yield Pause(lambda: all(len(each.arrivals) >= count for each in members), lambda: "waits for its block or cluster")
    for each in members:
        group.clock.learn(each.arrivals[count - 1].items())


def use_named_barrier(group: WarpGroup) -> None:
    """Two warp groups that met at one barrier would count each other's threads."""
    if group.role.warps == 1:
        return
    packing = group.cluster.plan.packing
    number = (group.role.barrier or 0) + group.copy + group.block.packed * packing.barriers
    require(number, BARRIER, "named barrier 0 is the whole block's")
    owner = group.cluster.named_barriers.setdefault((group.block.number, number), group)
    require(owner is group, BARRIER, f"named barrier {number} is also used by {owner}")


@executes(p.Turn)
def _turn(group: WarpGroup, op: p.Turn) -> None:
    """The warpgroups take the same steps, so none hangs if those go round in order and nothing waits inside a turn."""
    warpgroups = group.threads // WARPGROUP
    require(warpgroups > 1 and group.threads % WARPGROUP == 0, BARRIER, "turns are for two or more whole warpgroups")
    for number in range(op.barrier, op.barrier + warpgroups):
        require(0 < number < group.cluster.plan.architecture.named_barriers, BARRIER, f"no named barrier {number}")
        is_taken = any(role.barrier and 0 <= number - role.barrier < role.copies for role in group.cluster.plan.roles)
        owner = group.cluster.named_barriers.setdefault((group.block.number, number), group)
        require(owner is group and not is_taken, BARRIER, f"named barrier {number} has another use")
    before, after = _TURNS[op.step]
    require(group.turn == before, BARRIER, f'the order barrier is {group.turn}, and cannot "{op.step}" a turn')
    group.turn = after


@executes(p.GridDependencyWait)
def _wait_for_previous(group: WarpGroup, op: p.GridDependencyWait) -> None:
    group.follows_previous = True


@executes(p.LaunchDependents)
def _launch_dependents(group: WarpGroup, op: p.LaunchDependents) -> None:
    """Its place cannot cause a race, as the next kernel waits for this one to end before it touches a tensor."""
    overlapped = group.cluster.plan.options.overlap_launch
    require(overlapped, ILLEGAL, "a launch that does not overlap lets its dependents start")
    group.block.signalled_dependents = True


def check_exit(groups: list[WarpGroup]) -> None:
    """Of the warp groups of one block, at its exit."""
    if any(group.turn != "closed" for group in groups):
        raise fault(UNFINISHED, "a block exits with an arrival left at its order barrier")
    if not any(group.follows_previous for group in groups):
        raise fault(UNFINISHED, "a block exits before the previous kernel, which the next one would then overlap")
    if groups[0].cluster.plan.options.overlap_launch and not groups[0].block.signalled_dependents:
        raise fault(UNFINISHED, "a block exits without letting the next kernel start early, as its launch promises")
