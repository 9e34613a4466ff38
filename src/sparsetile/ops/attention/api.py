"""The attention functions. docs/guides/attention.md gives each argument's meaning."""

import inspect
import typing
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from sparsetile.ops.attention import arguments, int8, operation
from sparsetile.ops.attention.arguments import UNBOUNDED, Window
from sparsetile.ops.attention.block_mask import BlockMask
from sparsetile.ops.attention.cache_format import cast_for, scale_fields
from sparsetile.ops.attention.call import OPTIONS, Call, Gradients
from sparsetile.ops.attention.dropout import call_state
from sparsetile.runtime import private
from sparsetile.runtime.backends import forced_backend
from sparsetile.runtime.checks import autocast
from sparsetile.runtime.scalars import check_int
from sparsetile.runtime.tensors import check_tensor

F = TypeVar("F", bound=Callable[..., Any])

Packing = tuple[Tensor, Tensor, int, int]
"""`cu_seqlens_q`, `cu_seqlens_k`, `max_seqlen_q` and `max_seqlen_k`."""

_DEFAULTS = tuple(Call._field_defaults.values())
_POSITIONS = {name: at for at, name in enumerate(Call._fields)}
_RIGHT, _BACKEND, _MAY_USE_INT8, _PRECISION, _DETERMINISTIC = (
    _POSITIONS[name] for name in ("right", "backend", "may_use_int8", "precision", "deterministic")
)
_NOT_WITH_CACHE = ("bias", "dropout", "generator", "seed_offset", "deterministic")


def describe(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    /,
    *,
    block_mask: BlockMask | None = None,
    causal: bool = False,
    window: Window | None = None,
    sink_tokens: int | Tensor = 0,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    sink_logits: Tensor | None = None,
    generator: torch.Generator | None = None,
    seed_offset: Tensor | None = None,
    **fields: Any,
) -> Call:
    """An unchecked `Call`. The keywords here are those that become other fields; the rest are fields as they stand."""
    if not isinstance(q, Tensor):
        check_tensor("q", q)
    if causal is not False and causal is not True:
        causal = arguments.check_causal(causal)
    right = UNBOUNDED
    if window is not None:
        fields["lefts"], fields["left"], right = arguments.window_bounds(window)
    if type(sink_tokens) is not int or sink_tokens:
        fields["sinks"], fields["sink_tokens"] = arguments.sink_counts(sink_tokens)
    if block_mask is not None:
        fields.update(mask_fields(block_mask, causal or right == 0 or _has_one_query(q, fields)))
    if bias is not None:
        fields["bias"] = arguments.bias_planes(bias)
    if alibi_slopes is not None:
        fields["alibi_slopes"] = arguments.slope_rows(alibi_slopes, q)
    if sink_logits is not None:
        fields["sink_logits"] = arguments.sink_scores(sink_logits, q)
    values: list[Any] = [q, k, v, *_DEFAULTS]  # Filling a list takes a fraction of the time of keywords.
    for name, value in fields.items():
        values[_POSITIONS[name]] = value
    values[_RIGHT], values[_BACKEND] = 0 if causal else right, forced_backend()
    precision = arguments.operand_precision(values[_PRECISION], q)
    if values[_PRECISION] is None and precision == "int8":
        precision, values[_MAY_USE_INT8] = arguments.default_precision(q), True
    values[_PRECISION] = precision
    values[_DETERMINISTIC] = bool(values[_DETERMINISTIC]) or torch.are_deterministic_algorithms_enabled()
    call = Call(*values) if is_dynamo_compiling() else tuple.__new__(Call, values)  # It skips binding the arguments.
    if values[_MAY_USE_INT8]:
        call = int8.sparing_training(call)
    if seed_offset is None and type(call.dropout) in (float, int) and call.dropout == 0:
        return call
    call = operation.FORWARD.checked(call)  # A refused call advances no generator.
    return call._replace(seed_offset=call_state(call.dropout, q.device, generator, seed_offset))


def mask_fields(mask: BlockMask, causal: bool) -> dict[str, Any]:
    """`causal` says that the call hides every key after a query's own."""
    if not isinstance(mask, BlockMask):
        raise TypeError(
            f"block_mask must be a sparsetile.BlockMask, got {type(mask).__name__}; "
            "build one with BlockMask.from_dense or BlockMask.from_flex"
        )
    if mask.needs_causal and not causal:
        raise ValueError(
            "block_mask is causal, but whole blocks cannot hide the later keys in a query's own block; "
            "pass causal=True as well"
        )
    block_q, block_k = mask.block_size
    return {"keep": mask.keep, "block_q": block_q, "block_k": block_k, **mask.more}


