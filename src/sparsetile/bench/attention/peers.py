"""Other libraries' attention kernels, each at its best settings."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import sparsetile
from sparsetile.bench.attention.cases import Kernel, Problem
from sparsetile.bench.attention.masks import block_mask
from sparsetile.bench.runner import NEEDS_A_GPU, NotApplicableError, why_missing

FAMILIES = ("fa4", "cudnn", "flex", "fa2", "sdpa")
DISTRIBUTIONS = ("flash-attn-4", "nvidia-cutlass-dsl", "nvidia-cudnn-frontend", "flash-attn")

_HIDDEN = -65504.0  # An additive mask's value for a hidden key, which every dtype holds.


class Peer(NamedTuple):
    name: str
    build: Callable[[Problem], Callable[..., Any]]  # a `Kernel`, whose result may be `Scaled` in 8 bits
    dense: bool  # It races problems without a `keep`,
    sparse: bool  # and those with one.


def refuse_if(condition: object, reason: str) -> None:
    if condition:
        raise NotApplicableError(reason)


def _counts_and_indices(keep: Tensor) -> tuple[Tensor, Tensor]:
    return keep.sum(-1, dtype=torch.int32), keep.to(torch.int8).argsort(dim=-1, descending=True, stable=True).int()


def block_lists(problem: Problem, keep: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, how many blocks it keeps and their rising indices."""
    counts, indices = _counts_and_indices(keep)
    return problem.for_every_head(counts), problem.for_every_head(indices)


def _partial_and_full_lists(problem: Problem, keep: Tensor) -> tuple[Tensor, ...]:
    """Only the blocks on a causal diagonal need masking inside."""
    diagonal = torch.eye(keep.shape[-1], dtype=torch.bool, device=keep.device) & problem.case.causal
    return *block_lists(problem, keep & diagonal), *block_lists(problem, keep & ~diagonal)


def _heads_first(function: Callable[..., Any], **keywords: Any) -> Kernel:
    return lambda q, k, v: function(*(t.transpose(1, 2) for t in (q, k, v)), **keywords).transpose(1, 2)


def flash_attention_4(problem: Problem) -> Kernel:
    from flash_attn.cute import flash_attn_func
    from flash_attn.cute.block_sparsity import BlockSparseTensorsTorch

    case, keep = problem.case, problem.keep
    refuse_if(case.dropout, "has no dropout")
    keywords: dict[str, Any] = {"causal": case.causal}
    if case.queries == 1 and torch.cuda.get_device_capability(problem.device)[0] in (10, 11):
        keywords["num_splits"] = 0  # It chooses how to split the keys, which it can only do on these GPUs.
    if keep is not None:
        refuse_if(case.gradients and case.block < 128, "has no backward pass for blocks under 128")
        lists = partial(BlockSparseTensorsTorch, block_size=(case.block, case.block))
        keywords["block_sparse_tensors"] = lists(*_partial_and_full_lists(problem, keep))
        if case.gradients:
            keywords["block_sparse_tensors_bwd"] = lists(*_partial_and_full_lists(problem, keep.mT))

    def kernel(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        result = flash_attn_func(q, k, v, **keywords)
        return result[0] if isinstance(result, tuple) else result

    return kernel


def flash_attention_2(problem: Problem) -> Kernel:
    from flash_attn import flash_attn_func, flash_attn_with_kvcache

    case = problem.case
    if case.entry == "attention_with_cache":
        return flash_attn_with_kvcache
    return partial(flash_attn_func, dropout_p=case.dropout, causal=case.causal)


def _additive_mask(problem: Problem) -> Tensor | None:
    """SDPA would convert a bool mask in every call."""
    case, mask = problem.case, problem.bias
    if problem.pairs:
        mask = problem.pairs.sees(torch.arange(case.length, device=problem.device), case.length)
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=case.dtype).masked_fill_(~mask, _HIDDEN)


