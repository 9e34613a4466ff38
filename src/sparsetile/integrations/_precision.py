"""Which of a layer's calls run in the precision that a setting asks for."""

from typing import Any

import torch
from torch import Tensor, nn

from sparsetile.integrations._setting import Tally
from sparsetile.ops.attention.arguments import check_precision
from sparsetile.ops.attention.int8 import is_per_key
from sparsetile.runtime.checks import needs_gradient

NOT_GIVEN = "no precision was given"
TRAINING = "the model is training"
GRADIENTS = "they record gradients"
BIASED = "they need a bias that differs between heads or queries"


class Precision:
    """One layer's precision. Calls that "int8" cannot run keep the model's own, and are counted with the reason."""

    def __init__(self, name: str | None, device: torch.device, more_reasons: tuple[str, ...] = ()) -> None:
        self.name = None if name is None else check_precision("precision", name)
        self.tally = Tally((Tally.IN_PRECISION, NOT_GIVEN, TRAINING, GRADIENTS, BIASED, *more_reasons), device)
        self.replaced: list[tuple[Any, str | None]] = []  # transformers' configurations, each with its implementation

    def apply(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> dict[str, Any]:
        """Counts a call of attention, and returns its keywords: `options`, and the precision if it applies."""
        reason = self._obstacle(layer, q, k, v, options)
        self.tally.add_exact(reason or Tally.IN_PRECISION, q)
        return options if reason else {**options, "precision": self.name}

    def _obstacle(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> str | None:
        if self.name != "int8":
            return NOT_GIVEN if self.name is None else None
        if layer.training or options.get("dropout"):  # Reentrant checkpointing trains without gradients at first.
            return TRAINING
        bias = options.get("bias")
        if needs_gradient(q, k, v, bias, options.get("sink_logits")):
            return GRADIENTS
        return None if bias is None or is_per_key(bias[(None,) * (4 - bias.ndim)]) else BIASED
