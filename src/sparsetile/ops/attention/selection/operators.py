"""Registers `select_blocks` with PyTorch, and hands each call to a back end."""

from typing import Any

import torch
from torch import Tensor

from sparsetile.ops.attention.selection import portable, torch_backend
from sparsetile.ops.attention.selection.arguments import check_values
from sparsetile.ops.attention.selection.call import SelectionCall
from sparsetile.runtime.backends import choose_name as choose
from sparsetile.runtime.checks import checks_values, skips_dispatcher
from sparsetile.runtime.registration import register

_REFUSALS = {"portable": portable.unsupported, "torch": lambda call: None}


def select(call: SelectionCall) -> Tensor:
    """The mask's bool tensor."""
    return _run(call) if skips_dispatcher(*call[:5]) else _OPERATOR(*call)


def backend_name(call: SelectionCall) -> str:
    return choose("select_blocks", _REFUSALS, call, call.backend)


def _run(call: SelectionCall) -> Tensor:
    backend = portable if backend_name(call) == "portable" else torch_backend
    if checks_values(call.q):
        check_values(call)
    keep = call.q.new_zeros(call.mask_shape, dtype=torch.bool)
    if keep.numel() and call.longest_q and call.longest_k:
        backend.select(call, keep)
    return keep


def _shape(*fields: Any) -> Tensor:
    call = SelectionCall(*fields)
    return call.q.new_empty(call.mask_shape, dtype=torch.bool)


_OPERATOR = register(
    "select_blocks(Tensor q, Tensor k, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? top_ps, "
    "SymInt max_seqlen_q, SymInt max_seqlen_k, SymInt top_k, float top_p, str method, bool causal, bool lookahead, "
    "int block_q, int block_k, int stride, float scale, str precision, str backend) -> Tensor",
    lambda *fields: _run(SelectionCall(*fields)),
    _shape,
)
