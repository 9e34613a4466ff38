"""From float weights and sample tokens to smoothed 8-bit weights."""

import warnings
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from sparsetile.ops.moe.call import Projection, check_routed
from sparsetile.ops.moe.torch import quantize_rows
from sparsetile.runtime.numerics import ACTIVATIONS

_TOKENS_A_STEP = 4096


class Peaks(NamedTuple):
    """The largest magnitude that entered each channel of each expert's projections, or 0 if nothing did."""

    gate_up: Tensor  # (experts, hidden)
    down: Tensor  # (experts, intermediate)


class Observer:
    """Keeps the peaks of a layer's batches, and none of their tokens. Between batches they lie in the CPU's memory.

    The layer's experts are those with the ids from `first_expert` on.
    """

    def __init__(self, experts: int, hidden: int, intermediate: int, activation: str, first_expert: int = 0) -> None:
        self.activation, self.first_expert = activation, first_expert
        sizes = hidden, intermediate
        self.peaks = Peaks(*(torch.zeros(experts, size, dtype=torch.float32, device="cpu") for size in sizes))
        self._missed, self._batches = set(range(experts)), 0
        self._spoilt_by: int | None = None

    def observe(self, x: Tensor, topk_ids: Tensor, gate_up: Tensor) -> None:
        """Runs the float experts on one batch."""
        check_routed(x, topk_ids, gate_up.shape[2])
        device = gate_up.device
        x, ids = x.to(device), topk_ids.to(device) - self.first_expert
        peaks = Peaks(*(peak.to(device) for peak in self.peaks))
        reached = ids[(ids >= 0) & (ids < len(gate_up))].unique().tolist()
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            for expert in reached:
                weight = gate_up[expert].float()
                for tokens in (ids == expert).any(1).nonzero()[:, 0].split(_TOKENS_A_STEP):
                    rows = x[tokens].float()
                    gate, up = (rows @ weight.T).chunk(2, -1)
                    for peak, values in zip(peaks, (rows, ACTIVATIONS[self.activation](gate) * up), strict=True):
                        peak[expert] = peak[expert].maximum(values.abs().amax(0))
        if self._spoilt_by is None and not all(peak.isfinite().all() for peak in peaks):
            self._spoilt_by = self._batches
        self.peaks = Peaks(*(peak.cpu() for peak in peaks))
        self._missed -= set(reached)
        self._batches += 1

    def observe_all(self, batches: Iterable[tuple[Tensor, Tensor]], gate_up: Tensor) -> None:
        for batch in batches:
            if not isinstance(batch, (tuple, list)) or len(batch) != 2:
                raise TypeError(
                    f"calibration must yield pairs (x, topk_ids), as [(x, topk_ids)] does; got {type(batch).__name__}"
                )
            self.observe(*batch, gate_up)
            self.check()

    def check(self) -> None:
        if self._spoilt_by is not None:
            raise ValueError(f"calibration batch {self._spoilt_by} gives an expert NaN or infinite activations")

    def warn_of_missed(self, layer: str = "") -> None:
        """The warning names the caller of this method's caller."""
        if missed := [str(self.first_expert + expert) for expert in sorted(self._missed)]:
            names = f"expert{'s' if len(missed) > 1 else ''} {', '.join(missed)}{layer and f' of {layer}'}"
            warnings.warn(f"calibration sent no token to {names}; such experts are left unsmoothed", stacklevel=3)


def fill_projection(projection: Projection, weights: Tensor, peaks: Tensor, alpha: float) -> None:
    """Moves SmoothQuant's factor from each input channel into the weights, and quantises each output channel."""
    for expert, (weight, peak) in enumerate(zip(weights, peaks.to(weights.device), strict=True)):
        weight_peak = weight.abs().amax(0).float()
        factor = peak**alpha / weight_peak ** (1 - alpha)
        known = (peak > 0) & (weight_peak > 0) & factor.isfinite() & factor.reciprocal().isfinite()
        # Among smoothed channels, a factor of 1 could make an outlier of one that happened to be silent.
        factor = torch.where(known, factor, factor[known].median() if known.any() else 1.0)
        projection.weight[expert], projection.scale[expert] = quantize_rows(weight * factor, projection.weight.dtype)
        projection.smooth[expert] = 1 / factor
