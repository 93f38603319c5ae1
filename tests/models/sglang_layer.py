"""One layer through SGLang's own backend, dispatcher and plugin loader, with no server. `test_sglang.py` runs this.

It prints, as JSON, the kernels that each step ran and its errors against the token-by-token reference. Without a GPU,
SGLang's Triton kernels are interpreted. Packages that only its server needs are stood in for if they are missing.
"""

import dataclasses
import json
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import torch
from transformers import AutoConfig, PreTrainedModel  # noqa: F401  It must look for its own packages first.

from tilec.kernels import reference
from tilec.runtime.devices import default_device
from tilec.runtime.kernel import substituting

SERVER_PACKAGES = """aiohttp compressed_tensors einops gguf meteorjson msgspec psutil pybase64 requests sentencepiece
    torchvision zmq""".split()
DEVICE, H, HV, WIDTH = default_device(), 1, 2, 32
CHANNELS = (2 * H + HV) * WIDTH


class Struct:
    """As much of msgspec's as SGLang's imports need."""

    def __init_subclass__(cls, kw_only=False, **_):
        for name in vars(cls).get("__annotations__", ()):
            if isinstance(default := vars(cls).get(name), dict | list | set):
                setattr(cls, name, dataclasses.field(default_factory=default.copy))
        dataclasses.dataclass(cls, kw_only=kw_only, eq=False)
        cls.__struct_fields__ = tuple(field.name for field in dataclasses.fields(cls))


class StandIn(ModuleType):
    Struct = Struct

    def field(self, name=None, **options):
        return dataclasses.field(**options)

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return MagicMock()


