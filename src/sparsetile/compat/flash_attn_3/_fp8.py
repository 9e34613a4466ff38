"""fp8 tensors, which run in bf16. Only a KV cache stays as it is.

bf16 holds every fp8 value. The keys' descale goes into the queries and the values' into the result, so sequences with
different descales may share pages. A cache's descales that all sequences share go to the kernel instead.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsetile.compat._attend import sequence_of_each_token
from sparsetile.ops.attention.arguments import check_heads
from sparsetile.runtime.tensors import FLOATS, check_tensor

FP8 = torch.float8_e4m3fn


def widened(name: str, tensor: Tensor) -> Tensor:
    check_tensor(name, tensor, (FP8,))
    return tensor.to(torch.bfloat16)


class Descales(NamedTuple):
    """Each is `(B, Hkv)`, or None for ones."""

    q: Tensor | None
    k: Tensor | None
    v: Tensor | None

    def check(self, q: Tensor, k: Tensor, cu_seqlens_q: Tensor | None) -> None:
        for name, descale in zip(("q_descale", "k_descale", "v_descale"), self, strict=True):
            if descale is None:
                continue
            if q.dtype != FP8:  # The original ignores it then, so applying it and dropping it could both be wrong.
                raise ValueError(f"{name} is for {FP8} inputs, but q is {q.dtype}; pass None")
            check_tensor(name, descale, FLOATS, q.device)
            check_heads(q.shape[-2], k.shape[-2])
            shape = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1, k.shape[-2]
            if descale.shape != shape:
                raise ValueError(f"{name} must have shape (batch, KV heads) = {shape}, got {tuple(descale.shape)}")

    def shared_by_batch(self) -> tuple["Descales", dict[str, Tensor]]:
        """Takes out those of k and v that have one row in memory, as keywords of `attention_with_cache`."""
        scales = {
            name: descale[0].float()
            for name, descale in (("k_scale", self.k), ("v_scale", self.v))
            if descale is not None and descale.shape[0] and (descale.shape[0] == 1 or descale.stride(0) == 0)
        }
        rest = Descales(self.q, None if "k_scale" in scales else self.k, None if "v_scale" in scales else self.v)
        return rest, scales

    def queries(self, q: Tensor, cu_seqlens_q: Tensor | None) -> Tensor:
        return _scaled(q, cu_seqlens_q, self.q, self.k)

    def result(self, out: Tensor, cu_seqlens_q: Tensor | None) -> Tensor:
        return _scaled(out, cu_seqlens_q, self.v)


def _scaled(x: Tensor, cu_seqlens: Tensor | None, *descales: Tensor | None) -> Tensor:
    """x has the queries' tokens and heads. It is multiplied in fp32, and rounded once."""
    given = [descale.float() for descale in descales if descale is not None]
    if given:
        factors = given[0] if len(given) == 1 else given[0] * given[1]
        factors = factors[:, None] if cu_seqlens is None else factors[sequence_of_each_token(cu_seqlens, x.shape[0])]
        x = (x.unflatten(-2, (factors.shape[-1], -1)) * factors[..., None, None]).flatten(-3, -2)
    return x.to(torch.bfloat16)
