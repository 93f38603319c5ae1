"""The constants of Hopper's cost model. `python -m tests.cost_model.fit` fits them to the timings beside it.

Resources are combined by soft maxima, so these are not the hardware's own rates. Times are cycles of the 1.5 GHz that
an H100 holds under load.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rates:
    memory_bytes_per_cycle: float = 3200  # for the whole GPU
    l2_bytes_per_cycle: float = 10200
    sm_bytes_per_cycle: float = 160  # into one multiprocessor
    peak_bytes_per_cycle: float = 79  # the most that one was seen to take in
    shared_bytes_per_cycle: float = 190
    row_bytes: float = 9.3  # what memory loses on each run of consecutive bytes
    load_latency: float = 900
    wait_cycles: float = 59  # from a dot's last instruction to the first use of its result
    barrier_cycles: float = 160
    further_barrier_cycles: float = 37.2  # for each warpgroup after the first
    further_arithmetic: float = 0.388  # of such a one's, what adds to the time where barriers keep them in step
    contention: float = 0.451  # of another resident block's work, what delays a block that waits at barriers
    unhidden_ahead: float = 0.63  # of the shorter of the lookahead and compute roles, what adds to the longer
    iteration_cycles: float = 7.5
    launch_cycles: float = 1600
    block_cycles: float = 1300  # from the start of a block to its first tile
    cluster_cycles: float = 350
    release_cycles: float = 24  # that a warpgroup loses in each iteration, by releasing a stage in another block
    lockstep_cycles: float = 860  # that a stage waits for the other block
    partial_bytes_per_cycle: float = 1100
    arithmetic_cycles: float = 1.3  # for each instruction of a warp that has a scheduler to itself
    held_stages: float = 1.4  # for how many iterations the tensor cores keep a stage
    streaming_norm: float = 4.1  # how sharply the slowest resource decides, where the dots only accumulate
    chained_norm: float = 19  # and elsewhere
    fill_share: float = 1.1  # of the bytes that TMA writes, what delays reads of shared memory
    requested_bytes_per_cycle: float = 160
    epilogue_cycles: float = 2.2
    start_cycles: float = 4100
    narrow_panels: float = 0.08  # what rows shorter than a line cost the dots
    promotion_cycles: float = 220  # that the tensor cores idle while an 8-bit product is added to its sum
    overlapped_share: float = 0.626  # of that, what is left if the next product has already started
    drift: float = 0.003  # what blocks that drift apart lose, for each byte that they load in a cycle
    feeding_norm: float = 7  # how sharply the tensor cores or their reads of shared memory decide
    split_cost: float = 0.03  # of a split loop's time, beyond what its partial sums take
    copy_cycles: float = 50  # between two `cp.async` of one warp
    unhidden_share: float = 0.6  # of the arithmetic in a loop of products, what the dots do not hide
    unhidden_in_chains: float = 0.41  # the same where one dot feeds another that runs an iteration late
    unhidden_in_turns: float = 0.11  # and where, besides, warpgroups take turns
    overlapped_cycles: float = 0.68  # for each instruction that runs under a delayed dot, of which many fuse
    loop_cycles: float = 78  # for the waits and scalars of each iteration there
    stall_share: float = 1  # that a lone warp adds to those
    in_step: float = 0.1  # what warpgroups that mostly compute operands lose by sharing their stages
    two_stages: float = 0.1  # what a loop of products loses if only one stage can be in flight


RATES = Rates()
