"""One layer's sparse decoding step, and the summaries that it keeps on that layer of the KV cache.

transformers tells nobody when it reorders, crops or resets a cache. So summaries count as current only while the cache
still holds the very tensor that they were made from, unchanged. Otherwise they are made anew from the keys.
"""

import weakref
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache

import sparsetile
from sparsetile.integrations._precision import TRAINING
from sparsetile.integrations._setting import Tally
from sparsetile.integrations.transformers.patterns import BIASED, BIDIRECTIONAL, WINDOWED, pattern_for, with_precision
from sparsetile.integrations.transformers.visibility import DECODED_TOKENS, Spans, Visibility
from sparsetile.ops.attention.mask_building import editing
from sparsetile.ops.attention.summaries.call import summary_shape
from sparsetile.runtime import private
from sparsetile.runtime.checks import needs_gradient

DECODERS = "_sparsetile_decoders"
"""Of an attention module: the decoders of its settings, oldest first. The last one applies."""

_KEYWORD = "sparsetile_cache"  # by which the hook on a layer reaches its attention function
_RECORD = "_sparsetile_summaries"  # of a layer of the cache

PROMPT = f"they have more than {DECODED_TOKENS} new tokens"
FITS = "every sequence keeps all of its blocks"
UNCACHED = "the keys are not those of a dynamic or static cache"
HOLES = "the mask has holes or a pattern of its own"


def _version(keys: Tensor) -> int:
    return 0 if keys.is_inference() else private.version_of(keys)


class _Record:
    """A copied or pickled cache gets None in its place."""

    def __init__(self, summaries: Tensor, keys: Tensor, period: object) -> None:
        self.summaries, self.keys, self.version, self.period = summaries, weakref.ref(keys), _version(keys), period

    def describes(self, keys: Tensor, period: object) -> bool:
        """Compiled code cannot read a version."""
        same = self.keys() is keys and self.period is period
        return same and (torch.compiler.is_compiling() or self.version == _version(keys))

    def __reduce__(self) -> tuple[Any, ...]:
        return {}.get, (None,)


class _Before(NamedTuple):
    """What the hook found before the layer wrote its new keys."""

    cache: Any
    is_current: bool


def _layer_of(cache: Any, module: Any) -> Any:
    layers = getattr(cache, "layers", ())
    return layers[module.layer_idx] if module.layer_idx < len(layers) else None


def look_at_cache(module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, Any]:
    """A hook before an attention module."""
    caches = [value for value in (*arguments, *keywords.values()) if isinstance(value, Cache)]
    cache = caches[0] if caches else None
    layer = _layer_of(cache, module)
    record = getattr(layer, _RECORD, None)
    is_current = record is not None and record.describes(layer.keys, getattr(module, DECODERS)[-1].period)
    return arguments, {**keywords, _KEYWORD: _Before(cache, is_current)}


class Decoder:
    def __init__(self, selection: dict[str, Any], period: object, device: torch.device) -> None:
        self.selection = selection
        self.period = period  # stands for a time in which the layer was never without a decoder
        self.tally = Tally((TRAINING, PROMPT, FITS, UNCACHED, HOLES, BIASED, WINDOWED, BIDIRECTIONAL), device)
        self.replaced: list[tuple[Any, str | None]] = []  # configurations, each with the implementation that it had

    def attend(
        self,
        module: nn.Module,
        q: Tensor,
        key: Tensor,
        v: Tensor,
        seen: Visibility | None,
        extras: dict[str, Any],
        options: dict[str, Any],
    ) -> Tensor | None:
        """None, after counting why, where the call is exact. `key` is as transformers gave it, `(B, Hkv, S, D)`.

        `seen` is None for a call that needs a bias.
        """
        cache, is_current = extras.get(_KEYWORD, (None, False))
        layer, k = _layer_of(cache, module), key.transpose(1, 2)
        reason = self._reason(module, q, k, v, seen, options) if getattr(layer, "keys", None) is key else UNCACHED
        if reason is not None or seen is None:
            self.tally.add_exact(reason or BIASED, q)
            if reason == PROMPT and layer.is_compileable:  # The steps that follow may be compiled, and can keep none.
                self._keep(layer, self._summarize(layer, k))
            elif getattr(layer, _RECORD, None) is not None:
                setattr(layer, _RECORD, None)
            return None
        starts, ends = seen.spans or Spans(None, torch.full((len(q),), seen.diagonal + seen.queries, device=q.device))  # type: ignore[arg-type]
        if is_current:
            summaries = getattr(layer, _RECORD).summaries
            if more := summary_shape(k)[1] - summaries.shape[1]:
                summaries = F.pad(summaries, (0, 0, 0, 0, 0, more))
            sparsetile.update_summaries(summaries, k, cache_seqlens=ends, new_tokens=seen.queries)
        else:
            summaries = self._summarize(layer, k)
        self._keep(layer, summaries)
        mask = sparsetile.select_decoding_blocks(q, k, summaries, ends, cache_starts=starts, **self.selection)
        self._count(mask, ends if starts is None else ends - starts)
        pattern_for(module, q, seen.slots, seen.rule)
        options = with_precision(module, q, k, v, {**options, "causal": True, "block_mask": mask})
        return sparsetile.attention_with_cache(q, k, v, ends, cache_starts=starts, **options)

    def _reason(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, seen: Visibility | None, options: dict[str, Any]
    ) -> str | None:
        if module.training or "dropout" in options or needs_gradient(q, k, v, options["sink_logits"]):
            return TRAINING
        if seen is None:
            return BIASED
        if not seen.rule.causal:
            return BIDIRECTIONAL
        if seen.rule.reach is not None:
            return WINDOWED
        if seen.queries > DECODED_TOKENS:
            return PROMPT
        if seen.masks is not None or seen.texts is not None:
            return HOLES
        return FITS if seen.slots <= self.selection["top_k"] * self.selection["block_size"] else None

    def _summarize(self, layer: Any, k: Tensor) -> Tensor:
        """A static cache's summaries keep their address, which a CUDA graph may hold."""
        summaries, record = sparsetile.summarize_keys(k), getattr(layer, _RECORD, None)
        if record is not None and record.summaries.shape == summaries.shape and record.keys() is layer.keys:
            return record.summaries.copy_(summaries)
        if layer.is_compileable and not torch.compiler.is_compiling():
            with torch.inference_mode(False):
                summaries = summaries.clone()
            private.mark_static(summaries)
        return summaries

    def _keep(self, layer: Any, summaries: Tensor) -> None:
        """Compiled code only writes to the summaries that it finds."""
        if not torch.compiler.is_compiling():
            setattr(layer, _RECORD, _Record(summaries, layer.keys, self.period))

    def _count(self, mask: sparsetile.BlockMask, lengths: Tensor) -> None:
        size, kept = mask.block_size[1], editing.kept_blocks(mask.parts).sum()
        visible = ((lengths + (size - 1)) // size).sum() * mask.shape[1]
        is_sparse = kept < visible
        self.tally.add_sparse(kept * is_sparse, visible * is_sparse, is_sparse, FITS)
