"""Turns sparse decoding on and off."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

import sparsetile
from sparsetile.integrations._setting import device_of
from sparsetile.integrations.transformers.sparse import LayerSetting, causal_layers, chain_of, choose_layers
from sparsetile.integrations.transformers.steps import DECODERS, Decoder, look_at_cache


class SparseDecoding(LayerSetting):
    """What `sparse_decoding` returns. Its densities are shares of the sequences' own blocks, in the sparse calls."""

    def __init__(self, model: nn.Module, modules: dict[int, nn.Module], decoders: dict[int, Decoder]) -> None:
        super().__init__(model, DECODERS, modules, decoders, ())
        for index in decoders:
            parameters = inspect.signature(modules[index].forward).parameters.values()
            if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
                self._hooks.append(modules[index].register_forward_pre_hook(look_at_cache, with_kwargs=True))


def sparse_decoding(
    model: nn.Module,
    *,
    top_k: int = 40,
    share: float = 0.5,
    block_size: int = 64,
    local_tokens: int = 128,
    layers: Iterable[int] | None = None,
) -> SparseDecoding:
    """Switch the model to sparsetile's attention, and let its decoding steps read only some blocks of the KV cache.

    Args:
        model: A transformers model, perhaps wrapped by peft or `torch.compile`.
        top_k: With `share`, `block_size` and `local_tokens`, as for `sparsetile.select_decoding_blocks`.
        layers: The layers to make sparse; negative numbers count from the end. The default is all.
    """
    selection: dict[str, Any] = {"top_k": top_k, "share": share, "block_size": block_size, "local_tokens": local_tokens}
    empty, lengths = torch.empty(0, 1, 1, 8, device="cpu"), torch.empty(0, dtype=torch.int32, device="cpu")
    with sparsetile.use_backend("torch"):  # It refuses bad arguments now, and not in the first step.
        sparsetile.select_decoding_blocks(empty, empty, sparsetile.summarize_keys(empty), lengths, **selection)
    inner = chain_of(model)[-1]
    modules, decoders = causal_layers(inner), {}
    for index in choose_layers(inner, modules, layers):
        earlier = getattr(modules[index], DECODERS, None)
        decoders[index] = Decoder(selection, earlier[-1].period if earlier else object(), device_of(modules[index]))
    return SparseDecoding(inner, modules, decoders)
