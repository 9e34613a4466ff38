"""Other libraries' 8-bit attention. Each call starts from 16-bit q, k and v, so its quantising is timed."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from sparsetile.bench.attention.cases import Kernel, Problem, Scaled
from sparsetile.bench.attention.peers import Peer, block_lists, refuse_if
from sparsetile.bench.limits import has_fp8
from sparsetile.bench.runner import NEEDS_A_GPU, why_missing

FAMILIES = ("cudnn", "fa3", "sage")
DISTRIBUTIONS = ("nvidia-cutlass-dsl", "nvidia-cudnn-frontend", "flash-attn-3", "sageattention")

_LARGEST_E4M3 = 448.0
_WEIGHT_SCALE = 256.0  # It brings probabilities of at most 1 near the top of e4m3's range.


def _flat_to_fp8(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    largest = x.abs().amax().float().clamp_min(1e-30)
    factor = _LARGEST_E4M3 / largest
    values = (x.float() * factor).clamp(-_LARGEST_E4M3, _LARGEST_E4M3).to(torch.float8_e4m3fn)
    return values, largest / _LARGEST_E4M3, factor


@cache
def _quantizer() -> Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]:
    torch._dynamo.config.recompile_limit = 256  # One compilation for each size.
    return torch.compile(_flat_to_fp8, dynamic=False, fullgraph=True)


def _to_fp8(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`x` in e4m3, the scale that restores it, and that scale's inverse. It reads `x` twice."""
    values, scale, inverse = _quantizer()(x.view(-1))
    return values.view(x.shape), scale, inverse


@cache
def _cudnn_handle(device: torch.device) -> Any:
    with torch.cuda.device(device):
        return import_module("cudnn").create_handle()


def _cudnn_graph(problem: Problem, handle: int) -> Any:
    """Its tensors are numbered from 1: q, k, v, six scales, the result and two maxima."""
    import cudnn

    fp8, fp32, one = cudnn.data_type.FP8_E4M3, cudnn.data_type.FLOAT, [1, 1, 1, 1]
    # The C++ graph itself, which needs none of the front end's Python engines.
    graph = cudnn._pybind_module.backend_graph(
        io_data_type=fp8, intermediate_data_type=fp32, compute_data_type=fp32, handle=handle
    )
    heads_first = [x.transpose(1, 2) for x in problem.tensors[:3] if x is not None]
    forms = [(list(x.shape), list(x.stride()), fp8) for x in heads_first] + [(one, one, fp32)] * 6
    inputs = [
        graph.tensor(dim=dim, stride=stride, data_type=kind, uid=uid, name=f"input{uid}")
        for uid, (dim, stride, kind) in enumerate(forms, 1)
    ]
    case = problem.case
    out, _, *maxima = graph.sdpa_fp8(
        *inputs, generate_stats=False, attn_scale=case.head_dim**-0.5, use_causal_mask=case.causal, name="attention"
    )
    results = zip((out, *maxima), (forms[0], forms[-1], forms[-1]), strict=True)
    for uid, (result, (dim, stride, kind)) in enumerate(results, len(inputs) + 1):
        result.set_uid(uid).set_output(True).set_dim(dim).set_stride(stride).set_data_type(kind)
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    graph.check_support()
    graph.build_plans()
    return graph


def cudnn_dense(problem: Problem) -> Callable[..., Scaled]:
    """Its result stays in fp8, with v's scale."""
    import cudnn

    device = problem.device
    refuse_if(not has_fp8(device), "needs a GPU with fp8")
    handle = _cudnn_handle(device)
    graph = _cudnn_graph(problem, handle.backend_handle)
    workspace = torch.empty(graph.get_workspace_size() + 256, dtype=torch.uint8, device=device)
    of_weights = [torch.full((1,), scale, device=device) for scale in (1 / _WEIGHT_SCALE, _WEIGHT_SCALE)]
    maxima = [torch.zeros(1, device=device) for _ in range(2)]

    def kernel(*qkv: Tensor) -> Scaled:
        values, scales, inverses = zip(*map(_to_fp8, qkv), strict=True)
        out = torch.empty_like(values[0])
        tensors = (*values, *scales, *of_weights, inverses[2], out, *maxima)
        cudnn.set_stream(handle, torch.cuda.current_stream(device).cuda_stream)
        pointers = {uid: tensor.data_ptr() for uid, tensor in enumerate(tensors, 1)}
        graph._execute(pointers, workspace.data_ptr(), handle.backend_handle)
        return Scaled(out, scales[2])

    return kernel


