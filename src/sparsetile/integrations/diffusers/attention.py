"""One layer's attention, on tensors `(batch, tokens, heads, dim)`: its blocks, its padding and its precision."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import sparsetile
from sparsetile.integrations._precision import GRADIENTS, Precision
from sparsetile.integrations._setting import Tally
from sparsetile.integrations.diffusers import parallel
from sparsetile.integrations.diffusers.layout import Layout, Pattern
from sparsetile.ops.attention.mask_parts import BAD_ROW, keep_as_bytes
from sparsetile.runtime.checks import is_recording

EARLY_STEP = "the timestep is above dense_above"
OWN_ATTENTION = "the processor ran other attention than the dispatcher's"
UNSUPPORTED = "sparsetile does not take their shapes"


class Shares:
    """One module's calibrated `top_p`. The row is picked on the device, so all timesteps share one compiled graph."""

    def __init__(self, table: Sequence[Sequence[float]], device: torch.device) -> None:
        with torch.inference_mode(False):
            self._table = torch.tensor(table, dtype=torch.float32, device=device)

    def of_step(self, step_range: Tensor, q: Tensor) -> Tensor:
        if self._table.device != q.device and not is_recording(q):
            with torch.inference_mode(False):
                self._table = self._table.to(q.device)
        return self._table.to(q.device).index_select(0, step_range)[0]


class Layer:
    """What a setting keeps for one layer. It is dense if it has no `pattern`."""

    def __init__(self, name: str, pattern: Pattern | None, precision: str | None, device: torch.device) -> None:
        self.name, self.pattern = name, pattern
        self.tally = Tally((EARLY_STEP, OWN_ATTENTION), device)
        self.precision = Precision(precision, device, (OWN_ATTENTION, UNSUPPORTED))

    def attend(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], packs: bool, replayed: bool
    ) -> Tensor:
        """`sparsetile.attention` in the layer's precision.

        Args:
            packs: Whether the keys may move up over those that a bool `bias` hides.
            replayed: Whether diffusers will get gradients from its own attention, so that q, k and v show no need.
        """
        bias = options["bias"]
        packs = packs and bias is not None and bias.dtype == torch.bool and bias.shape[1:] == (1, 1, k.shape[1])
        if replayed and self.precision.name == "int8":
            self.precision.tally.add_exact(GRADIENTS, q)
        else:
            options = self.precision.apply(module, q, k, v, options)
        if packs:
            return _without_padding(q, k, v, bias[:, 0, 0], {**options, "bias": None})
        return sparsetile.attention(q, k, v, **options)

    def attend_sparsely(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], packs: bool, layout: Layout
    ) -> Tensor:
        return self.attend(module, q, k, v, {**options, "block_mask": self.blocks(module, q, k, layout)}, packs, False)

    def blocks(self, module: Any, q: Tensor, k: Tensor, layout: Layout) -> sparsetile.BlockMask:
        """For q and k in the layout's order. Selection sees only the picture, so no padding can sway it."""
        assert self.pattern is not None
        keep, selection = (layout.always | ~layout.is_sparse).to(torch.uint8), self.pattern.selection
        if selection is not None:
            shares = module.sparsetile_route.shares
            top_p = selection.get("top_p") if shares is None else shares.of_step(layout.step_range, q)
            if isinstance(top_p, (list, tuple, Tensor)):
                selection = {**selection, "top_p": parallel.own_heads(self.name, top_p, q.shape[2], module.processor)}
            mask = sparsetile.select_blocks(q[:, : layout.picture], k[:, : layout.picture], **selection)
            text = keep.shape[3] - mask.shape[3]
            chosen = nn.functional.pad(keep_as_bytes(mask.parts), (0, text, 0, text))
            keep = torch.maximum(keep, chosen).masked_fill(chosen[..., :1] == BAD_ROW, BAD_ROW)
        kept = (keep == 1).sum()
        self.tally.add_sparse(kept, torch.full_like(kept, keep.numel()), layout.is_sparse, EARLY_STEP)
        return sparsetile.BlockMask(keep, self.pattern.block_size)


def _without_padding(q: Tensor, k: Tensor, v: Tensor, real: Tensor, options: dict[str, Any]) -> Tensor:
    """Packs the keys that are `real (batch or 1, keys)`. Padded queries keep their results, as they do in SDPA.

    A `bias` would do the same, but costs time in every block that it keeps. The lengths never leave the device.
    """
    batch, queries, keys = q.shape[0], q.shape[1], k.shape[1]
    real = real.expand(batch, keys)
    rows = (~real).flatten().to(torch.uint8).argsort(stable=True)
    starts_q = torch.arange(batch + 1, dtype=torch.int32, device=q.device) * queries
    starts_k = nn.functional.pad(real.sum(1).cumsum(0, dtype=torch.int32), (1, 0))
    k, v = (x.flatten(0, 1).index_select(0, rows) for x in (k, v))
    out = sparsetile.attention_varlen(q.flatten(0, 1), k, v, starts_q, starts_k, queries, keys, **options)
    return out.unflatten(0, (batch, queries))