def sdpa(backend: SDPBackend | None, problem: Problem) -> Kernel:
    """PyTorch's attention on one of its back ends, or on the one that it picks."""
    case = problem.case
    refuse_if(backend is not None and case.dtype == torch.float32, "has no float32")
    grouped = case.heads != case.key_heads
    options = {"attn_mask": _additive_mask(problem), "dropout_p": case.dropout, "is_causal": case.causal}
    kernel = _heads_first(scaled_dot_product_attention, enable_gqa=grouped, **options)

    def forced(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel([backend] if backend is not None else []):
            return kernel(q, k, v)

    return kernel if backend is None else forced


class _ExplicitBackward(torch.autograd.Function):
    """Joins cuDNN's separate forward and backward functions."""

    @staticmethod
    def forward(ctx: Any, forward: Callable[..., Any], backward: Callable[..., Any], *qkv: Tensor) -> Tensor:
        result = forward(*(t.detach() for t in qkv))
        ctx.run_backward = backward
        ctx.save_for_backward(*qkv, result["o_tensor"], result["lse_tensor"])
        return result["o_tensor"]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        result = ctx.run_backward(grads[0], *(t.detach() for t in ctx.saved_tensors))
        return None, None, result["dq_tensor"], result["dk_tensor"], result["dv_tensor"]


def cudnn_block_sparse(problem: Problem) -> Kernel:
    from cudnn.block_sparse_attention import api

    case = problem.case
    assert problem.keep is not None
    refuse_if(case.causal, "has no causal mask")
    refuse_if(case.dropout, "has no dropout")
    refuse_if(case.gradients and case.dtype != torch.bfloat16, "has a backward pass for bfloat16 only")
    counts, indices = block_lists(problem, problem.keep)
    lists: dict[str, Any] = {"sparse_block_size": case.block}
    most = int(counts.max())
    if most == int(counts.min()):  # With one count for all rows it does not sort them in every call.
        lists |= {"q2k_block_index": indices[..., :most].contiguous(), "block_sparse_num": most}
    else:
        lists |= {"q2k_block_index": indices, "q2k_block_nums": counts}
    hopper = torch.cuda.get_device_capability(problem.device)[0] == 9
    forward = partial(api.block_sparse_attention_forward, **lists, layout="bshd", kv_splits="auto" if hopper else 1)
    if not case.gradients:
        return lambda q, k, v: forward(q, k, v)["o_tensor"]
    backward = partial(api.block_sparse_attention_backward, **lists, layout="bshd")
    if hopper and case.block == 64:  # The only kernel that accepts backward lists built beforehand.
        metadata = api.block_sparse_attention_backward_metadata(**lists, seqlen_q=case.length, seqlen_k=case.length)
        backward = partial(backward, metadata=metadata)
    return partial(_ExplicitBackward.apply, forward, backward)


def _causal_rule(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return query >= key


@cache
def _compiled_flex(mode: str | None) -> Callable[..., Any]:
    from torch._functorch import config as autograd_config
    from torch.nn.attention.flex_attention import flex_attention

    torch._dynamo.config.recompile_limit = 256  # One compilation for each shape.
    autograd_config.donated_buffer = False  # Backward runs many times on one graph.
    return torch.compile(flex_attention, dynamic=False, fullgraph=True, mode=mode)


def flex(problem: Problem) -> Kernel:
    from torch.nn.attention.flex_attention import BlockMask

    case = problem.case
    assert problem.keep is not None
    refuse_if(case.dropout, "has no dropout")
    refuse_if(case.gradients and problem.device.type == "cpu", "has no backward pass on a CPU")
    partial_counts, partial_indices, full_counts, full_indices = _partial_and_full_lists(problem, problem.keep)
    mask = BlockMask.from_kv_blocks(
        partial_counts,
        partial_indices,
        full_counts,
        full_indices,
        BLOCK_SIZE=case.block,
        mask_mod=_causal_rule if case.causal else None,
        seq_lengths=(case.length, case.length),
        compute_q_blocks=case.gradients,
    )
    # Its default tiles need blocks of 128. Forward's can be set; smaller backward tiles only come from autotuning.
    small = case.block < 128 and problem.device.type == "cuda"
    mode = "max-autotune-no-cudagraphs" if small and case.gradients else None
    tiles = {"BLOCK_M": case.block, "BLOCK_N": case.block, "num_warps": 4} if small and not mode else None
    grouped = case.heads != case.key_heads
    return _heads_first(_compiled_flex(mode), block_mask=mask, enable_gqa=grouped, kernel_options=tiles)


def flex_pair_mask(problem: Problem) -> Any:
    """What `create_block_mask` gives, without its gigabytes of temporary tensors."""
    from torch.nn.attention.flex_attention import BlockMask

    case, pairs = problem.case, problem.pairs
    assert pairs
    kept = pairs.pairs_in_blocks(case.length, case.block, problem.device)[None, None]
    full = kept == case.block**2
    return BlockMask.from_kv_blocks(
        *_counts_and_indices((kept > 0) & ~full),
        *_counts_and_indices(full),
        BLOCK_SIZE=case.block,
        mask_mod=pairs.rule,
        seq_lengths=(case.length, case.length),
    )


def flex_on(backend: str, problem: Problem) -> Kernel:
    """FlexAttention with a mask that cuts through blocks. The back end "FLASH" is FlashAttention-4."""
    options = {"enable_gqa": problem.case.heads != problem.case.key_heads, "kernel_options": {"BACKEND": backend}}
    return _heads_first(_compiled_flex(None), block_mask=flex_pair_mask(problem), **options)


def batched(problem: Problem) -> Kernel:
    """Our own attention, on the sequences that the case joins into one."""
    case = replace(problem.case, entry="attention")
    return partial(sparsetile.attention, block_mask=block_mask(replace(problem, case=case)), causal=case.causal)


def _flash_attention_2_peer() -> Peer:
    """The installed FlashAttention-2, or else the copy inside PyTorch. Our own drop-in has no `flash_attn_2_cuda`."""
    if why_missing("flash_attn_2_cuda", "flash-attn") or why_missing("flash_attn", "flash-attn"):
        return Peer("FA2 (SDPA)", partial(sdpa, SDPBackend.FLASH_ATTENTION), dense=True, sparse=False)
    return Peer("FA2", flash_attention_2, dense=True, sparse=False)


def _family(family: str, sparse: bool) -> list[tuple[Peer, str | None]]:
    """A family's peers, each with the reason for its absence or None."""
    if family == "batched":
        return [(Peer("batched", batched, dense=False, sparse=True), None)]
    if family == "flex-triton":
        return [(Peer("Flex Triton", partial(flex_on, "TRITON"), dense=True, sparse=False), None)]
    if family in ("fa4", "flex-fa4"):
        through_flex = Peer("Flex FA4", partial(flex_on, "FLASH"), dense=True, sparse=False)
        peer = Peer("FA4", flash_attention_4, dense=True, sparse=True) if family == "fa4" else through_flex
        return [(peer, why_missing("flash_attn.cute", "--pre flash-attn-4"))]
    if family == "cudnn":
        dense = Peer("cuDNN SDPA", partial(sdpa, SDPBackend.CUDNN_ATTENTION), dense=True, sparse=False)
        if not sparse:
            return [(dense, None)]
        missing = why_missing("cudnn.block_sparse_attention.api", "nvidia-cudnn-frontend nvidia-cutlass-dsl")
        return [(dense, None), (Peer("cuDNN sparse", cudnn_block_sparse, dense=False, sparse=True), missing)]
    if family == "flex":
        return [(Peer("Flex", flex, dense=False, sparse=True), None if sparse else "races block-sparse cases only")]
    if family == "fa2":
        return [(_flash_attention_2_peer(), None)]
    return [(Peer("SDPA", partial(sdpa, None), dense=True, sparse=False), None)]


def default_families(device: torch.device, sparse: bool) -> tuple[str, ...]:
    if device.type != "cuda":
        return ("sdpa",)  # FlexAttention needs a C++ compiler here and compiles for long, so it has to be asked for.
    return ("fa4", "cudnn", "flex", "fa2") if sparse else ("fa4", "cudnn", "fa2")


def find_peers(families: Sequence[str], device: torch.device, sparse: bool = True) -> tuple[list[Peer], dict[str, str]]:
    """The peers that are here, and why the others are not. `sparse` says whether any case has a block mask."""
    present, absent = [], {}
    for family in families:
        if device.type != "cuda" and family not in ("flex", "sdpa", "batched"):
            absent[family] = NEEDS_A_GPU
            continue
        for peer, reason in _family(family, sparse):
            if reason:
                absent[peer.name] = reason
            else:
                present.append(peer)
    return present, absent
