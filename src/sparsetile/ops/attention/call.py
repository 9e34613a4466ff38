"""What the attention back ends receive, and what they must provide."""

from typing import NamedTuple, Protocol

from torch import Tensor

UNBOUNDED = -1
"""A window bound that hides nothing. In `Call.lefts` every negative value but `SINKS_ONLY` means this."""

SINKS_ONLY = -(2**31)
"""An entry of `Call.lefts` for a head with no local window: it acts as the bound `c + 1 <= j`."""

PRECISIONS = ("ieee", "tf32", "fp16", "bf16")


class Call(NamedTuple):
    """One validated attention call. The fields are the registered operator's arguments, in order.

    Query `i` of a sequence sits on key `c = i + keys - queries`. It sees key `j` when the block mask keeps their
    blocks, `j <= c + right`, and `j >= c - left` or `j < sink_tokens`.

    Every tensor is on q's device. q, k, v and bias have any strides. No back end is called without queries or keys.
    """

    q: Tensor  # (B, Sq, H, D), or (total_q, H, D) when packed
    k: Tensor  # (B, Sk, Hkv, D), or (total_k, Hkv, D)
    v: Tensor  # (B, Sk, Hkv, Dv), or (total_k, Hkv, Dv)
    bias: Tensor | None  # float or bool, 4-D; each size is that of (B, H, max_seqlen_q, max_seqlen_k) or 1
    sink_logits: Tensor | None  # (H,) fp32 (float64 with float64 inputs), contiguous
    alibi_slopes: Tensor | None  # (B or 1, H), typed as sink_logits, contiguous
    cu_seqlens_q: Tensor | None  # (B + 1,) int32, contiguous; None unless packed. Unchecked on a GPU: clamp them
    cu_seqlens_k: Tensor | None
    keep: Tensor | None  # bool (B or 1, H or 1, rows, cols); any batch and head strides, each plane contiguous
    lefts: Tensor | None  # (H,) int32, contiguous; replaces `left`
    sinks: Tensor | None  # (H,) int32, contiguous; replaces `sink_tokens`
    seed_offset: Tensor | None  # (2,) int64, contiguous; None exactly when dropout is 0
    max_seqlen_q: int  # Sq unless packed; then possibly an overestimate, even one above total_q
    max_seqlen_k: int
    block_q: int  # of `keep`: 16, 32 or a multiple of 64; 0 without it
    block_k: int
    left: int  # UNBOUNDED, or 0 to 2**29
    right: int  # likewise; causal is 0
    sink_tokens: int  # 0 to 2**29
    scale: float  # any finite number, 0 and negative ones too
    softcap: float  # 0 is off
    dropout: float  # in [0, 1)
    precision: str  # one of PRECISIONS
    deterministic: bool
    backend: str  # the back end that the user forced, or "" for the fastest

    @property
    def packed(self) -> bool:
        return self.cu_seqlens_q is not None

    @property
    def batch(self) -> int:
        return self.q.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.q.shape[:-1], self.v.shape[-1])

    @property
    def lse_shape(self) -> tuple[int, ...]:
        shape = self.q.shape
        return (shape[1], shape[0]) if self.packed else (shape[0], shape[2], shape[1])


TENSOR_FIELDS = Call._fields.index("max_seqlen_q")
"""This many of the fields, the first ones, hold tensors."""


class Gradients(NamedTuple):
    """Contiguous tensors, with the shapes and dtypes of the inputs."""

    q: Tensor
    k: Tensor
    v: Tensor
    delta: Tensor  # sum(grad_out * out) - grad_lse for each row, shaped and typed as lse; gives sink_logits' gradient
    bias: Tensor | None = None


class Backend(Protocol):
    """A module that runs attention."""

    def unsupported(self, call: Call) -> str | None:
        """The feature that stops this back end, worded to follow "does not support", or None."""

    def forward(self, call: Call) -> tuple[Tensor, Tensor]:
        """Contiguous out, in q's dtype, and lse, in fp32 (float64 for float64 inputs)."""

    def backward(
        self, call: Call, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None, bias_grad: bool
    ) -> Gradients:
        """out, lse and grad_lse are contiguous; grad_out has any strides, 0 among them."""
