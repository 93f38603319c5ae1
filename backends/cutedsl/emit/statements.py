"""Prints a role's operations, one call of a device function each."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from tilec.backends.cutedsl import plan as p
from tilec.backends.cutedsl.plan.layout import Layout
from tilec.backends.naming import Names, Writer, literal, tuple_of
from tilec.ir import I64, Arrange, Block, Const, DType, For, If, Iota, Map, Op, Reduce, Scan, Value
from tilec.ir.functions import FUNCTIONS, Number
from tilec.ir.walk import results, users

TYPES = {
    "f32": "Float32", "f16": "Float16", "bf16": "BFloat16", "e4m3": "Float8E4M3FN", "e5m2": "Float8E5M2",
    "i32": "Int32", "i64": "Int64", "bool": "Boolean",
}  # fmt: skip
LONGEST_INLINED = 60
WITHOUT_OPERANDS: dict[type[Op], str] = {
    p.Sync: "sync(warp_group)",
    p.SchedulingBarrier: "pin()",
    p.ProxyFence: "fence()",
    p.TmaStoreWait: "tma_store_wait()",
    p.GridDependencyWait: "cute.arch.griddepcontrol_wait()",
    p.LaunchDependents: "cute.arch.griddepcontrol_launch_dependents()",
}


def constant(number: Number, dtype: DType) -> str:
    """Device functions take Python's own numbers for bool, i32 and f32."""
    if dtype.is_short_float:
        return f"cast({literal(number)}, {TYPES[dtype.name]})"
    return f"Int64({number})" if dtype == I64 else literal(number)


def call(function: str, *arguments: object, **keywords: object) -> str:
    """Keywords that are false are left to their defaults."""
    named = [f"{name}={argument}" for name, argument in keywords.items() if argument]
    return f"{function}({', '.join([*map(str, arguments), *named])})"


def cute_class(pipeline: p.Pipeline, plan: p.Plan) -> str | None:
    """The class of `cutlass.pipeline` that a pipeline is printed as, if any."""
    if pipeline.plain or not pipeline.producer or not plan.uses_tmem:
        return None
    if pipeline.producer == "tma" and pipeline.umma_consumer:
        return "PipelineTmaMultiConsumersAsync" if pipeline.consumer_warps else "PipelineTmaUmma"
    kinds = {"tma": "PipelineTmaAsync", "umma": "PipelineUmmaAsync", "clc": "PipelineClcFetchAsync"}
    return kinds.get(pipeline.producer, "PipelineAsync")


