"""One layer's attention on vLLM's tensors. It needs no vLLM, so tests can replay an engine's batches through it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import sparsetile
from sparsetile.integrations.vllm.batch import Batch, Kind, Run
from sparsetile.integrations.vllm.pages import Pages, view_pages
from sparsetile.integrations.vllm.settings import Prefill, Settings
from sparsetile.ops.attention.block_mask import BlockMask
from sparsetile.ops.attention.cache_format import FP8
from sparsetile.ops.attention.mask_building import editing

HEADROOM = 16
"""A checkpoint's `k_scale` fits the largest key before the rotation, which may raise it by the root of the head dim."""


class Rotation(NamedTuple):
    queries: Tensor
    keys: Tensor  # the same, divided by `headroom`
    headroom: int


class LayerAttention:
    """The two methods of vLLM's `AttentionImpl` that a step calls."""

    def __init__(
        self,
        settings: Settings,
        scale: float,
        alibi_slopes: Sequence[float] | Tensor | None = None,
        sliding_window: int | None = None,
        logits_soft_cap: float | None = None,
        sinks: Tensor | None = None,
        writer: Any = None,
    ) -> None:
        """`writer` is the earlier layer whose cache this one reads, if it has none of its own."""
        self._writer = writer
        self._settings, self.scale, self._slopes = settings, float(scale), alibi_slopes
        self._summarized = settings.sparse_decoding is not None
        self._may_be_sparse = sliding_window is None and alibi_slopes is None  # Choosing knows of neither.
        self._options: dict[str, Any] = {"causal": True, "softcap": logits_soft_cap or None}
        self._options["window"] = None if sliding_window is None else (sliding_window - 1, 0)
        self._options["sink_logits"] = sinks  # The model's own parameter, which is loaded later.
        self._rotation: Rotation | None = None

    def do_kv_cache_update(self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
        """`key` and `value` may have more rows than `slots`, as padding. While vLLM profiles, there is no cache."""
        if not kv_cache.numel():
            return
        pages = view_pages(layer, kv_cache, self._summarized)
        key, rotation = key[: len(slots)], self._rotation_for(key, pages)
        key = key if rotation is None else key @ rotation.keys
        sparsetile.write_cache(pages.k, pages.v, key, value[: len(slots)], slots, **pages.scales)
        if pages.summaries is not None and self._may_be_sparse:
            sparsetile.update_summaries(pages.summaries, pages.k, slots)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: Batch | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        """The cache already holds `key` and `value`. While vLLM profiles, there is no batch."""
        if output_scale is not None or output_block_scale is not None:
            raise ValueError("SPARSETILE cannot quantise its output; turn off the compiler's pass fuse_attn_quant")
        if self._slopes is not None and "alibi_slopes" not in self._options:
            self._options["alibi_slopes"] = torch.as_tensor(self._slopes, dtype=torch.float32, device=query.device)
        if attn_metadata is None:
            return output.zero_()
        pages = view_pages(layer if self._writer is None else self._writer, kv_cache, self._summarized)
        rotation = self._rotation_for(query, pages)
        scale = self.scale if rotation is None else self.scale * rotation.headroom
        for run in attn_metadata.runs:
            q = query[run.tokens] if rotation is None else query[run.tokens] @ rotation.queries
            sparsetile.attention_with_cache(
                q,
                pages.k,
                pages.v,
                run.lengths,
                block_table=run.table,
                cu_seqlens_q=run.starts,
                max_seqlen_q=run.longest,
                out=output[run.tokens],
                block_mask=self._choose(q, pages, run, scale) if self._may_be_sparse else None,
                precision=run.precision,
                scale=scale,
                **pages.scales,
                **self._options,
            )
        return output

    def _rotation_for(self, x: Tensor, pages: Pages) -> Rotation | None:
        """vLLM runs a step eagerly before it captures one, so it is never made inside a CUDA graph."""
        if not self._settings.rotate_keys or pages.k.dtype != FP8:
            return None
        if self._rotation is None:
            matrix = sparsetile.key_rotation(x.shape[2]).to(x)
            headroom = 1 if (pages.scales["k_scale"] == 1).all() else HEADROOM  # vLLM's default of 1 is no tight fit.
            self._rotation = Rotation(matrix, matrix / headroom, headroom)
        return self._rotation

    def _choose(self, q: Tensor, pages: Pages, run: Run, scale: float) -> BlockMask | None:
        prefill, decoding = self._settings.sparse_prefill, self._settings.sparse_decoding
        if run.kind is Kind.SPARSE_CHUNK and prefill is not None:
            return _prefill_mask(q, pages, run, prefill, scale)
        if run.kind is Kind.STEP and decoding is not None and pages.summaries is not None:
            steps = q[: len(run.lengths), None]  # Each request has one token, and padding comes last.
            return sparsetile.select_decoding_blocks(
                steps, pages.k, pages.summaries, run.lengths, block_table=run.table, **decoding
            )
        return None


def _prefill_mask(q: Tensor, pages: Pages, run: Run, prefill: Prefill, scale: float) -> BlockMask:
    """The heaviest blocks, and those that hold each query's latest tokens."""
    mask = sparsetile.select_blocks(
        q,
        pages.k,
        causal=True,
        scale=scale,
        cache_seqlens=run.lengths,
        block_table=run.table,
        cu_seqlens_q=run.starts,
        max_seqlen_q=run.longest,
        k_scale=pages.scales.get("k_scale"),
        **prefill.selection,
    )
    return BlockMask.of(editing.with_runs(mask.parts, *run.local_blocks)) if run.local_blocks else mask
