"""What a model passes to its layers in place of a mask of token pairs. It is made once for each forward pass."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import masking_utils

from sparsetile.integrations.transformers.architectures import needs_mask_tensors, takes_bool_masks
from sparsetile.integrations.transformers.closures import MaskFunction
from sparsetile.integrations.transformers.dynamo import trace_inversion
from sparsetile.integrations.transformers.functions import Request, are_runs, mask_of
from sparsetile.integrations.transformers.rules import Rule, recognise
from sparsetile.integrations.transformers.visibility import DECODED_TOKENS, Visibility, arrange, kept_pairs
from sparsetile.runtime.private import tree_map_only, version_of


class LazyMask:
    """Stands for the `(B, 1, queries, slots)` tensor that the model's default attention would get.

    Most models only hand it on, and that tensor is never built. One that indexes it or computes with it gets the
    tensor: bool as for SDPA, or additive as for eager attention.
    """

    ndim = 4  # `generate` hands a finished mask back to the model, which leaves it alone unless this is 2.

    def __init__(self, visibility: Visibility, dtype: torch.dtype, device: torch.device) -> None:
        self.visibility, self.dtype, self.device = visibility, dtype, device
        self._tensor: Tensor | None = None
        self._built_at = -1  # the tensor's version before the model could write to it

    @property
    def shape(self) -> torch.Size:
        seen = self.visibility
        return torch.Size((seen.batch, 1, seen.queries, seen.slots))

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def contiguous(self) -> "LazyMask":
        return self

    def to(self, *targets: Any, **keywords: Any) -> "LazyMask | Tensor":
        """It stays lazy as it moves between the devices of a model that is spread over several."""
        sample = torch.empty(0, dtype=self.dtype, device=self.device).to(*targets, **keywords)
        if self.was_edited() or sample.dtype.is_floating_point != self.dtype.is_floating_point:
            return self.as_tensor().to(*targets, **keywords)
        return LazyMask(
            tree_map_only(Tensor, lambda x: x.to(sample.device), self.visibility), sample.dtype, sample.device
        )

    def as_tensor(self) -> Tensor:
        if self._tensor is None and torch.compiler.is_compiling():
            self._tensor = self._build()
        elif self._tensor is None:
            with torch.inference_mode(False):  # An inference tensor has no version.
                self._tensor = self._build()
            self._built_at = version_of(self._tensor)
        return self._tensor

    def was_built(self) -> bool:
        return self._tensor is not None

    def was_edited(self) -> bool:
        """Whether the model may have written to the tensor, so that `visibility` no longer describes it."""
        return self._tensor is not None and (
            torch.compiler.is_compiling() or version_of(self._tensor) != self._built_at
        )

    def _build(self) -> Tensor:
        tensor = torch.full(self.shape, not self.dtype.is_floating_point, dtype=self.dtype, device=self.device)
        if (kept := kept_pairs(self.visibility, self.device)) is None:
            return tensor
        return tensor.masked_fill_(~kept, torch.finfo(self.dtype).min if self.dtype.is_floating_point else 0)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        _: Any,
        arguments: tuple[Any, ...] = (),
        keywords: dict[str, Any] | None = None,
    ) -> Any:
        arguments, named = tree_map_only(cls, cls.as_tensor, (arguments, keywords or {}))
        return function(*arguments, **named)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"an attention mask has no attribute {name!r}")
        return getattr(self.as_tensor(), name)


def _as_on_tensor(name: str) -> Callable[..., Any]:
    return lambda mask, *others: getattr(mask.as_tensor(), name)(*others)


# Python looks operators up on the class, past `__getattr__`.
for _name in (
    *("getitem", "setitem", "len", "iter", "bool", "invert", "neg", "eq", "ne", "lt", "le", "gt", "ge"),
    *(side + name for side in ("", "r", "i") for name in ("add", "sub", "mul", "truediv", "and", "or", "xor")),
):
    setattr(LazyMask, f"__{_name}__", _as_on_tensor(f"__{_name}__"))
trace_inversion(LazyMask)


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | LazyMask | None = None,
    device: torch.device | str = "cpu",
    **options: Any,
) -> LazyMask | Tensor | None:
    """The entry in `AttentionMaskInterface`."""
    if isinstance(attention_mask, LazyMask):
        return attention_mask
    config_class = type(options.get("config"))
    is_bool, is_own = takes_bool_masks(config_class), bool(options.get("use_vmap"))
    rule = recognise(mask_function)
    diagonal = q_offset - kv_offset  # A new tensor, if it is one: the cache is about to advance its own.
    # transformers forbids skipping a mask with overlays, in a static cache's steps, and if the model reads it.
    causal = "allow_is_bidirectional_skip" not in options if rule is None else rule.causal
    may_skip = options.get("allow_is_causal_skip" if causal else "allow_is_bidirectional_skip", True)
    static = not may_skip and q_length == 1
    is_plain = rule is not None and rule.sequences is None and not is_own
    if (
        needs_mask_tensors(config_class)
        or (attention_mask is not None and attention_mask.ndim != 2)
        or (not may_skip and not static and is_plain and torch.compiler.is_compiling())
    ):
        rule = None
    elif rule is None or not _fits(rule, q_length, kv_length, diagonal, is_own):
        request = Request(batch_size, q_length, kv_length, q_offset, kv_offset, attention_mask, is_own, device)
        # The tensor of a decoding step is small, and takes the host less time.
        pairs = mask_of(mask_function, request) if q_length > DECODED_TOKENS else None
        rule = None if pairs is None else Rule(pairs=pairs)
    if rule is None:
        sizes: tuple[int, int, int, Any, int] = batch_size, q_length, kv_length, q_offset, kv_offset
        options["allow_is_causal_skip"] = False
        build = masking_utils.sdpa_mask if is_bool else masking_utils.eager_mask
        return build(*sizes, mask_function, attention_mask, device=device, **options)
    if rule.reach is not None and rule.reach >= kv_length - 1:
        rule = Rule(rule.causal, None, rule.sequences)
    real = attention_mask
    if real is not None and (kv_offset or real.shape != (batch_size, kv_length)):
        real = F.pad(real[:, kv_offset:], (0, kv_length + kv_offset - real.shape[1])).expand(batch_size, -1)
    seen = arrange(Visibility(rule, batch_size, q_length, kv_length, diagonal, real), static, device)
    if may_skip and seen.real is None and rule.sequences is None and rule.pairs is None and not rule.has_diagonal:
        return None
    return LazyMask(seen, torch.bool if is_bool else options.get("dtype", torch.float32), torch.device(device))


def _fits(rule: Rule, queries: int, slots: int, diagonal: int | Tensor, is_own: bool) -> bool:
    """The kernels put the last query on the last key. Only a causal rule allows cutting off the keys after it."""
    if is_own and rule.sequences is not None and not are_runs(rule.sequences):
        return False
    if rule.sequences is not None or (rule.reach is not None and not rule.causal):
        return not isinstance(diagonal, Tensor) and diagonal == 0 and queries == slots
    return not rule.causal or isinstance(diagonal, Tensor) or 0 <= diagonal <= slots - queries
