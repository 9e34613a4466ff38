"""What one layer keeps during sparse prefill, when it stays exact, and how much that came to."""

import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import sparsetile
from sparsetile.integrations._local import local_runs, longest_local_run
from sparsetile.integrations._precision import TRAINING, Precision
from sparsetile.integrations._setting import Tally
from sparsetile.integrations.transformers.architectures import logger
from sparsetile.integrations.transformers.rules import Rule
from sparsetile.integrations.transformers.visibility import DECODED_TOKENS
from sparsetile.ops.attention.mask_building import editing

ATTRIBUTE = "_sparsetile_patterns"
"""Of an attention module: the patterns of its settings, oldest first. The last one applies."""

PRECISIONS = "_sparsetile_precisions"
"""The same for `set_precision`."""

Packing = tuple[Tensor, Tensor, int, int]
"""`cu_seqlens_q`, `cu_seqlens_k`, `max_seqlen_q` and `max_seqlen_k`."""

DECODING = f"they have at most {DECODED_TOKENS} new tokens"
SHORT = "no sequence has min_tokens keys"
BIASED = "they need a bias"
MASKED = "the mask has chunks, a prefix or another pattern of its own"
WINDOWED = "the layer has a sliding window"
BIDIRECTIONAL = "the mask is not causal"
OVERRIDDEN = "sparse_prefill has a precision of its own"


class ForwardPass:
    """What the hooks on a model know of a pass. A pass that goes around them may be a scoring one."""

    def __init__(self) -> None:
        self.lookahead = False


class _Thread(threading.local):
    def __init__(self) -> None:
        self.forward_pass = ForwardPass()  # torch.compile misses a write to the thread's own attributes.


this_thread = _Thread()


def settings_of(module: nn.Module | None, name: str) -> Any:
    """A layer's stack of settings, or None. In eager code, a module's `getattr` takes long to find nothing."""
    return getattr(module, name, None) if module is None or torch.compiler.is_compiling() else vars(module).get(name)


def pattern_for(module: nn.Module, q: Tensor, keys: int, rule: Rule | str) -> "Pattern | None":
    """The pattern to run this call, or None after counting why it is exact. A `rule` may be that reason."""
    patterns = settings_of(module, ATTRIBUTE)
    if patterns is None:
        return None
    pattern: Pattern = patterns[-1]
    if module.training and not pattern.trains:
        reason = TRAINING
    elif q.shape[1] <= DECODED_TOKENS:
        reason = DECODING
    elif keys < pattern.min_tokens:
        reason = SHORT
    elif isinstance(rule, str) or rule.pairs is not None:
        reason = rule if isinstance(rule, str) else MASKED
        if not torch.compiler.is_compiling():
            logger.warning_once(f"sparse prefill was skipped in some calls, because {reason}")
    elif not rule.causal:
        reason = BIDIRECTIONAL
    elif rule.reach is not None:
        reason = WINDOWED
    else:
        if module.training:  # Checkpointing runs the layer again outside the pass, and both runs must choose alike.
            this_thread.forward_pass.lookahead = False
        return pattern
    pattern.tally.add_exact(reason, q)
    return None


def with_precision(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], pattern: "Pattern | None" = None
) -> dict[str, Any]:
    """A call's keywords with the precision of its sparse pattern, or else of its layer."""
    settings = settings_of(module, PRECISIONS)
    if pattern is not None and pattern.precision is not None:
        if settings is not None:
            settings[-1].tally.add_exact(OVERRIDDEN, q)
        return pattern.precision.apply(module, q, k, v, options)
    if settings is None:
        return options
    setting: Precision = settings[-1]
    if setting.name == "int8" and q.shape[1] <= DECODED_TOKENS:
        setting.tally.add_exact(DECODING, q)
        return options
    return setting.apply(module, q, k, v, options)


class Rows(NamedTuple):
    """For each sequence, and each of its blocks of queries."""

    is_sparse: Tensor  # (B, 1): whether the sequence would be sparse if it were alone
    nearby: Tensor  # (B, rows): the first block with local tokens
    visible: Tensor  # (B, rows): how many blocks the row sees


class Pattern:
    """Its tensors start on the layer's device, and follow the queries if those are elsewhere."""

    def __init__(self, block_size: tuple[int, int], min_tokens: int, local: int, device: torch.device) -> None:
        self.block_size, self.min_tokens = block_size, min_tokens
        self.local = local  # every query sees this many latest tokens, its own included
        self.tally = Tally((TRAINING, DECODING, SHORT, BIASED, MASKED, WINDOWED, BIDIRECTIONAL), device)
        self.replaced: list[tuple[Any, str | None]] = []  # configurations, each with the implementation that it had
        self.precision: Precision | None = None
        self.trains = False  # whether it applies in training mode too

    def attend(self, q: Tensor, k: Tensor, v: Tensor, packing: Packing | None, options: dict[str, Any]) -> Tensor:
        """Stands for a causal call of `attention`, or with `packing` of `attention_varlen`."""
        rows = self._rows(q, k, packing)
        out, kept = self._attend(q, k, v, packing, options, rows)
        visible = (rows.visible * rows.is_sparse).sum() * q.shape[-2]
        self.tally.add_sparse((kept * rows.is_sparse[:, 0]).sum(), visible, rows.is_sparse.any(), SHORT)
        return out

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, packing: Packing | None, options: dict[str, Any], rows: Rows
    ) -> tuple[Tensor, Tensor]:
        """The result, and the number of blocks that each sparse sequence kept."""
        raise NotImplementedError

    def _rows(self, q: Tensor, k: Tensor, packing: Packing | None) -> Rows:
        if packing is None:
            longest = q.shape[1]
            queries, keys = (torch.full((len(q), 1), x.shape[1], device=q.device) for x in (q, k))
        else:
            longest, queries, keys = packing[2], packing[0].diff()[:, None], packing[1].diff()[:, None]
        is_sparse = (keys >= self.min_tokens) & (queries > DECODED_TOKENS)
        return Rows(is_sparse, *local_runs(queries, keys, longest, self.block_size, self.local))


