"""The timing helpers, which this library shares with FlashAttention-2."""

from sparsetile.compat.flash_attn.utils.benchmark import (
    benchmark_all,
    benchmark_backward,
    benchmark_combined,
    benchmark_forward,
    benchmark_fwd_bwd,
)

__all__ = ["benchmark_all", "benchmark_backward", "benchmark_combined", "benchmark_forward", "benchmark_fwd_bwd"]