def _has_one_query(q: Tensor, fields: dict[str, Any]) -> bool:
    return fields["max_seqlen_q"] <= 1 if "max_seqlen_q" in fields else q.dim() == 4 and q.shape[1] <= 1


def _keywords() -> dict[str, inspect.Parameter]:
    """The options of `attention`: the keywords of `describe`, and the scalar options of `Call`."""
    found = {name: p for name, p in inspect.signature(describe).parameters.items() if p.kind is p.KEYWORD_ONLY}
    hints = typing.get_type_hints(Call)
    for name in OPTIONS:
        default = Call._field_defaults[name]
        hint = hints[name] | None if default is None else hints[name]
        found[name] = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=hint)
    return found


_KEYWORDS = _keywords()
_CACHE_KEYWORDS = {name: parameter for name, parameter in _KEYWORDS.items() if name not in _NOT_WITH_CACHE}


def _showing(keywords: dict[str, inspect.Parameter]) -> Callable[[F], F]:
    """Lets `help` and `inspect.signature` show each keyword that a function's `**options` takes."""

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function)
        *leading, return_lse, _ = signature.parameters.values()
        function.__signature__ = signature.replace(parameters=[*leading, *keywords.values(), return_lse])
        return function

    return decorate


def check_keywords(function: str, options: dict[str, Any], keywords: dict[str, Any] = _KEYWORDS) -> None:
    for name in options:
        if name not in keywords:
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")


def _packed(cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int) -> dict[str, Any]:
    if cu_seqlens_q is None:
        check_tensor("cu_seqlens_q", cu_seqlens_q)
    return {
        "cu_seqlens_q": arguments.as_int32(cu_seqlens_q),
        "cu_seqlens_k": arguments.as_int32(cu_seqlens_k),
        "max_seqlen_q": check_int("max_seqlen_q", max_seqlen_q),
        "max_seqlen_k": check_int("max_seqlen_k", max_seqlen_k),
    }


@_showing(_KEYWORDS)
def attention(q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool = False, **options: Any) -> Any:
    """Attention of q `(B, Sq, H, D)` over k `(B, Sk, Hkv, D)` and v `(B, Sk, Hkv, Dv)`.

    Query `i` sits on key `c = i + Sk - Sq`. A query that sees no key gives zeros and a log-sum-exp of `-inf`.

    Args:
        block_mask: The blocks or pairs to keep. It is intersected with `causal` and `window`.
        causal: Keep keys `j <= c`.
        window: `(left, right)` keeps `c - left <= j <= c + right`. None or a negative bound is unbounded. `left` may be
            an int tensor `(H,)`.
        sink_tokens: Keys `j < sink_tokens` are exempt from `left`. An int, or an int tensor `(H,)`.
        scale: Multiplies `q . k`. The default is `D ** -0.5`.
        bias: Broadcasts to `(B, H, Sq, Sk)`. Float is added and receives a gradient; bool keeps where True.
        alibi_slopes: `(H,)` or `(B, H)`. Subtracts `slope * abs(c - j)`.
        softcap: Replaces a score `s` by `softcap * tanh(s / softcap)`, before `bias` and ALiBi.
        sink_logits: `(H,)`: one more logit in each row's denominator. Receives a gradient.
        dropout: The share of probabilities to drop.
        generator: Draws dropout's random state, in place of the device's default generator.
        seed_offset: int64 `(2,)`, from `dropout_state`. Fixes dropout's mask, and no generator advances.
        precision: Operand type of the inner products: "ieee", "tf32", "fp16", "bf16" or, for inference, "int8".
        deterministic: Make all gradients repeat bit for bit.
        return_lse: Also return each row's natural log-sum-exp, in fp32, `(B, H, Sq)`.

    Returns:
        `out (B, Sq, H, Dv)`, or `(out, lse)`.
    """
    check_keywords("attention", options)
    result = operation.FORWARD(describe(*autocast(q, k, v), **options), 2 if return_lse else 1)
    return result if return_lse else result[0]


