"""Rotary position embedding, for single and for stacked tensors."""

import torch
from torch import Tensor, nn

from sparsetile.compat._attend import as_int
from sparsetile.compat.flash_attn.ops.triton.rotary import _overwrite, apply_rotary
from sparsetile.runtime import faults
from sparsetile.runtime.tensors import check_tensor


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """`ops.triton.rotary.apply_rotary`, with its arguments in another order. cos and sin get no gradient."""
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turn each pair of channels by a right angle."""
    axis = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack((-second, first), axis).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """The rotation in plain PyTorch. cos and sin have a row for each token, `(S, rotary_dim / 2)` or `(B, S, ...)`."""
    width = 2 * cos.shape[-1]
    if width > x.shape[-1]:
        raise ValueError(f"cos rotates {width} channels, but x has a head dim of {x.shape[-1]}")
    cos, sin = (torch.stack((t, t), -1 if interleaved else -2).flatten(-2).unsqueeze(-2) for t in (cos, sin))
    front = x[..., :width]
    return torch.cat((front * cos + rotate_half(front, interleaved) * sin, x[..., width:]), -1)


def _head_counts(qkv: Tensor, num_heads_q: int | None) -> tuple[int, int]:
    """Those of q and of k."""
    if qkv.dim() == 5 and qkv.shape[2] == 3:
        return qkv.shape[3], qkv.shape[3]
    if qkv.dim() != 4 or num_heads_q is None:
        raise ValueError(
            "qkv must have shape (batch, length, 3, heads, head_dim), or (batch, length, all heads, head_dim) with "
            f"num_heads_q; got {tuple(qkv.shape)}"
        )
    heads_q = as_int("num_heads_q", num_heads_q)
    if not 0 <= heads_q <= qkv.shape[2] or (qkv.shape[2] - heads_q) % 2:
        raise ValueError(f"num_heads_q must leave k and v equal shares of qkv's {qkv.shape[2]} heads, got {heads_q}")
    return heads_q, (qkv.shape[2] - heads_q) // 2


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotate q and k in place, in `(B, S, 3, H, D)`, or in `(B, S, H + 2 Hkv, D)` with `num_heads_q`.

    `cos_k` and `sin_k` are tables for the keys, where those differ.
    """
    check_tensor("qkv", qkv)
    heads_q, heads_k = _head_counts(qkv, num_heads_q)
    tables_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    for name, table in zip(("cos_k", "sin_k"), (cos_k, sin_k), strict=True):
        if table is not None:  # Before q is changed.
            check_tensor(name, table, device=qkv.device)
            if table.shape != cos.shape:
                raise ValueError(f"{name} must have the shape of cos, {tuple(cos.shape)}; got {tuple(table.shape)}")

    def rotate(x: Tensor) -> None:
        if x.dim() == 5 and x.stride(2) == heads_q * x.stride(3):
            x = x.flatten(2, 3)
        if x.dim() == 5:
            parts = [(x[:, :, 0], cos, sin), (x[:, :, 1], *tables_k)]
        elif cos_k is None and sin_k is None:
            parts = [(x[:, :, : heads_q + heads_k], cos, sin)]
        else:
            parts = [(x[:, :, :heads_q], cos, sin), (x[:, :, heads_q : heads_q + heads_k], *tables_k)]
        apply_rotary(*parts[0], seqlen_offsets, interleaved=interleaved, inplace=True)
        if len(parts) == 2:
            with faults.postponed():
                apply_rotary(*parts[1], seqlen_offsets, interleaved=interleaved, inplace=True)

    return _overwrite("qkv", qkv, rotate)


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Rotate k in place, in `(B, S, 2, H, D)`."""

    def rotate(x: Tensor) -> None:
        if x.dim() != 5 or x.shape[2] != 2:
            raise ValueError(f"kv must have shape (batch, length, 2, heads, head_dim), got {tuple(x.shape)}")
        apply_rotary(x[:, :, 0], cos, sin, seqlen_offsets, interleaved=interleaved, inplace=True)

    return _overwrite("kv", kv, rotate)


class RotaryEmbedding(nn.Module):
    """Rotates the first `dim` channels of q and k in place, with tables that grow on demand.

    `scale_base` turns on XPos, which also scales q and k so that scores decay with distance. Subclasses use and replace
    the original's private members, so those keep their names.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", None if scale_base is None else self._compute_scale(device), persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Tensor | None = None
        self._sin_cached: Tensor | None = None
        self._cos_k_cached: Tensor | None = None
        self._sin_k_cached: Tensor | None = None
        self._center: int | None = None  # the position that XPos leaves unscaled
        self._continues = False  # whether the current call may meet keys from earlier ones

    def _pair_fractions(self, device: torch.device | str | None) -> Tensor:
        return torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return (self.base ** self._pair_fractions(device)).reciprocal()

    def _compute_scale(self, device: torch.device | str | None) -> Tensor:
        return (self._pair_fractions(device) + 0.4) / 1.4

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        table = self._cos_cached
        if table is not None and seqlen <= self._seq_len_cached and (table.device, table.dtype) == (device, dtype):
            return
        # Casting the module rounds its buffers, which late positions would magnify. Those are computed again.
        inv_freq, scale = (
            buffer if buffer is None or (buffer.dtype == torch.float32 and not buffer.is_meta) else compute(device)
            for buffer, compute in ((self.inv_freq, self._compute_inv_freq), (self.scale, self._compute_scale))
        )
        assert inv_freq is not None
        with torch.inference_mode(False), torch.no_grad():  # Training may use tables that inference built.
            positions = torch.arange(seqlen, device=device, dtype=torch.float32)[:, None]
            angles = positions * inv_freq.to(positions.device)
            tables = [angles.cos(), angles.sin()]
            if scale is not None and self.scale_base is not None:
                if self._center is None or not self._continues:
                    self._center = seqlen // 2
                decay = scale.to(positions.device) ** ((positions - self._center) / self.scale_base)
                self._cos_k_cached, self._sin_k_cached = ((t / decay).to(dtype) for t in tables)
                tables = [t * decay for t in tables]
            self._cos_cached, self._sin_cached = (t.to(dtype) for t in tables)
        self._seq_len_cached = seqlen

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotate qkv as `apply_rotary_emb_qkv_` does. With kv `(B, S, 2, Hkv, D)`, qkv is only q, and both return.

        The tables grow to `max_seqlen`, and to the last token if `seqlen_offset` is an int.
        """
        check_tensor("qkv", qkv)
        length = 0 if max_seqlen is None else as_int("max_seqlen", max_seqlen)
        if not isinstance(seqlen_offset, Tensor):
            length = max(length, qkv.shape[1] + as_int("seqlen_offset", seqlen_offset))
        elif max_seqlen is None:
            length = self._seq_len_cached
            if not length:
                raise ValueError("a tensor seqlen_offset needs max_seqlen, which says how many positions to prepare")
        self._continues = isinstance(seqlen_offset, Tensor) or seqlen_offset > 0
        self._update_cos_sin_cache(length, device=qkv.device, dtype=qkv.dtype)
        cos, sin = self._cos_cached, self._sin_cached
        assert cos is not None and sin is not None
        cos_k, sin_k = (None, None) if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, cos, sin, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q)
        tables_k = (cos, sin) if cos_k is None or sin_k is None else (cos_k, sin_k)
        kv = apply_rotary_emb_kv_(kv, *tables_k, self.interleaved, seqlen_offset)
        with faults.postponed():
            return apply_rotary_emb(qkv, cos, sin, self.interleaved, True, seqlen_offset), kv
