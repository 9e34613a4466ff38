"""Views of a layer's cache, which vLLM holds as `(pages, Hkv, page size, row)`. A row is K, then V.

For sparse decoding vLLM is asked for longer rows, so that it budgets for the summaries of the keys and copies them with
their page. Each head's part of a page is then contiguous, and holds rows of the usual length, and the summaries last.
"""

from typing import Any, NamedTuple

from torch import Tensor

from sparsetile.ops.attention.cache_format import FP8
from sparsetile.ops.attention.summaries.call import CLASSES, SPAN, summary_shape


class Pages(NamedTuple):
    k: Tensor
    v: Tensor
    scales: dict[str, Any]  # as keywords; only an fp8 cache has them
    summaries: Tensor | None


def summarized_row(head_size: int, head_size_v: int) -> int:
    """The values in a row that has room for its token's share of a summary, rounded up to keep pages aligned."""
    return head_size + head_size_v + 4 * -(-(head_size + CLASSES) // (4 * SPAN))


def view_pages(layer: Any, cache: Tensor, summarized: bool) -> Pages:
    """`layer` has the head sizes and the scales of vLLM's `Attention`."""
    scales, sizes = {}, (layer.head_size, layer.head_size_v)
    if cache.element_size() == 1:  # vLLM keeps fp8 as bytes.
        cache, scales = cache.view(FP8), {"k_scale": layer._k_scale, "v_scale": layer._v_scale}
    if not summarized:
        k, v = cache.transpose(1, 2).split_with_sizes(sizes, 3)
        return Pages(k, v, scales, None)
    pages, heads, tokens, _ = cache.shape
    flat, row = cache.view(pages, heads, tokens * summarized_row(*sizes)), sum(sizes)
    k, v = flat[..., : tokens * row].unflatten(2, (tokens, row)).transpose(1, 2).split_with_sizes(sizes, 3)
    _, groups, _, width = summary_shape(k)
    summaries = flat.narrow(2, tokens * row, groups * width).unflatten(2, (groups, width)).transpose(1, 2)
    return Pages(k, v, scales, summaries)