@_showing(_KEYWORDS)
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """`attention` for sequences packed into q `(total_q, H, D)`, k `(total_k, Hkv, D)` and v `(total_k, Hkv, Dv)`.

    Sequence `b` holds tokens `cu_seqlens[b]` to `cu_seqlens[b + 1]`, and counts positions and blocks from its own first
    token. Tokens outside every sequence give zeros. `max_seqlen_q` and `max_seqlen_k` may be overestimates; they size
    `block_mask` and `bias`. The log-sum-exp is `(H, total_q)`.
    """
    check_keywords("attention_varlen", options)
    packing = _packed(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    result = operation.FORWARD(describe(*autocast(q, k, v), **packing, **options), 2 if return_lse else 1)
    return result if return_lse else result[0]


@_showing(_CACHE_KEYWORDS)
def attention_with_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor,
    *,
    k: Tensor | None = None,
    v: Tensor | None = None,
    block_table: Tensor | None = None,
    cache_rows: Tensor | None = None,
    cache_starts: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """Write k and v into the caches, then attend q `(B, Sq, H, D)` to each sequence's tokens. There is no backward.

    The keywords not listed here mean what they mean for `attention`. `block_mask` is sized by the cache's capacity.

    Args:
        k_cache: `(B, capacity, Hkv, D)`, or `(pages, page_size, Hkv, D)` with `block_table`. Unused slots may hold NaN.
            Its dtype is q's, or `float8_e4m3fn`.
        v_cache: The same with `Dv`.
        cache_seqlens: `(B,)` ints: the tokens already in the cache. The caller advances them.
        k: New keys `(B, new, Hkv, D)`. With packed queries they may be packed in the same way, `(total_q, Hkv, D)`.
        v: New values, likewise.
        block_table: `(B, n)` ints: each sequence's pages, in order. The page size is a multiple of 16.
        cache_rows: `(B,)` ints: the row of a contiguous cache that each sequence uses.
        cache_starts: `(B,)` ints: each sequence's first valid position. `cache_seqlens` includes the padding before it.
        cu_seqlens_q: `(B + 1,)` ints, for packed queries `(total_q, H, D)`.
        max_seqlen_q: At least the longest count of packed queries.
        k_scale: A value in an fp8 cache times its scale is the real one. A number, or fp32 `()` or `(Hkv,)`. The
            default is 1. Appending divides by it, and saturates.
        v_scale: Likewise.
        out: Receives the result, and may have any strides.

    Returns:
        `out`, shaped like q with `Dv`, or `(out, lse)`.
    """
    check_keywords("attention_with_cache", options, _CACHE_KEYWORDS)
    if cache_seqlens is None:
        check_tensor("cache_seqlens", cache_seqlens)
    if (cu_seqlens_q is None) != (max_seqlen_q is None):
        raise ValueError("cu_seqlens_q and max_seqlen_q must be given together")
    if max_seqlen_q is not None:
        options["cu_seqlens_q"] = arguments.as_int32(cu_seqlens_q)
        options["max_seqlen_q"] = check_int("max_seqlen_q", max_seqlen_q)
    if private.is_any_autocast_enabled():
        q, k, v = cast_for(k_cache, q, k, v)
    if k is not None or v is not None:
        options["new_k"], options["new_v"] = k, v
    if block_table is not None or cache_rows is not None or cache_starts is not None:
        options.update(block_table=block_table, cache_rows=cache_rows, cache_starts=cache_starts)
    if k_scale is not None or v_scale is not None:
        options["k_scales"], options["k_scale"] = scale_fields(k_scale)
        options["v_scales"], options["v_scale"] = scale_fields(v_scale)
    if out is not None:
        options["into"] = out
    result = operation.attend_to_cache(describe(q, k_cache, v_cache, cache_seqlens=cache_seqlens, **options))
    return result if return_lse else result[0]


def attention_backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *,
    packing: Packing | None = None,
    grad_lse: Tensor | None = None,
    **options: Any,
) -> Gradients:
    """The backward pass by itself, for the drop-ins. `options` are those of the forward call, with its `seed_offset`.

    `out` and `lse` are used as they are given, so they may belong to more keys than this call's. An empty row's `lse`
    is `-inf`.
    """
    check_keywords("attention_backward", options)
    if options.get("dropout") and options.get("seed_offset") is None:
        raise ValueError("a backward pass with dropout needs the forward pass's seed_offset")
    fields = {} if packing is None else _packed(*packing)
    check_tensor("out", out)
    call = describe(q, k, v, out=out, lse=lse, grad_out=grad_out, grad_lse=grad_lse, **fields, **options)
    return Gradients(*operation.BACKWARD(call))
