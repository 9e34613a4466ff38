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


def no_peaks(down: Tensor) -> Peaks:
    experts, hidden, intermediate = down.shape
    return Peaks(*(down.new_zeros(experts, size, dtype=torch.float32) for size in (hidden, intermediate)))


def _observe(peaks: Peaks, x: Tensor, ids: Tensor, gate_up: Tensor, activation: str) -> list[int]:
    """Raise the peaks by one batch, and return the experts that it reached."""
    reached = ids[(ids >= 0) & (ids < len(gate_up))].unique().tolist()
    for expert in reached:
        weight = gate_up[expert].float()
        for tokens in (ids == expert).any(1).nonzero()[:, 0].split(_TOKENS_A_STEP):
            rows = x[tokens].float()
            gate, up = (rows @ weight.T).chunk(2, -1)
            for peak, values in zip(peaks, (rows, ACTIVATIONS[activation](gate) * up), strict=True):
                peak[expert] = peak[expert].maximum(values.abs().amax(0))
    return reached


def measure_peaks(batches: Iterable[tuple[Tensor, Tensor]], gate_up: Tensor, down: Tensor, activation: str) -> Peaks:
    """Runs the float experts on each batch `(x, topk_ids)`, and warns of those that no token reached."""
    peaks, missed, device = no_peaks(down), set(range(len(down))), down.device
    for number, batch in enumerate(batches):
        if not isinstance(batch, (tuple, list)) or len(batch) != 2:
            raise TypeError(
                f"calibration must yield pairs (x, topk_ids), as [(x, topk_ids)] does; got {type(batch).__name__}"
            )
        x, ids = batch
        check_routed(x, ids, down.shape[1])
        with torch.autocast(device.type, enabled=False):
            missed -= set(_observe(peaks, x.to(device), ids.to(device), gate_up, activation))
        if not all(peak.isfinite().all() for peak in peaks):
            raise ValueError(f"calibration batch {number} gives an expert NaN or infinite activations")
    if missed:
        names = f"expert{'s' if len(missed) > 1 else ''} {', '.join(map(str, sorted(missed)))}"
        warnings.warn(f"calibration sent no token to {names}; such experts are left unsmoothed", stacklevel=3)
    return peaks


def fill_projection(projection: Projection, weights: Tensor, peaks: Tensor, alpha: float) -> None:
    """Moves SmoothQuant's factor from each input channel into the weights, and quantises each output channel."""
    for expert, (weight, peak) in enumerate(zip(weights, peaks, strict=True)):
        weight_peak = weight.abs().amax(0).float()
        factor = peak**alpha / weight_peak ** (1 - alpha)
        known = (peak > 0) & (weight_peak > 0) & factor.isfinite() & factor.reciprocal().isfinite()
        # Among smoothed channels, a factor of 1 could make an outlier of one that happened to be silent.
        factor = torch.where(known, factor, factor[known].median() if known.any() else 1.0)
        projection.weight[expert], projection.scale[expert] = quantize_rows(weight * factor, projection.weight.dtype)
        projection.smooth[expert] = 1 / factor
