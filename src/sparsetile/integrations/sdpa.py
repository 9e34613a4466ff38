"""Routes the flash back end of `torch.nn.functional.scaled_dot_product_attention` to sparsetile.

It intercepts the ATen operators behind that back end. In them `is_causal` is aligned bottom-right, as ours is. SDPA's
own rule is top-left, and it keeps that rule by never sending them a causal call with unequal lengths.

PyTorch never gives those operators a mask, or values of another head dim than the keys'. So SDPA's own operator is
intercepted too, before it chooses a back end, and keeps the calls of those two kinds that the Hopper kernels take.

The two libraries draw different dropout masks. So a call with dropout stays with the library that ran its forward pass,
through its backward pass and a checkpoint's recomputation, whatever is active by then.
"""

import functools
from collections import OrderedDict
from typing import Any, NamedTuple

import torch
import torch.nn.attention
from torch import Tensor

import sparsetile
from sparsetile.integrations._flash import attend_used_keys, native_lse, original_lse
from sparsetile.ops.attention.api import attention_backward
from sparsetile.runtime import driver, private
from sparsetile.runtime.checks import is_plain, is_recording, needs_gradient

__all__ = ["activate", "deactivate", "register"]

_NAME = "sparsetile"
"""Its name in `torch.nn.attention.list_flash_attention_impls()`."""

_OUR_STATE_BYTES, _PYTORCH_STATE_BYTES = 32, 48
"""The size of a random state's storage tells who drew it. Compiled graphs assert all its other properties."""

_REMEMBERED_CALLS = 2**16
"""A checkpoint's recomputation is recognised among this many of the latest calls with dropout."""


_SDPA_KEYS = ("AutogradCUDA", "CUDA")
"""Where SDPA's own operator is intercepted. Inference mode skips the first."""

_WIDEST_HEAD = 256


def _laid_out_like(result: Tensor, original: Tensor) -> Tensor:
    """Compiled graphs count on these operators' results having the strides of `empty_like`."""
    return result if result.stride() == original.stride() else torch.empty_like(original).copy_(result)


