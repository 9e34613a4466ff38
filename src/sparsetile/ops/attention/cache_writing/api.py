"""The function that writes to a KV cache. docs/guides/decoding.md gives each argument's meaning."""

from torch import Tensor

from sparsetile.ops.attention.cache_format import cast_for, scale_fields
from sparsetile.ops.attention.cache_writing.operation import WRITE_CACHE
from sparsetile.runtime import private
from sparsetile.runtime.backends import forced_backend


def write_cache(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    *,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
) -> None:
    """Write k `(tokens, Hkv, D)` and v `(tokens, Hkv, Dv)` into the caches, in place. No gradient passes through it.

    Args:
        k_cache: `(pages, page_size, Hkv, D)`, with any strides, in k's dtype or in `float8_e4m3fn`.
        v_cache: The same with `Dv`.
        slots: `(tokens,)` ints: `page * page_size + offset` for each token, or -1 to skip it. No two may be the same.
        k_scale: An fp8 cache stores `k / k_scale`, saturated. A number, or fp32 `()` or `(Hkv,)`. The default is 1.
        v_scale: Likewise.
    """
    if private.is_any_autocast_enabled():
        k, v = cast_for(k_cache, k, v)
    (k_scales, k_number), (v_scales, v_number) = scale_fields(k_scale), scale_fields(v_scale)
    WRITE_CACHE((k_cache, v_cache, k, v, slots, k_scales, v_scales, k_number, v_number, forced_backend()))
