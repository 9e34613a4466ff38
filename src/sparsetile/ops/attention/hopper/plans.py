"""What the Hopper kernels take, and which of them run a call."""

import torch

from sparsetile.ops.attention import portable
from sparsetile.ops.attention import torch as torch_backend
from sparsetile.ops.attention.call import Call, laid_out
from sparsetile.ops.attention.hopper import bias, kernels
from sparsetile.ops.attention.hopper.kernels import HEAD_DIMS, STORE_ROWS, Configuration
from sparsetile.ops.attention.hopper.parameters import Parameters, count_tiles
from sparsetile.ops.attention.portable.tiling import has_few_queries
from sparsetile.runtime import compiler, driver
from sparsetile.runtime.form import Form
from sparsetile.runtime.kernel import Kernel
from sparsetile.runtime.plan import Plan, Steps

_PRECISIONS = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_SMALLEST_SCALE = 2.0**-60  # Divided by any softcap, it is still a normal float.
_THREE_WARPGROUPS_FROM = 1536  # queries


def unsupported(spec: Call) -> str | None:
    q = spec.q
    if place := driver.off_hopper(q):
        return place
    if q.dtype not in _PRECISIONS:
        return f"{q.dtype} inputs"
    if spec.precision not in (_PRECISIONS[q.dtype], "int8"):
        return f"precision {spec.precision!r} for {q.dtype} inputs"
    widest = 128 if spec.precision == "int8" else 256
    for dim in (q.shape[-1], spec.v.shape[-1]):
        if dim > widest or dim % 8:
            return f"head dim {dim} (it takes multiples of 8 up to 256, or in 8 bits up to 128)"
    if spec.block_q % 64 or spec.block_k % 64:
        return f"blocks of {spec.block_q} x {spec.block_k} (it takes multiples of 64)"
    if spec.bits is not None and spec.bits.numel() >= 2**31:
        return "a mask with 8 GiB of bits or more"
    if feature := bias.unsupported(spec):
        return feature
    problem = compiler.unavailable()
    return problem and f"this installation: {problem}"


def configuration_of(spec: Call) -> Configuration:
    qk_dim, v_dim = next(dims for dims in HEAD_DIMS if spec.q.shape[-1] <= dims[0] and spec.v.shape[-1] <= dims[1])
    rows = 64 if spec.block_q % 128 or spec.block_k % 128 else 128
    options = spec.softcap > 0, spec.alibi_slopes is not None, spec.dropout > 0
    dtype = bias.kernel_dtype(spec)
    float_bytes = 0 if dtype is None or dtype == torch.bool else dtype.itemsize
    return Configuration(
        spec.q.dtype, qk_dim, v_dim, rows, *options, spec.mask.cuts_blocks or dtype == torch.bool, float_bytes
    )


def _forward_configuration(spec: Call) -> Configuration:
    """At head dim 64 a third warpgroup hides the softmax better, once sequences are long enough for its tiles."""
    configuration = configuration_of(spec)
    plain = configuration == Configuration(spec.q.dtype, 64, 64, 128)
    plain = plain and not spec.masked and spec.left < 0 and spec.lefts is None
    queries = spec.q.shape[-3] // (spec.batch if spec.packed else 1)
    # Under a causal mask the wider tiles also waste more on the diagonal.
    long = queries >= _THREE_WARPGROUPS_FROM * (1 if spec.right < 0 else 2)
    return configuration._replace(tile_rows=192) if plain and long else configuration


def with_positive_scale(steps: Steps, spec: Call) -> tuple[Call, float]:
    """The kernels take maxima and hide scores before they scale. So q takes the scale's sign, or all of a tiny one."""
    if spec.scale >= _SMALLEST_SCALE:
        return spec, 1.0
    factor = -1.0 if spec.scale <= -_SMALLEST_SCALE else spec.scale
    q = steps.copy(spec.q)
    steps.do(lambda tensor: tensor.mul_(factor), q)
    return spec._replace(q=q, scale=-spec.scale if factor == -1 else 1.0), factor


def without_pairs(spec: Call) -> Plan | str:
    """Such a call still has results to fill, and may have bad values or new tokens."""
    return torch_backend.forward(spec) if portable.unsupported(spec) else portable.forward(spec)


def forward(spec: Call) -> Plan | str:
    if feature := unsupported(spec):
        return feature
    if not spec.has_pairs:
        return without_pairs(spec)
    int8 = spec.precision == "int8"
    if spec.backend != "hopper" and not int8 and has_few_queries(spec) and not portable.unsupported(spec):
        return "splitting the keys of few queries among the SMs"
    steps = Steps(spec)
    spec, _ = with_positive_scale(steps, laid_out(steps, spec))
    configuration = configuration_of(spec) if int8 else _forward_configuration(spec)
    out, lse = steps.empty(spec.out_shape, spec.q.dtype), steps.empty(spec.lse_shape, torch.float32)
    parameters = Parameters(steps, spec)
    parameters.values["lse"] = lse
    bias.describe(steps, spec, parameters)
    parameters.map("q_map", spec.q, configuration.tile_rows)
    parameters.map("k_map", spec.k, configuration.key_step)
    parameters.map("v_map", spec.v, configuration.key_step)
    parameters.map("out_map", out, STORE_ROWS)
    kernel = _quantize(steps, spec, parameters, configuration) if int8 else kernels.forward_kernel(configuration)
    parameters.report_faults()
    parameters.launch_persistent(kernel, count_tiles(spec, spec.q, configuration.tile_rows))
    return steps.returning(out, lse)


