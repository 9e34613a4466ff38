"""The functions of SageAttention 2.2. All run `precision="int8"`, whichever kernel their names and options ask for."""

from typing import Any

from torch import Tensor

from sparsetile.compat._attend import packing_of
from sparsetile.compat.sageattention._calls import attend, attend_packed, takes_sdpa_arguments


@takes_sdpa_arguments
def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    """8-bit attention, for inference. It can stand in for `scaled_dot_product_attention`.

    Args:
        tensor_layout: "HND" for `(B, H, S, D)`, or "NHD" for `(B, S, H, D)`. k and v may have fewer heads.
        is_causal: Query `i` sees keys `j <= i`, whatever the lengths.
        sm_scale: Multiplies `q . k`. The default is `D ** -0.5`.
        return_lse: Also return each row's natural log-sum-exp, in fp32, `(B, H, Sq)`.
        kwargs: SDPA's `attn_mask`, `scale`, `enable_gqa` and `dropout_p=0`, and the other functions' kernel options.
    """
    return attend(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **kwargs)


def sageattn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    **kwargs: Any,
) -> Tensor:
    """`sageattn` for sequences packed into `(tokens, H, D)`. It takes no mask."""
    packing = packing_of(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return attend_packed(q, k, v, packing, is_causal, sm_scale, **kwargs)


@takes_sdpa_arguments
def sageattn_qk_int8_pv_fp8_cuda_sm90(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp32",
    smooth_k: bool = True,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    """`sageattn`, with the arguments of the original's kernel for Hopper."""
    return attend(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **kwargs)


@takes_sdpa_arguments
def sageattn_qk_int8_pv_fp8_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp16",
    smooth_k: bool = True,
    smooth_v: bool = False,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    """`sageattn`, with the arguments of the original's kernel for Ada."""
    return attend(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **kwargs)


@takes_sdpa_arguments
def sageattn_qk_int8_pv_fp16_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32",
    smooth_k: bool = True,
    smooth_v: bool = False,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    """`sageattn`, with the arguments of the original's kernel for Ampere."""
    return attend(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **kwargs)


@takes_sdpa_arguments
def sageattn_qk_int8_pv_fp16_triton(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    quantization_backend: str = "triton",
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    """`sageattn`, with the arguments of the original's Triton kernel."""
    return attend(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, attn_mask, **kwargs)