def _tagged(state: Tensor, storage_bytes: int) -> Tensor:
    tagged = state.new_empty(storage_bytes // 8, dtype=torch.int64)[:2]
    return tagged.copy_(state.view(torch.int64))


def _refuse_unsupported(
    inputs: tuple[Tensor, ...], dropout_p: float, debug_mask: bool, **extras: Tensor | None
) -> None:
    if debug_mask:
        raise ValueError("sparsetile's flash back end does not support return_debug_mask; use sparsetile.dropout_mask")
    for name, extra in extras.items():
        if extra is not None and needs_gradient(*inputs):
            raise ValueError(f"PyTorch does not pass {name} to the backward pass; call this under torch.no_grad()")
        if extra is not None and dropout_p and name != "alibi_slopes":
            raise ValueError(f"dropout_p must be 0 with {name}, got {dropout_p}")


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *positional: Any,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> tuple[Tensor, ...]:
    """`aten::_flash_attention_forward`, in our layouts. Its random state holds our seed and offset."""
    packing, (dropout_p, causal, debug_mask) = positional[:4], positional[4:]
    _refuse_unsupported(
        (q, k, v), dropout_p, debug_mask, seqused_k=seqused_k, block_table=block_table, alibi_slopes=alibi_slopes
    )
    options: dict[str, Any] = {"causal": causal, "scale": scale, "alibi_slopes": alibi_slopes}
    options["window"] = window_size_left, window_size_right
    if dropout_p:  # PyTorch's offsets are multiples of 4, so an odd one marks even a copy of the state as ours.
        state = _tagged(sparsetile.dropout_state(q.device) | 1, _OUR_STATE_BYTES)
    else:
        state = q.new_empty(2, dtype=torch.int64)
    with torch.no_grad(), private.without_autocast():
        if seqused_k is not None or block_table is not None:
            out, lse = attend_used_keys(q, k, v, packing, block_table, seqused_k, **options)
        else:
            options.update(dropout=dropout_p, seed_offset=state, return_lse=True)
            dense = packing[0] is None
            function: Any = sparsetile.attention if dense else sparsetile.attention_varlen
            out, lse = function(q, k, v, *(() if dense else packing), **options)
    unused = q.new_empty((), dtype=torch.uint64)
    return _laid_out_like(out, q), original_lse(lse), state.view(torch.uint64), unused, q.new_empty(0)


def _backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *positional: Any,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> tuple[Tensor, ...]:
    """`aten::_flash_attention_backward`."""
    packing, (dropout_p, causal, state, _) = positional[:4], positional[4:]
    with private.without_autocast():
        gradients = attention_backward(
            grad_out,
            q,
            k,
            v,
            out,
            native_lse(lse),
            packing=None if packing[0] is None else packing,
            causal=causal,
            window=(window_size_left, window_size_right),
            scale=scale,
            dropout=dropout_p,
            seed_offset=state.view(torch.int64) if dropout_p else None,
        )
    return tuple(map(_laid_out_like, gradients, (q, k, v)))


def _swap_heads_and_tokens(*tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(1, 2) for tensor in tensors]


def _sdpa_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    """`aten::_scaled_dot_product_flash_attention`, whose tensors are `(B, H, S, D)`."""
    packing = None, None, q.shape[2], k.shape[2]
    q, k, v = _swap_heads_and_tokens(q, k, v)
    out, lse, *rest = _forward(q, k, v, *packing, dropout_p, is_causal, return_debug_mask, scale=scale)
    return out.transpose(1, 2), lse, *packing, *rest


def _sdpa_backward(*positional: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    """`aten::_scaled_dot_product_flash_attention_backward`: grad_out, q, k, v and out, then as `_backward`."""
    grad_out, q, k, v, out = _swap_heads_and_tokens(*positional[:5])
    return tuple(_swap_heads_and_tokens(*_backward(grad_out, q, k, v, out, *positional[5:], scale=scale)))


class _Sdpa(NamedTuple):
    """The arguments of `aten::scaled_dot_product_attention`."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    def is_beyond_flash(self) -> bool:
        """Whether Hopper's kernels take a call that flash refuses. PyTorch keeps invalid calls, and words their errors.

        It keeps traced ones too: its cache of compiled graphs would hand our operators to programs that lack them.
        """
        q, k, v, mask = self[:4]
        if not is_plain(q, k, v, mask) or any(x.is_nested or x.dim() != 4 for x in (q, k, v)):
            return False
        if (mask is None and k.shape[3] == v.shape[3]) or not torch.backends.cuda.flash_sdp_enabled():
            return False
        (batch, heads, queries, dim), (_, kv_heads, keys, _) = q.shape, k.shape
        return (
            q.dtype in (torch.float16, torch.bfloat16)
            and all(x.dtype == q.dtype and x.device == q.device and x.numel() for x in (q, k, v))
            and k.shape == (batch, kv_heads, keys, dim)
            and v.shape[:3] == k.shape[:3]
            and (heads == kv_heads or (self.enable_gqa and heads % kv_heads == 0))
            and all(size <= _WIDEST_HEAD and size % 8 == 0 for size in (dim, v.shape[3]))
            and 0 <= self.dropout_p < 1
            and (not self.is_causal or (mask is None and queries == keys))
            and (mask is None or _is_mask_for(mask, q, keys))
            and not driver.off_hopper(q)
        )

    def attend(self) -> Tensor:
        q, k, v = _swap_heads_and_tokens(*self[:3])
        out: Tensor = sparsetile.attention(
            q, k, v, bias=self.attn_mask, dropout=self.dropout_p, causal=self.is_causal, scale=self.scale
        ).transpose(1, 2)
        return out.contiguous() if self.query.is_contiguous() else out


def _is_mask_for(mask: Tensor, q: Tensor, keys: int) -> bool:
    if mask.is_nested or mask.device != q.device or mask.dtype not in (torch.bool, torch.float32, q.dtype):
        return False
    sizes = zip(reversed(mask.shape), reversed((*q.shape[:3], keys)), strict=False)
    return 2 <= mask.dim() <= 4 and all(got in (1, size) for got, size in sizes)


def _is_routable(q: Tensor) -> bool:
    """PyTorch has no CPU kernels for these operators, so that device costs nothing. It unpacks nested tensors first."""
    return (q.is_cuda or q.is_cpu) and not q.is_nested


class _Router:
    """Sends each call to sparsetile or on to PyTorch.

    It sits at the dispatcher's BackendSelect key, which leaves the device's key to PyTorch and other implementations.
    Once it has run a call with dropout, it stays there after `remove`, for that call's backward pass.
    """

    def __init__(self) -> None:
        self._active = self._has_dropped = False
        self._library: torch.library.Library | None = None
        self._was_ours: OrderedDict[int, bool] = OrderedDict()  # by a hash of the generator's state before the call

    def activate(self) -> "_Router":
        if self._library is None:
            self._library = torch.library.Library("aten", "IMPL")
            # Each is given the position of dropout_p, and a forward pass that of the random state in its results.
            for name, route in {
                "_flash_attention_forward": functools.partial(self._route_forward, _forward, 7, 2),
                "_scaled_dot_product_flash_attention": functools.partial(self._route_forward, _sdpa_forward, 3, 6),
                "_flash_attention_backward": functools.partial(self._route_backward, _backward),
                "_scaled_dot_product_flash_attention_backward": functools.partial(self._route_backward, _sdpa_backward),
            }.items():
                kernel = functools.partial(route, getattr(torch.ops.aten, name).default)
                self._library.impl(name, kernel, "BackendSelect", with_keyset=True)
            for key in _SDPA_KEYS:
                self._library.impl("scaled_dot_product_attention", self._route_sdpa, key)
        self._active = True
        return self

    def remove(self) -> None:
        self._active = False
        if self._library is not None and not self._has_dropped:
            private.unregister(self._library)
            self._library = None

    def _takes_dropout(self, q: Tensor) -> bool:
        """A checkpoint restores the generator before it recomputes, so that state identifies the first run."""
        if is_recording(q):
            return self._active
        generator = torch.default_generator if q.is_cpu else torch.cuda.default_generators[q.device.index]
        draw = hash((q.device, generator.get_state().numpy().tobytes()))
        if private.in_backward_pass():
            return self._was_ours.get(draw, self._active and self._has_dropped)
        self._was_ours[draw] = self._active
        self._was_ours.move_to_end(draw)
        if len(self._was_ours) > _REMEMBERED_CALLS:
            self._was_ours.popitem(last=False)
        return self._active

    def _drew(self, state: Tensor) -> bool:
        storage_bytes = state.untyped_storage().nbytes()
        if not self._has_dropped or storage_bytes in (_OUR_STATE_BYTES, _PYTORCH_STATE_BYTES):
            return self._has_dropped and storage_bytes == _OUR_STATE_BYTES
        # Offloading has copied the state, or it is older than the router. Reading it waits for the GPU.
        return self._active if is_recording(state) else bool(state.view(torch.int64)[1] & 1)

    @private.never_compiled
    def _route_sdpa(self, *args: Any, **kwargs: Any) -> Any:
        call = _Sdpa(*args, **kwargs)
        if call.is_beyond_flash() and (self._takes_dropout(call.query) if call.dropout_p else self._active):
            self._has_dropped |= call.dropout_p > 0
            return call.attend()
        return private.run_composite(torch.ops.aten.scaled_dot_product_attention.default, *args, **kwargs)

    def _route_forward(
        self, ours: Any, dropout_at: int, state_at: int, operator: Any, keys: Any, *args: Any, **kwargs: Any
    ) -> Any:
        drops = len(args) > dropout_at and args[dropout_at] > 0
        routable = _is_routable(args[0])
        if routable and (self._takes_dropout(args[0]) if drops else self._active):
            self._has_dropped |= drops
            return ours(*args, **kwargs)
        results = list(operator.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args, **kwargs))
        if routable and drops and results[state_at].shape == (2,):
            results[state_at] = _tagged(results[state_at], _PYTORCH_STATE_BYTES).view(torch.uint64)
        return tuple(results)

    def _route_backward(self, ours: Any, operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        dropout_p, _, state = args[10:13]
        if _is_routable(args[1]) and (self._drew(state) if dropout_p else self._active):
            return ours(*args, **kwargs)
        return operator.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args, **kwargs)


_router = _Router()


def register() -> None:
    """Offer "sparsetile" to `torch.nn.attention.activate_flash_attention_impl`, without activating it."""
    torch.nn.attention.register_flash_attention_impl(_NAME, register_fn=_router.activate)


def activate() -> None:
    """Run SDPA's flash back end, and on Hopper its masked calls, on sparsetile, in every thread, until `deactivate`."""
    register()
    torch.nn.attention.activate_flash_attention_impl(_NAME)


def deactivate() -> None:
    """Give the flash back end back to PyTorch, if sparsetile has it. Earlier calls may still run backward."""
    if torch.nn.attention.current_flash_attention_impl() == _NAME:
        torch.nn.attention.restore_flash_attention_impl()
