"""Functions that emitted modules define for themselves. A module holds only those that it calls."""

from __future__ import annotations

import re

_SOURCE = '''
@triton.jit
def floordiv(a, b):
    """Python's `//`, which floors where Triton's truncates. Division by zero gives 0."""
    divisor = tl.where(b == 0, 1, b)
    inexact = (a % divisor != 0) & ((a < 0) != (b < 0))
    return tl.where(b == 0, 0, a // divisor - inexact.to(a.dtype))


@triton.jit
def mod(a, b):
    """Python's `%`, which has the sign of the divisor. Division by zero gives 0."""
    remainder = a % tl.where(b == 0, 1, b)
    return tl.where((remainder != 0) & ((remainder < 0) != (b < 0)), remainder + b, remainder)


INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def fmod(a, b):
    """A GPU's `%` on floats can pass the divisor or have the wrong sign. The interpreter's is exact."""
    return a % b if INTERPRETED else libdevice.fmod(a, b)


@triton.jit
def power(a, b):
    magnitude = tl.exp2(tl.where(tl.abs(a) == 1, 0.0, b * tl.log2(tl.abs(a))))
    signed = tl.where(tl.floor(b * 0.5) == b * 0.5, magnitude, -magnitude)
    of_negative = tl.where(tl.floor(b) == b, signed, tl.where(a == float("-inf"), magnitude, float("nan")))
    return tl.where((b == 0) | (a == 1), 1.0, tl.where(a < 0, of_negative, magnitude))


@triton.jit
def tanh(x):
    """The exponential form cancels near zero, where the series takes over."""
    s = x * x
    rest = -0.3333333333 + s * (0.1333333333 + s * (-0.0539682540 + s * (0.0218694885 - s * 0.0088632355)))
    return tl.where(s < 0.125, x + x * s * rest, 1.0 - 2.0 / (1.0 + tl.exp2(x * 2.8853900817779268)))


@triton.jit
def log1p(x):
    """The quotient undoes the rounding of `1 + x`."""
    rounded = 1.0 + x
    return tl.where(rounded == 1.0, x, tl.log(rounded) * (x / (rounded - 1.0)))


@triton.jit
def expm1(x):
    """The exponential form cancels near zero, where the series takes over."""
    rest = 0.5 + x * (0.1666666667 + x * (0.0416666667 + x * (0.0083333333 + x * (0.0013888889 + x * 0.0001984127))))
    return tl.where(tl.abs(x) < 0.4, x + x * x * rest, tl.exp2(x * 1.4426950408889634) - 1.0)


@triton.jit
def round_to_even(x):
    """From 2 ** 23 on every f32 is an integer, so adding that much rounds the fraction away."""
    shift = tl.where(x < 0, -8388608.0, 8388608.0)
    return tl.where(tl.abs(x) < 8388608.0, (x + shift) - shift, x)


@triton.jit
def winning_nan(x, bits: tl.constexpr):
    """Triton's float atomics compare bits, so only a NaN of the right sign beats every number."""
    return tl.where(x != x, bits, x.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def from_e8m0(bits):
    """The byte is an f32's exponent. 2 ** -127 is subnormal and becomes zero, as a load out of range must."""
    return tl.where(bits == 255, float("nan"), (bits.to(tl.int32) << 23).to(tl.float32, bitcast=True))


@triton.jit
def to_e8m0(x):
    bits = tl.minimum(tl.abs(x), 1.7014118346046923e38).to(tl.int32, bitcast=True)
    return tl.where(x != x, 255, tl.where(bits > 0x400000, (bits + 0x400000) >> 23, 0)).to(tl.uint8)


@triton.jit
def larger(a, b):
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def smaller(a, b):
    return tl.minimum(a, b, tl.PropagateNan.ALL)


@triton.jit
def reduce_max(x, axis: tl.constexpr):
    """Unlike `tl.max`, this keeps NaN."""
    return tl.reduce(x, axis, larger)


@triton.jit
def reduce_min(x, axis: tl.constexpr):
    """Unlike `tl.min`, this keeps NaN."""
    return tl.reduce(x, axis, smaller)


@triton.jit
def element(x, index, count):
    """`x[index]`, or zero outside the first `count`."""
    inside = (index >= 0) & (index < count)
    at = tl.zeros((1,), tl.int32) + tl.where(inside, index, 0).to(tl.int32)
    return tl.where(inside, tl.sum(tl.gather(x, at, 0), 0), 0)


@triton.jit
def aligned(pointer, size: tl.constexpr):
    """`pointer`, which is a multiple of `size`. Triton ignores such a hint on a parameter itself."""
    return tl.multiple_of((pointer.to(tl.int64) // size * size).to(pointer.dtype), size)


@triton.jit
def lowest_bit(bits):
    """The place of the lowest bit that is set, which is the exponent of that bit as a float."""
    exponent = (bits & -bits).to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255
    return exponent - 127


@triton.jit
def repeating(size: tl.constexpr, period: tl.constexpr):
    """`tl.arange(0, size) % period`. Triton computes a dot's operand in its own layout only from loads and literals."""
    x = tl.zeros((size // period,), tl.int32)
    for bit in tl.static_range(4):
        if 1 << bit < period:
            x = tl.interleave(2 * x, 2 * x + 1)
    return x


@triton.jit
def latter(a, b):
    return b


@triton.jit
def pinned(x):
    """`x` itself. Triton keeps a scan in its own layout, so it computes `x` once and then converts it."""
    return tl.associative_scan(x, 0, latter)


@triton.jit
def opaque(x):
    """`x` itself. Triton must have it in registers here, so it waits for a product and copies a loaded tile."""
    in_a_word: tl.constexpr = 32 // x.dtype.primitive_bitwidth
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=True, pack=in_a_word)


def has_old_ptxas():
    """Before 13.3, ptxas can reuse the registers of a wgmma in flight. Triton gives Hopper a later one from 3.9 on."""
    release, ptxas = triton.__version__.split("."), triton.knobs.nvidia.ptxas_blackwell.version.split(".")
    return (int(release[0]), int(release[1])) < (3, 9) or (int(ptxas[0]), int(ptxas[1])) < (13, 3)


OLD_PTXAS = tl.constexpr(has_old_ptxas())


@triton.jit
def opaque_to_old_ptxas(x):
    if OLD_PTXAS:
        x = opaque(x)
    return x


@triton.jit
def is_first_thread():
    """Triton prints a scalar from every thread."""
    return tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], tl.int32, is_pure=True, pack=1) == 0


@triton.jit
def scheduling_barrier():
    """Ends a basic block with an exit that is never taken, as a launch has one axis."""
    never: tl.constexpr = "{ .reg .pred p; mov.u32 $0, %nctaid.z; setp.gt.u32 p, $0, 1; @p exit; }"
    tl.inline_asm_elementwise(never, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def overlap_launch():
    """Lets the next kernel start up, and waits until the one before has finished."""
    tl.extra.cuda.gdc_launch_dependents()
    tl.extra.cuda.gdc_wait()


def driver_loads(ptxas):
    """Whether the GPU's driver loads what this ptxas assembles. It must be for that major release of CUDA, or later."""
    if not torch.cuda.is_available():
        return True
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000 >= int(ptxas.version.partition(".")[0])


def carefully_assembled(kernel):
    """Triton 3.6 and 3.7 give Hopper to ptxas 12.8, which can lose a wgmma's descriptor. Their other ptxas does not."""
    tools = triton.knobs.nvidia
    if not isinstance(kernel, triton.JITFunction):  # Triton's interpreter assembles nothing
        return kernel

    @contextlib.contextmanager
    def assembler():
        with tools.scope(), contextlib.ExitStack() as restore:
            if tools.ptxas.version == "12.8" and driver_loads(tools.ptxas_blackwell):
                # Triton keys every later kernel's cache entry by the first version that it asks for.
                triton.backends.nvidia.compiler.get_ptxas_version(90)
                tools.ptxas = tools.ptxas_blackwell.path
            elif tools.ptxas.version == "12.8" and "DISABLE_MMA_V3" not in os.environ:
                warnings.warn(
                    "tilec is using mma.sync in place of the faster wgmma, because ptxas 12.8 can assemble a wgmma"
                    f" wrongly and this driver is too old for ptxas {tools.ptxas_blackwell.version}. Install Triton"
                    " 3.8 or a driver for CUDA 13, or set TRITON_PTXAS_PATH to ptxas 12.9."
                )
                os.environ["DISABLE_MMA_V3"] = "1"
                restore.callback(os.environ.pop, "DISABLE_MMA_V3")
            yield

    kernel.assembler, kernel._do_compile = assembler, assembler()(kernel._do_compile)
    return kernel


def require_tma_workaround():
    """On Blackwell, the driver encodes a faulty TMA descriptor for a small strided tensor. Triton 3.7 mends it."""
    if triton.__version__.startswith("3.6."):
        raise RuntimeError("this module uses TMA, which needs Triton 3.7 on Blackwell; to use 3.6, generate it there")


def descriptor(tensor, shape, strides, block):
    """TMA cannot describe an empty tensor. Every load from one gives zeros, as it does from this stand-in."""
    if 0 in shape:
        tensor, shape, strides = tensor.new_zeros(16), [1] * len(shape), [16] * (len(shape) - 1) + [1]
    return TensorDescriptor(tensor, shape, strides, block)
'''

_DEFINED_NAME = re.compile(r"^(?:def )?(\w+)", re.MULTILINE)
PRELUDE = {_DEFINED_NAME.findall(text)[0]: text for text in _SOURCE.strip().split("\n\n\n")}


def words_of(source: str) -> set[str]:
    """The names in `source`, but for attributes and comments."""
    return set(re.findall(r"(?<![.\w])\w+", re.sub(r"#.*", "", source)))


def called_by(source: str) -> list[str]:
    """The definitions that `source` needs, directly or through another."""
    words, needed = words_of(source), []
    for name, text in reversed(PRELUDE.items()):
        if name in words:
            needed.append(text)
            words |= words_of(text)
    return needed[::-1]
