"""Symmetric quantisation with one scale for each row."""

import torch
from torch import Tensor

from sparsetile.runtime.numerics import LARGEST


def quantize_rows(matrix: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`(q, scales)` with `matrix` close to `q * scales[:, None]`. Zeros stay zeros, and a zero row has scale 0."""
    wide, largest = matrix.float(), LARGEST[dtype]
    scales = wide.abs().amax(1) / largest if matrix.shape[1] else wide.new_zeros(len(wide))
    scaled = (wide / scales.masked_fill(scales == 0, 1.0)[:, None]).clamp_(-largest, largest)
    return (scaled.round_() if dtype == torch.int8 else scaled).to(dtype), scales
