"""The FlashAttention-3 that vLLM serves with. Only its compiled library is loaded, which spares importing vLLM."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsetile.bench.results import one_line
from sparsetile.bench.runner import NotApplicableError
from sparsetile.bench.serving.batches import PAGE, Batch
from sparsetile.ops.attention.cache_format import FP8

NAME = "vLLM FA3"
_MODULE = "_vllm_fa3_C"


def _library() -> str | Path | None:
    if alone := find_spec(_MODULE):
        return alone.origin
    vllm = find_spec("vllm")
    folders = (vllm.submodule_search_locations or ()) if vllm else ()
    return next((path for folder in folders for path in Path(folder).glob(f"vllm_flash_attn/{_MODULE}*.so")), None)


def why_absent(device: torch.device) -> str | None:
    """Loads the library, or says why it cannot run."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) != (9, 0):
        return "needs a Hopper GPU"
    if hasattr(getattr(torch.ops, _MODULE), "fwd"):
        return None
    if (library := _library()) is None:
        return "is not installed (pip install vllm)"
    try:
        torch.ops.load_library(str(library))
    except OSError as error:
        return f"cannot be loaded: {one_line(error.__cause__ or error)}"
    return None


def _bound(name: str, given: dict[str, Any]) -> Callable[[], Any]:
    """The operator with those of the arguments that it takes. Its others have no defaults, and get None."""
    operator = getattr(getattr(torch.ops, _MODULE), name).default
    return partial(operator, *(given.get(argument.name) for argument in operator._schema.arguments))


def build(batch: Batch) -> Callable[[], Tensor]:
    """Its schedule is worked out beforehand, as vLLM does once for all layers. Beside an fp8 cache, so is q's cast."""
    case, q = batch.case, batch.q.to(batch.k.dtype)
    if q.dtype == torch.float32:
        raise NotApplicableError("has no kernel for float32")
    scale = torch.ones(len(case.requests), case.kv_heads, device=q.device) if q.dtype == FP8 else None
    given: dict[str, Any] = {
        **{"q": q, "k": batch.k, "v": batch.v, "q_descale": scale, "k_descale": scale, "v_descale": scale},
        **{"cu_seqlens_q": batch.starts, "seqused_k": batch.lengths, "page_table": batch.table, "page_size": PAGE},
        **{"batch_size": len(case.requests), "max_seqlen_q": case.most_queries, "max_seqlen_k": case.most_keys},
        **{"num_heads": case.heads, "num_heads_k": case.kv_heads, "headdim": case.head_dim, "headdim_v": case.head_dim},
        **{"qkv_dtype": q.dtype, "softmax_scale": case.head_dim**-0.5, "softcap": 0.0, "has_softcap": False},
        **{"is_causal": True, "window_size_left": -1, "window_size_right": -1, "is_rotary_interleaved": True},
        **{"max_seqlen_k_new": 0, "num_splits": 0, "sm_margin": 0, "cp_world_size": 1, "cp_rank": 0},
    }
    forward = _bound("fwd", given | {"scheduler_metadata": _bound("get_scheduler_metadata", given)()})
    return lambda: forward()[0]