def _quantize(steps: Steps, spec: Call, parameters: Parameters, configuration: Configuration) -> Kernel:
    """Quantises the keys and values, and returns the kernel that attends to them."""
    groups = count_tiles(spec, spec.k, configuration.key_step)
    is_float = spec.bias is not None and spec.bias.dtype != torch.bool
    parameters.values["groups"] = steps.empty((groups, configuration.group_bytes(is_float)), torch.uint8)
    parameters.launch(kernels.quantize_kernel(configuration, is_float), groups)
    return kernels.forward_int8_kernel(configuration, is_float)


def _fusing_keys(configuration: Configuration) -> int:
    """How many keys a query must see, on average, for the fused backward pass to be the faster one.

    It needs five GEMMs where two kernels need seven, and draws dropout's mask once, but pays for clearing and rounding
    dQ's accumulators.
    """
    return 4 * configuration.qk_dim + (0 if configuration.dropout else 512)


def _may_fuse(spec: Call, configuration: Configuration) -> bool:
    """Whether the fused backward pass can be the faster one. With bytes or ranges, the GPU has the last word."""
    if spec.deterministic or not configuration.can_fuse or not spec.longest_q:
        return False
    if spec.packed and spec.q.shape[0] < spec.batch * configuration.query_step:
        return False  # Each sequence's accumulators are padded to whole steps, which would more than double them.
    return spec.keys_seen > _fusing_keys(configuration)


def backward(spec: Call) -> Plan | str:
    """Launches the fused kernel, the two separate ones, or both kinds for the GPU to choose between."""
    if feature := unsupported(spec):
        return feature
    if not spec.has_pairs:
        return torch_backend.backward(spec)
    steps = Steps(spec)
    spec, q_factor = with_positive_scale(steps, laid_out(steps, spec))
    configuration = configuration_of(spec)
    rows = configuration.tile_rows
    dq, dk, dv = (steps.empty(x.shape, x.dtype) for x in (spec.q, spec.k, spec.v))
    delta = steps.empty(spec.lse_shape, torch.float32)
    parameters = Parameters(steps, spec)
    parameters.values["delta"] = delta
    for field, grad in (("dq_map", dq), ("dk_map", dk), ("dv_map", dv)):
        parameters.map(field, grad, STORE_ROWS)
    bias.describe(steps, spec, parameters)
    if configuration.bias:
        parameters.values["gains"] = steps.empty(spec.lse_shape, torch.float32)
    q, out, grad_out = (parameters.map(f"{name}_map", getattr(spec, name), rows) for name in ("q", "out", "grad_out"))
    k, v = (parameters.map(f"{name}_map", getattr(spec, name), configuration.dq_key_step) for name in "kv")

    fused = _may_fuse(spec, configuration)
    separate = not fused or (spec.masked and not spec.mask.listed)
    if fused and separate:
        parameters.values.update(fuse=steps.empty((1,), torch.int32), fusing_keys=_fusing_keys(configuration))
        parameters.launch(kernels.choose_backward_kernel(), 1)
    if separate:
        parameters.launch_persistent(kernels.query_gradients_kernel(configuration), count_tiles(spec, q, rows))
    parameters.map("q_map", q, configuration.query_step)
    parameters.map("grad_out_map", grad_out, configuration.query_step)
    parameters.map("k_map", k, configuration.key_tile_rows)
    parameters.map("v_map", v, configuration.key_tile_rows)
    parameters.turn_mask_around()
    sums = bias.gradient_sums(steps, spec, parameters)
    if separate:
        kernel = kernels.key_gradients_kernel(configuration, False, sums is not None)
        parameters.launch_persistent(kernel, count_tiles(spec, k, configuration.key_tile_rows))
    if fused:
        _launch_fused(steps, spec, parameters, configuration, out, grad_out)
    if q_factor != 1:
        steps.do(lambda tensor: tensor.mul_(q_factor), dq)
    return steps.returning(dq, dk, dv, delta, *bias.gradient(steps, spec, sums))


def _launch_fused(
    steps: Steps, spec: Call, parameters: Parameters, configuration: Configuration, out: Form, grad_out: Form
) -> None:
    shares = count_tiles(spec, spec.q, configuration.query_step)
    parameters.values.update(
        dq_sums=steps.empty((shares, configuration.query_step, configuration.qk_dim), torch.float32),
        out=out,
        grad_out=grad_out,
        grad_batch_stride=grad_out.stride(0),
        grad_token_stride=grad_out.stride(-3),
        grad_head_stride=grad_out.stride(-2),
    )
    # Enough blocks to even out their ends, and few enough to return quickly when they are not needed.
    blocks = min(shares, 32 * driver.gpu(spec.q.get_device()).sm_count)
    parameters.launch(kernels.dq_sums_kernel(configuration, "clear_dq"), blocks)
    key_tiles = count_tiles(spec, spec.k, configuration.tile_rows)
    parameters.launch_persistent(kernels.key_gradients_kernel(configuration, True), key_tiles)
    parameters.launch(kernels.dq_sums_kernel(configuration, "round_dq"), blocks)
