"""Random choices of experts."""

import torch
from torch import Tensor


def check_topk(topk: int, experts: int) -> None:
    if topk > experts:
        raise ValueError(f"--topk {topk} needs at least as many experts, got --experts {experts}")


def route(tokens: int, experts: int, topk: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Distinct experts for each token, as int32, and weights that add up to 1."""
    logits, ids = torch.randn(tokens, experts, generator=generator, device=generator.device).topk(topk)
    return ids.int(), logits.softmax(1)