class Statements:
    """The locals `warp_group` and `copy` say which thread and copy of the role this is. `tmem` is TMEM's address."""

    def __init__(self, out: Writer, names: Names, known: Mapping[Value, str], plan: p.Plan) -> None:
        self.out, self.names, self.plan, self.cluster = out, names, plan, plan.cluster
        self.known = known
        self.texts: dict[Value, str] = dict(known)  # of constants and of inlined expressions
        self.layouts: dict[Layout, str] = {}
        self._readers: dict[Value, list[Op]] = {}

    def write(self, body: Block, used_later: Iterable[Value] = ()) -> None:
        self._readers, self.texts = users(body), dict(self.known)
        for value in used_later:
            self._readers.pop(value, None)
        self.block(body)

    def text(self, item: Value | p.View | None) -> str:
        if isinstance(item, p.View) and item.in_tmem:
            buffer = item.tmem
            address = ["tmem", *([str(buffer.offset)] if buffer.offset else [])]
            address += [f"{self.text(item.stage)} * {buffer.columns}"] if item.stage else []
            tile = (TYPES[buffer.dtype.name], " + ".join(address), buffer.extents, buffer.height)
            return call("TmemTile", *tile, transposed=item.dims != (0, 1))
        if isinstance(item, p.View):
            stage = [self.text(item.stage)] if item.stage else []
            return call("view", self.names.of(item.buffer), item.dims, *stage)
        return "None" if item is None else self.texts.get(item) or self.names.of(item)

    def optional(self, item: Value | None) -> str | None:
        return self.text(item) if item else None

    def layout(self, value: Value) -> str:
        layout = p.layout_of(value)
        if layout.axes and layout not in self.layouts:
            self.layouts[layout] = self.names.fresh("_".join([*(axis.name for axis in value.shape), "layout"]))
        return self.layouts.get(layout, "()")

    def block(self, block: Block) -> None:
        here = set(block)
        for op in block:
            if isinstance(op, Const):
                self.texts[op.result] = constant(op.value, op.result.dtype)
                continue
            self.out.source(op.location)
            if isinstance(op, p.InitBarriers):
                self.set_up()
            elif isinstance(op, p.WorkLoop):
                self.work_loop(op)
            elif isinstance(op, For):
                self.loop(op)
            elif isinstance(op, If):
                self.branch(op)
            elif self.inlines(op, expression := self.expression(op), here):
                self.texts[results(op)[0]] = f"({expression})" if _has_operator(expression) else expression
            else:
                targets = ", ".join(map(self.text, results(op)))
                self.out.line(f"{targets} = {expression}" if targets else expression)

    def inlines(self, op: Op, expression: str, block: set[Op]) -> bool:
        """A nameless step of an expression is written inside the next one."""
        if not isinstance(op, (Map, Arrange, Iota)) or len(expression) > LONGEST_INLINED:
            return False
        match self._readers.get(op.result, []):
            case [Map() as reader] if reader in block and (not op.result.name or isinstance(op, Arrange)):
                return FUNCTIONS[reader.function].cutedsl.count(f"{{{reader.operands.index(op.result)}}}") == 1
        return False

    def declare(self, values: tuple[Value, ...], initial: tuple[Value, ...] = ()) -> list[str]:
        variables = [self.names.fresh(f"{value.name}_variable") for value in values]
        for position, (variable, value) in enumerate(zip(variables, values, strict=True)):
            first = map(self.text, initial[position : position + 1])
            self.out.line(f"{variable} = {call('Variable', TYPES[value.dtype.name], self.layout(value), *first)}")
        return variables

    def fetch(self, values: tuple[Value, ...], variables: list[str]) -> None:
        for value, variable in zip(values, variables, strict=True):
            self.out.line(f"{self.text(value)} = value({variable})")

    def body(self, block: Block, yields: tuple[Value, ...], variables: list[str]) -> None:
        self.block(block)
        for variable, value in zip(variables, yields, strict=True):
            self.out.line(call("assign", variable, self.text(value)))

    def loop(self, op: For) -> None:
        variables, each = self.declare(op.carried, op.initial), op.range
        bounds = [each.start, each.stop]
        step = [each.axis.capacity] if each.axis else []
        iterations = call("cutlass.range", *map(self.text, bounds), *step, unroll=1)
        with self.out.block(f"for {self.text(each.index)} in {iterations}:"):
            self.fetch(op.carried, variables)
            self.body(op.body, op.yields, variables)
        self.fetch(op.results, variables)

    def work_loop(self, op: p.WorkLoop) -> None:
        assert op.following
        index = (op.range.index,)
        variables = self.declare(index, (op.range.start,))
        with self.out.block(f"while value({variables[0]}) < {self.text(op.range.stop)}:"):
            self.fetch(index, variables)
            self.body(op.body, (op.following,), variables)

    def divisor(self, divisor: p.Divisor) -> str:
        return call("Divisor", *map(self.text, filter(None, (divisor.value, divisor.reciprocal))))

    def branch(self, op: If) -> None:
        variables = self.declare(op.results)
        with self.out.block(f"if {self.text(op.condition)}:"):
            self.body(op.then, op.then_yields, variables)
        if op.otherwise or variables:
            with self.out.block("else:"):
                self.body(op.otherwise, op.otherwise_yields, variables)
        self.fetch(op.results, variables)

    def expression(self, op: Op) -> str:
        return self.arithmetic(op) or self.movement(op) or self.tcgen05(op) or self.ordering(op)

    def arithmetic(self, op: Op) -> str | None:
        text = self.text
        match op:
            case Map(function="cast", operands=(operand,)):
                same = operand.dtype == op.result.dtype
                return text(operand) if same else call("cast", text(operand), TYPES[op.result.dtype.name])
            case Map():
                return FUNCTIONS[op.function].cutedsl.format(*map(text, op.operands))
            case p.FastDivide():
                return call(
                    "fast_remainder" if op.remainder else "fast_divide", text(op.dividend), self.divisor(op.divisor)
                )
            case p.TileOrder():
                bands = op.bands and tuple_of((text(op.bands.rows), str(op.bands.height), self.divisor(op.bands.size)))
                return call("tile_order", text(op.item), *map(self.divisor, op.counts), bands=bands)
            case p.Subtile():
                whole, part = p.layout_of(op.operand), p.layout_of(op.result)
                first = op.first * whole.fragment[op.dim] // whole.extents[op.dim]
                return call("some_registers", text(op.operand), op.dim, first, part.fragment[op.dim])
            case Iota():
                indices = call("iota", self.layout(op.result), "warp_group.thread")
                return call("cast", indices, "Int64") if op.result.dtype == I64 else indices
            case Arrange():
                return call("arrange", text(op.operand), op.dims, self.layout(op.result))
            case p.MaskTail():
                where = (self.layout(op.result), "warp_group.thread")
                return call(
                    "fill", text(op.operand), op.dim, text(op.count), constant(op.fill, op.result.dtype), *where
                )
            case Reduce() | Scan():
                scratch = [f"{self.names.of(buffer)}.address" for buffer in p.buffers_of(op)]
                where = (self.layout(op.operand), "warp_group", *scratch)  # type: ignore[assignment]
                if isinstance(op, Scan):
                    return call("scan", text(op.operand), op.dim, op.reverse, *where)
                return call("reduce", repr(op.kind), text(op.operand), op.dim, *where)
            case p.Mma():
                operands = (text(op.a), text(op.b), text(op.accumulator), "warp_group")
                function, groups = (
                    "mma_transposed" if op.tiled.swapped else "mma",
                    (op.tiled.row_groups, op.tiled.column_groups),
                )
                how = {"rows": op.tiled.rows, "groups": groups, "width": op.tiled.width, "copied": op.copied}
                return call(function, *operands, **how)
            case p.FmaDot():
                return call(
                    "fma_dot", text(op.a), text(op.b), text(op.accumulator), self.layout(op.result), "warp_group"
                )
        return None

    def access(self, access: p.Access) -> tuple[str, str]:
        def index(each: p.Slice | p.Gather | Value) -> str:
            if isinstance(each, p.Slice):
                return call("Slice", self.text(each.offset), low=self.optional(each.low), high=self.optional(each.high))
            if isinstance(each, p.Gather):
                return call("Gather", self.text(each.indices), self.text(each.size), high=self.optional(each.high))
            return self.text(each)

        return self.names.of(access.tensor), tuple_of(map(index, access.indices))

    def movement(self, op: Op) -> str | None:
        text = self.text
        match op:
            case p.LoadGlobal() | p.StoreGlobal():
                tile = (
                    [self.layout(op.result)]
                    if isinstance(op, p.LoadGlobal)
                    else [text(op.value), self.layout(op.value)]
                )
                how = {"valid": self.optional(op.access.valid), "vector": op.vector > 1 and op.vector}
                how["aligned"] = isinstance(op, p.LoadGlobal) and self.optional(op.aligned)
                how["streaming"] = isinstance(op, p.StoreGlobal) and op.streaming
                return call(
                    "read" if isinstance(op, p.LoadGlobal) else "write",
                    *self.access(op.access),
                    *tile,
                    "warp_group",
                    **how,
                )
            case p.LoadShared():
                how = {"vector": op.transfer.vector > 1 and op.transfer.vector, "ldmatrix": op.transfer.matrices}
                return call("load_shared", text(op.view), self.layout(op.result), "warp_group", shift=op.shift, **how)
            case p.StoreShared():
                how = {"vector": op.transfer.vector > 1 and op.transfer.vector, "stmatrix": op.transfer.matrices}
                tile = [text(op.value), self.layout(op.value)]
                return call("store_shared", text(op.view), *tile, "warp_group", shift=op.shift, **how)
            case p.ClearShared():
                return call("clear_shared", text(op.view), op.dim, text(op.count), "warp_group")
            case p.CopyToGlobal():
                valid = self.optional(op.access.valid)
                return call(
                    "copy_to_global", *self.access(op.access), text(op.view), op.shift, "warp_group", valid=valid
                )
            case p.TmaPrefetch():
                tile = [self.names.of(op.buffer), self.names.of(op.map), str(op.map.rows)]
                sharing = {"rank": self.optional(op.rank), "cluster": op.rank and self.cluster}
                return call("tma_prefetch", *tile, tuple_of(map(text, op.origin)), **sharing, skipped=op.skipped)
            case p.TmaLoad() | p.TmaStore():
                stage = call("view", self.names.of(op.buffer), stage=text(op.stage))
                tile = [stage, self.names.of(op.map), str(op.map.rows), tuple_of(map(text, op.origin))]
                if isinstance(op, p.TmaStore):
                    return call("tma_store", *tile, "warp_group")
                barrier = self.full_barrier(op.buffer.pipeline, op.stage)
                if isinstance(op, p.PairTmaLoad):
                    pairs = op.map.kind == "multicast" and self.cluster // 2
                    return call("pair_tma_load", *tile, barrier, pairs=pairs, skipped=op.skipped)
                sharing = {"rank": self.optional(op.rank), "cluster": op.rank and self.cluster}
                few = op.partial
                strips = few and f"({text(few.real)}, {few.most}, {self.names.of(few.map)}, {few.map.rows})"
                return call("tma_load", *tile, barrier, **sharing, skipped=op.skipped, strips=strips)
        return None

    def set_up(self) -> None:
        plan, name = self.plan, self.names.of
        with self.out.block(f"if warp == {plan.compute.all_warps}:"):
            for described in dict.fromkeys(op.map for op in plan.ops if isinstance(op, (p.TmaLoad, p.TmaStore))):
                self.out.line(f"cpasync.prefetch_descriptor({name(described)}[0])")
        for each in plan.memory.barriers:
            if kind := cute_class(each, plan):
                reaches = (("commit", each.commit_reach), ("release", each.release_reach))
                how = {
                    "warps": each.consumer_warps,
                    "cluster": each.cluster > 1 and each.cluster,
                    "paired": each.paired,
                }
                how |= {side: repr(reach) for side, reach in reaches if reach != "block"}
                self.out.line(
                    f"{self.pipeline(each)} = {call('make_pipeline', f'pipelines.{kind}', name(each), **how)}"
                )
                self.out.line(call("check_arrivals", self.pipeline(each), each.full_arrivals, each.empty_arrivals))
        if plain := [each for each in plan.memory.barriers if not cute_class(each, plan)]:
            with self.out.block("if cute.arch.thread_idx()[0] == 0:"):
                for each in plain:
                    self.out.line(call("initialise", name(each), each.full_arrivals, each.empty_arrivals))
        self.out.line("cute.arch.mbarrier_init_fence()")

    def pipeline(self, pipeline: p.Pipeline) -> str:
        return self.names.of((pipeline, "cute"), f"{pipeline.name}_protocol")

    def state(self, pipeline: p.Pipeline) -> str:
        return self.names.of((pipeline, "state"), f"{pipeline.name}_state")

    def full_barrier(self, pipeline: p.Pipeline | None, stage: Value | None) -> str:
        assert pipeline
        if cute_class(pipeline, self.plan):
            return call("producer_barrier", self.pipeline(pipeline), self.text(stage))
        return call("barrier_of", self.names.of(pipeline), "'full'", self.text(stage))

    def cute_pipeline(self, op: p.PipelineOp) -> str:
        pipeline, text = self.pipeline(op.pipeline), self.text
        match op:
            case p.ProducerAcquire():
                return call("producer_acquire", pipeline, text(op.stage), text(op.phase), expect=op.bytes)
            case p.ProducerCommit():
                return call("producer_commit", pipeline, text(op.stage))
            case p.ConsumerWait():
                return call("consumer_wait", pipeline, text(op.stage), text(op.phase))
            case p.ConsumerRelease():
                return call("consumer_release", pipeline, text(op.stage))
            case p.UmmaCommit():
                return call("umma_commit", pipeline, text(op.stage), "warp_group")
        return call("producer_tail", pipeline, self.state(op.pipeline))

    def plain_pipeline(self, op: p.PipelineOp) -> str:
        each, pipeline, text = op.pipeline, self.names.of(op.pipeline), self.text
        match op:
            case p.ProducerAcquire():
                return call("acquire", pipeline, text(op.stage), text(op.phase), expect=op.bytes)
            case p.ConsumerWait():
                return call("wait", pipeline, "'full'", text(op.stage), text(op.phase))
            case p.ProducerCommit() | p.ConsumerRelease():
                side, reach = (
                    ("full", each.commit_reach) if isinstance(op, p.ProducerCommit) else ("empty", each.release_reach)
                )
                blocks = each.blocks_in(reach)
                return call("arrive", pipeline, repr(side), text(op.stage), "warp_group", cluster=blocks > 1 and blocks)
        return call("acquire_all", pipeline, self.state(each))

    def tcgen05(self, op: Op) -> str | None:
        text = self.text
        match op:
            case p.AllocateTmem():
                return call("allocate_tmem", op.columns, text(op.view), "warp_group", paired=op.paired)
            case p.RetrieveTmem():
                return f"tmem = {call('load_shared', text(op.view), (), 'warp_group')}"
            case p.FreeTmem():
                return call("free_tmem", op.columns, "tmem", "warp_group", paired=op.paired)
            case p.LoadTmem():
                return call(
                    "load_tmem", text(op.view), self.layout(op.result), "warp_group", shift=any(op.shift) and op.shift
                )
            case p.StoreTmem():
                return call("store_tmem", text(op.view), text(op.value), self.layout(op.value), "warp_group")
            case p.TmemFence():
                return call("tmem_fence", repr(op.side))
            case p.Umma():
                adds = text(op.accumulates) if isinstance(op.accumulates, Value) else op.accumulates
                operands = map(text, (op.accumulator, op.a, op.b))
                return call("umma", *operands, "warp_group", adds=adds, width=op.tiled.width, paired=op.paired)
            case p.TryCancel():
                barrier = self.full_barrier(op.view.buffer.pipeline, op.view.stage)
                return call("try_cancel", text(op.view), barrier, self.cluster)
            case p.QueryCancel():
                return call("query_cancel", text(op.view), text(op.default), self.cluster)
        return None

    def ordering(self, op: Op) -> str:
        match op:
            case p.Advance():
                return call("advance", self.state(op.pipeline))
            case p.PipelineOp():
                return self.cute_pipeline(op) if cute_class(op.pipeline, self.plan) else self.plain_pipeline(op)
            case p.MmaWait():
                return call("mma_wait", op.pending, *map(self.text, op.ready))
            case p.Identity():
                return {"block": "cute.arch.block_idx()[0]", "blocks": "cute.arch.grid_dim()[0]"}.get(op.of, op.of)
            case p.BlockSync():
                return "sync_cluster()" if op.cluster else "cute.arch.sync_threads()"
        return WITHOUT_OPERANDS[type(op)]


def _has_operator(expression: str) -> bool:
    """Whether there is a space outside all brackets."""
    depth = 0
    for character in expression:
        depth += (character == "(") - (character == ")")
        if character == " " and not depth:
            return True
    return False