def cudnn_block_sparse(problem: Problem) -> Kernel:
    """It takes only contiguous `(B, H, S, D)`, so it gets such copies beforehand."""
    case = problem.case
    assert problem.keep is not None
    refuse_if(case.causal, "has no causal mask")
    refuse_if(case.dtype != torch.bfloat16, "takes bfloat16 only")
    refuse_if(case.head_dim != 128 or case.heads != case.key_heads, "takes ungrouped heads of 128 only")
    from cudnn.block_sparse_attention.api import block_sparse_attention_fp8_forward as forward

    counts, indices = block_lists(problem, problem.keep)
    count = int(counts.max())  # Without a causal mask, every row keeps as many.
    qkv = [x.transpose(1, 2).contiguous() for x in problem.tensors[:3] if x is not None]
    indices = indices[..., :count].contiguous()
    return lambda *_: forward(*qkv, indices, count, sparse_block_size=case.block)["o_tensor"].transpose(1, 2)


def flash_attention_3(problem: Problem) -> Kernel:
    from flash_attn_interface import flash_attn_func

    case = problem.case

    def kernel(*qkv: Tensor) -> Tensor:
        values, scales, _ = zip(*map(_to_fp8, qkv), strict=True)
        descales = {f"{n}_descale": x.expand(case.batch, case.key_heads) for n, x in zip("qkv", scales, strict=True)}
        result = flash_attn_func(*values, causal=case.causal, **descales)
        return result[0] if isinstance(result, tuple) else result

    return kernel


def sage_attention(problem: Problem) -> Kernel:
    """It runs on the default stream, since some of its builds launch there whatever the current one is."""
    from sageattention import sageattn

    def kernel(*qkv: Tensor) -> Tensor:
        refuse_if(torch.cuda.is_current_stream_capturing(), "cannot be captured")
        current, default = torch.cuda.current_stream(problem.device), torch.cuda.default_stream(problem.device)
        default.wait_stream(current)
        with torch.cuda.stream(default):
            out = sageattn(*qkv, tensor_layout="NHD", is_causal=problem.case.causal)
        current.wait_stream(default)
        return out

    return kernel


def _why_not_original(module: str, function: str, package: str) -> str | None:
    if reason := why_missing(module, package):
        return reason
    home = getattr(getattr(import_module(module), function, None), "__module__", None) or ""
    return "is replaced by sparsetile's own drop-in in this process" if home.startswith("sparsetile.") else None


def _family(family: str, sparse: bool) -> list[tuple[Peer, str | None]]:
    if family == "fa3":
        source = "the folder hopper of FlashAttention's source"
        missing = _why_not_original("flash_attn_interface", "flash_attn_func", source)
        return [(Peer("FA3 fp8", flash_attention_3, dense=True, sparse=False), missing)]
    if family == "sage":
        missing = _why_not_original("sageattention", "sageattn", "SageAttention's source")
        return [(Peer("Sage", sage_attention, dense=True, sparse=False), missing)]
    found = [(Peer("cuDNN fp8", cudnn_dense, dense=True, sparse=False), why_missing("cudnn", "nvidia-cudnn-frontend"))]
    if sparse:
        missing = why_missing("cudnn.block_sparse_attention.api", "nvidia-cudnn-frontend nvidia-cutlass-dsl")
        found.append((Peer("cuDNN sparse fp8", cudnn_block_sparse, dense=False, sparse=True), missing))
    return found


def default_families(device: torch.device, sparse: bool) -> tuple[str, ...]:
    return FAMILIES if device.type == "cuda" else ()


def find_peers(families: Sequence[str], device: torch.device, sparse: bool = True) -> tuple[list[Peer], dict[str, str]]:
    """The peers that are here, and why the others are not. `sparse` says whether any case has a block mask."""
    if device.type != "cuda":
        return [], dict.fromkeys(families, NEEDS_A_GPU)
    found = [pair for family in families for pair in _family(family, sparse)]
    return [peer for peer, reason in found if not reason], {peer.name: reason for peer, reason in found if reason}