class StandIns:
    missing = {name for name in SERVER_PACKAGES if not find_spec(name)}

    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in self.missing else None

    def create_module(self, spec):
        return StandIn(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.append(StandIns())
sys.modules["sglang.srt.model_executor.model_runner"] = StandIn("model_runner")  # It would import the whole server.

from sglang.srt.plugins import load_plugins  # noqa: E402

load_plugins()
from sglang.srt.layers.attention.linear import gdn_backend  # noqa: E402
from sglang.srt.layers.attention.linear.utils import LinearAttnKernelBackend  # noqa: E402
from sglang.srt.layers.attention.mamba.mamba2_metadata import ForwardMetadata  # noqa: E402
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention  # noqa: E402
from sglang.srt.mem_cache.memory_pool import MambaPool  # noqa: E402
from sglang.srt.model_executor.forward_batch_info import ForwardMode  # noqa: E402

# The convolution stays SGLang's and cannot be interpreted, so it is left out.
gdn_backend.causal_conv1d_update = gdn_backend.causal_conv1d_fn = lambda x, *_, **__: x

torch.manual_seed(0)
torch.set_default_device(DEVICE)
LAYER = RadixLinearAttention(
    0, H, H, HV, WIDTH, WIDTH, WIDTH, torch.randn(CHANNELS, 4), None, "silu", torch.randn(HV) - 3, torch.randn(HV)
)


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


def build(bounds, slots, buffers=None, **metadata):
    """A backend as its constructor and `init_forward_metadata` would leave it, and the pools of its one layer."""
    pools = object.__new__(MambaPool.SpeculativeState)
    fields = dict.fromkeys(field.name for field in dataclasses.fields(pools))
    fields |= {"conv": [torch.randn(4, CHANNELS, 3)], "temporal": torch.randn(4, HV, WIDTH, WIDTH)}
    fields |= {"intermediate_conv_window": [torch.zeros(2, 3, CHANNELS, 3)]} | (buffers or {})
    for name, value in fields.items():
        object.__setattr__(pools, name, value)

    class Backend(gdn_backend.GDNAttnBackend):
        state_pool = SimpleNamespace(
            verify_scratch_by_request_unit=False, mamba_cache=SimpleNamespace(temporal=pools.temporal[None])
        )
        req_to_token_pool = SimpleNamespace(size=4)
        _model_runner = SimpleNamespace(dtype=torch.float32)

        def __init__(self):
            self.kernel_dispatcher = gdn_backend.GDNKernelDispatcher(*[LinearAttnKernelBackend.TRITON] * 3)
            self.forward_metadata = ForwardMetadata(
                query_start_loc=integers(*bounds), mamba_cache_indices=integers(*slots), **metadata
            )
            self.verify_intermediate_state_indices = integers(0, 1, 2, 3)
            self.mis_metadata, self._lossless_kernel_checked, self._use_strided_target_verify_qkv = None, False, True

        def state_layer_cache(self, layer_id):
            return pools

    return Backend(), pools


def run(backend, mode, inputs):
    """The layer's output, and the names of tilec's kernels that ran."""
    lengths = backend.forward_metadata.query_start_loc.diff()
    batch = SimpleNamespace(
        forward_mode=mode, batch_size=len(lengths), mamba_track_mask=None, req_pool_indices=None,
        extend_prefix_lens=torch.ones_like(lengths), extend_seq_lens_cpu=lengths.tolist(),
        spec_info=SimpleNamespace(draft_token_num=3),
    )  # fmt: skip
    called, forward = [], backend.forward_decode if mode.is_decode() else backend.forward_extend
    with substituting(lambda call: called.append(call.definition.name)):
        return forward(LAYER, batch, *(each.clone() for each in inputs)), called


def draw(tokens):
    return torch.randn(tokens, CHANNELS), torch.randn(tokens, HV), torch.randn(tokens, HV)


def expected(pools, inputs, bounds, slots):
    """The output, and the pool of states afterwards."""
    (mixed, a, b), states = inputs, pools.temporal.clone()
    q, k, v = mixed[None].unflatten(2, (-1, WIDTH)).split([H, H, HV], dim=2)
    arguments = (LAYER.A_log, a, LAYER.dt_bias, 1.0, 20.0, q, k, v, b, states, integers(*slots), None, True)
    return reference.fused_sigmoid_gating_delta_rule_update(*arguments, integers(*bounds)), states


def error(result, want):
    return float((result - want).norm() / want.norm())


def step(mode, bounds, slots):
    (backend, pools), inputs = build(bounds, slots), draw(bounds[-1])
    out, states = expected(pools, inputs, bounds, slots)
    result, called = run(backend, mode, inputs)
    return called, error(result, out), error(pools.temporal, states)


def prefill_for_the_prefix_cache():
    """The second prompt's state after its first 64 tokens goes to slot 0."""
    one, none = torch.tensor([1]), torch.tensor([], dtype=torch.int64)
    tracking = {"track_conv_indices": torch.tensor([[66, 67, 68]]), "conv_states_mask_indices": one - 1}
    tracking |= {"track_ssm_h_src": one + 1, "track_ssm_h_dst": one - 1, "track_ssm_h_batch_src": one}
    tracking |= {"track_ssm_final_src": none, "track_chunk_idx": integers(-1, 1), "has_mamba_track_mask": True}
    (backend, pools), inputs = build((0, 5, 75), (3, 1), **tracking), draw(75)
    _, states = expected(pools, inputs, (0, 5, 69), (3, 1))
    return run(backend, ForwardMode.EXTEND, inputs)[1], error(pools.temporal[0], states[1])


def verification(shapes, **tree):
    """The output and the drafts' buffers, beside those of SGLang's own kernel."""
    buffers = {name: torch.zeros(2, 3, HV, *shape) for name, shape in shapes.items()}
    (backend, pools), inputs = build((0, 3, 6), (3, 1), buffers, **tree), draw(6)
    before = pools.temporal.clone()
    result, called = run(backend, ForwardMode.TARGET_VERIFY, inputs)
    ours = [result, pools.temporal.clone(), *(each.clone() for each in buffers.values())]
    for tensor, value in zip((pools.temporal, *buffers.values()), (before, 0, 0, 0)):
        tensor[:] = value
    dispatcher = backend.kernel_dispatcher
    dispatcher.verify_kernel = dispatcher.tree_verify_kernel = gdn_backend.TritonGDNKernel()
    theirs = [run(backend, ForwardMode.TARGET_VERIFY, inputs)[0], pools.temporal, *buffers.values()]
    return called, *map(error, ours, theirs)


def steps():
    yield "decode", step(ForwardMode.DECODE, (0, 1, 2), (3, 1))
    yield "prefill", step(ForwardMode.EXTEND, (0, 5, 75), (3, 1))
    yield "prefix cache", prefill_for_the_prefix_cache()
    yield "drafts", verification({"intermediate_ssm": (WIDTH, WIDTH)})
    tuples = {"intermediate_ssm_u": (WIDTH,), "intermediate_ssm_k": (WIDTH,), "intermediate_ssm_g": ()}
    yield "lossless drafts", verification(tuples)
    tree = {"retrieve_next_token": [1, -1, -1], "retrieve_next_sibling": [-1, 2, -1], "retrieve_parent_token": [0] * 3}
    tree = {name: integers(links, links) for name, links in tree.items()}
    for _ in range(2):
        yield "tree", verification({"intermediate_ssm": (WIDTH, WIDTH)}, **tree)


backend = build((0, 1), (0,))[0]
report = {"kernel": type(backend.kernel_dispatcher.decode_kernel).__name__}
if report["kernel"] != "TritonGDNKernel":
    backend.prewarm_flashinfer_extend(LAYER)
    report |= dict(steps())
print(json.dumps(report))
