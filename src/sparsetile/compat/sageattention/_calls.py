"""From SageAttention's and SDPA's conventions to `attention` and `attention_varlen`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsetile import BlockMask, attention, attention_varlen
from sparsetile.compat._attend import Packing
from sparsetile.ops.attention.arguments import bias_planes, check_causal, check_packing
from sparsetile.runtime.tensors import check_tensor

_SDPA_POSITIONS = ("attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")
_SDPA_TENSORS = {"query": "q", "key": "k", "value": "v"}

_HINTS = ("qk_quant_gran", "pv_accum_dtype", "smooth_k", "smooth_v", "quantization_backend", "enable_gqa")
"""These choose among the original's roundings, or allow the grouped heads that every call may have."""


def takes_sdpa_arguments(function: Callable[..., Any]) -> Callable[..., Any]:
    """A mask or None where `tensor_layout` stands shows that the caller follows SDPA's order from there on."""

    @functools.wraps(function)
    def translated(*args: Any, **kwargs: Any) -> Any:
        tensors = {ours: kwargs.pop(name) for name, ours in _SDPA_TENSORS.items() if name in kwargs}
        if 3 < len(args) <= 3 + len(_SDPA_POSITIONS) and (args[3] is None or isinstance(args[3], Tensor)):
            return function(*args[:3], **dict(zip(_SDPA_POSITIONS, args[3:], strict=False)), **tensors, **kwargs)
        return function(*args, **tensors, **kwargs)

    return translated


def _options(sm_scale: float | None, scale: float | None = None, dropout_p: float = 0.0, **rest: Any) -> dict[str, Any]:
    """The original drops every keyword that it does not know. Here only those that ask for nothing may pass."""
    for name, value in rest.items():
        if name not in _HINTS and value is not None and value is not False:
            raise TypeError(f"sparsetile's sageattention does not support the keyword {name!r} in this function")
    if dropout_p:
        raise ValueError(f"dropout_p must be 0, because 8-bit attention is for inference; got {dropout_p}")
    if sm_scale is not None and scale is not None and sm_scale != scale:
        raise ValueError(f"sm_scale and scale are the same option, but got {sm_scale} and {scale}")
    return {"scale": scale if sm_scale is None else sm_scale, "precision": "int8"}


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: str,
    is_causal: bool,
    sm_scale: float | None,
    return_lse: bool,
    /,
    attn_mask: Tensor | None = None,
    **keywords: Any,
) -> Any:
    options = _options(sm_scale, **keywords)
    if not isinstance(layout, str) or layout not in ("HND", "NHD"):
        raise ValueError(f'tensor_layout must be "HND" or "NHD", got {layout!r}')
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, tensor)
        if tensor.dim() != 4:
            raise ValueError(f"{name} must have 4 dimensions, a batch and {layout}; got shape {tuple(tensor.shape)}")
    contiguous = q.is_contiguous()
    if layout == "HND":
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    bias = None if attn_mask is None else _bias(attn_mask, q, k)
    if check_causal(is_causal):  # The native rule puts the last query on the last key.
        queries, keys = q.shape[1], k.shape[1]
        if queries > keys:
            options["window"] = None, queries - keys
        else:
            options["causal"] = True
        if queries < keys == v.shape[1]:
            k, v, bias = k[:, :queries], v[:, :queries], None if bias is None else bias[..., :queries]
    if bias is not None and _pads_each_head(bias, q, k, v):
        out, lse = _attend_by_head(q, k, v, bias, options)
    else:
        out, lse = attention(q, k, v, bias=bias, return_lse=True, **options)
    if layout == "HND":
        out = out.transpose(1, 2)
    if contiguous:
        out = out.contiguous()
    return (out, lse) if return_lse else out


def _bias(mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """Expanded sizes become 1, so that key padding is recognised, and runs in 8 bits."""
    check_tensor("attn_mask", mask, device=q.device)
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"attn_mask must be bool or floating point, got {mask.dtype}")
    bias, scores = bias_planes(mask), (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    if bias.dim() != 4 or any(got != 1 and got != size for got, size in zip(bias.shape, scores, strict=True)):
        raise ValueError(f"attn_mask must broadcast to (B, H, Sq, Sk) = {scores}, got shape {tuple(mask.shape)}")
    for dim in (1, 2):
        if bias.shape[dim] > 1 and bias.stride(dim) == 0:
            bias = bias.narrow(dim, 0, 1)
    return bias


def _pads_each_head(bias: Tensor, q: Tensor, k: Tensor, v: Tensor) -> bool:
    """diffusers' processors repeat key padding for each head."""
    return bias.shape[2] == 1 and 1 < bias.shape[1] == k.shape[2] == v.shape[2] and len(q) == len(k) == len(v)


def _attend_by_head(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Each head becomes a sequence, whose bias is then one for each key."""
    sizes = q.shape[0], q.shape[2]
    q, k, v = (x.transpose(1, 2).flatten(0, 1)[:, :, None] for x in (q, k, v))
    bias = bias.expand(*sizes, -1, -1).flatten(0, 1)[:, None]
    out, lse = attention(q, k, v, bias=bias, return_lse=True, **options)
    return out[:, :, 0].unflatten(0, sizes).transpose(1, 2), lse[:, 0].unflatten(0, sizes)


def attend_packed(
    q: Tensor, k: Tensor, v: Tensor, packing: Packing, is_causal: bool, sm_scale: float | None, /, **keywords: Any
) -> Tensor:
    options, causal = _options(sm_scale, **keywords), check_causal(is_causal)
    if not causal or packing.cu_seqlens_q is packing.cu_seqlens_k:
        return attention_varlen(q, k, v, *packing, causal=causal, **options)
    # Only the device knows whether the lengths are equal, and the native rule puts the last query on the last key.
    check_tensor("q", q)
    check_tensor("k", k)
    queries, keys = check_packing(q.device, *packing)
    mask = BlockMask.from_ranges(0, torch.arange(min(queries, len(q)), device=q.device) + 1, min(keys, len(k)))
    return attention_varlen(q, k, v, *packing, block_mask=mask, **options)