def call_attention(q: Tensor, k: Tensor, v: Tensor, packing: Packing | None, **options: Any) -> Tensor:
    if packing is None:
        return sparsetile.attention(q, k, v, **options)
    return sparsetile.attention_varlen(q, k, v, *packing, **options)


class Selected(Pattern):
    """The blocks that `select_blocks` finds heaviest, and those that hold the latest tokens."""

    def __init__(
        self, block_size: tuple[int, int], min_tokens: int, local: int, device: torch.device, selection: dict[str, Any]
    ) -> None:
        super().__init__(block_size, min_tokens, local, device)
        self.selection = dict(selection)
        if isinstance(shares := selection.get("top_p"), (list, tuple)):  # Numbers would take a launch for each head.
            self.selection["top_p"] = torch.tensor(shares, dtype=torch.float32, device=device)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, packing: Packing | None, options: dict[str, Any], rows: Rows
    ) -> tuple[Tensor, Tensor]:
        out, kept = self._select_and_attend(q, k, v, packing, options, rows)
        return out, kept.sum(1)

    def _select_and_attend(
        self, q: Tensor, k: Tensor, v: Tensor, packing: Packing | None, options: dict[str, Any], rows: Rows
    ) -> tuple[Tensor, Tensor]:
        """The result, and the number of blocks that each sequence's heads kept."""
        if isinstance(shares := self.selection.get("top_p"), Tensor) and shares.device != q.device:
            self.selection["top_p"] = shares.to(q.device)
        names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
        lengths: dict[str, Any] = {} if packing is None else dict(zip(names, packing, strict=True))
        lookahead = this_thread.forward_pass.lookahead
        mask = sparsetile.select_blocks(
            q, k, causal=True, scale=options["scale"], lookahead=lookahead, **self.selection, **lengths
        ).parts
        # A sequence that stays exact keeps every block from its first.
        first = torch.where(rows.is_sparse, rows.nearby if self.local > 1 else rows.visible, 0)
        local_blocks = longest_local_run(self.block_size, self.local) if self.local > 1 else 0
        mask = editing.with_runs(mask, first, rows.visible, min(local_blocks, mask.shape[3]))
        exact = None
        if mask.listed and packing is not None:  # Lists have no room for that, so those sequences get their own call.
            mask = editing.of_chosen(mask, rows.is_sparse)
            exact = call_attention(q, k, v, _only(~rows.is_sparse[:, 0], packing), **options)
        out = call_attention(q, k, v, packing, **options, block_mask=sparsetile.BlockMask.of(mask))
        return out if exact is None else out + exact, editing.kept_blocks(mask)


class Streaming(Pattern):
    """Some heads see the first and the latest tokens only."""

    def __init__(
        self, block_size: tuple[int, int], min_tokens: int, local: int, device: torch.device, sinks: int, heads: Tensor
    ) -> None:
        super().__init__(block_size, min_tokens, local, device)
        self.sinks, self.lefts = sinks, torch.where(heads, local - 1, -1).int().to(device)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, packing: Packing | None, options: dict[str, Any], rows: Rows
    ) -> tuple[Tensor, Tensor]:
        if self.lefts.device != q.device:
            self.lefts = self.lefts.to(q.device)
        block_k = self.block_size[1]
        between = rows.nearby - (self.sinks + block_k - 1) // block_k
        skipped = torch.where(rows.visible > 0, between.clamp(min=0), 0).sum(1) * (self.lefts >= 0).sum()
        kept = rows.visible.sum(1) * q.shape[-2] - skipped
        streaming = {**options, "window": (self.lefts, None), "sink_tokens": self.sinks}
        # Without earlier keys, a sequence that stays exact is a short one, which the window may cover whole.
        if packing is None or (len(q) == len(k) and self.min_tokens <= self.sinks + self.local + 1):
            return call_attention(q, k, v, packing, **streaming), kept
        sparse = call_attention(q, k, v, _only(rows.is_sparse[:, 0], packing), **streaming)
        return sparse + call_attention(q, k, v, _only(~rows.is_sparse[:, 0], packing), **options), kept


def _only(chosen: Tensor, packing: Packing) -> Packing:
    """A packing in which the other sequences give zeros: their queries have no keys, and their keys no queries."""
    starts_q, starts_k, longest_q, longest_k = packing
    middles = torch.where(chosen, starts_k[1:], starts_k[:-1])
    doubled_k = torch.cat((starts_k[:1], torch.stack((middles, starts_k[1:]), 1).flatten()))
    return starts_q[:, None].expand(-1, 2).flatten()[1:], doubled_k, longest_q, longest_k
