"""What transformers' model classes say about themselves. Its attention and mask functions see only a configuration."""

import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.utils import logging

NAME = "sparsetile"

logger: Any = logging.get_logger("transformers.sparsetile")

_check_implementation = PreTrainedModel.get_correct_attn_implementation


def choose_implementation(model: PreTrainedModel, requested_attention: str | None, is_init_check: bool = False) -> str:
    """Stands in for `PreTrainedModel.get_correct_attn_implementation`, which accepts a registered name for any model.

    A model with its own attention code keeps its default, as `set_attn_implementation` would have it.
    """
    if requested_attention != NAME:
        return _check_implementation(model, requested_attention, is_init_check)
    # A user's subclass may have no source for transformers to inspect, so the library's class answers for it.
    shipped: Any = next((c for c in type(model).__mro__ if c.__module__.startswith("transformers.models.")), None)
    if hasattr(shipped, "_can_set_attn_implementation"):
        if not shipped._can_set_attn_implementation():
            kept = _check_implementation(model, None, is_init_check)
            logger.warning_once(
                f"{shipped.__name__} has its own attention code, which stays on {kept} and not on {NAME}"
            )
            return kept
        for name, layers in vars(sys.modules[shipped.__module__]).items():
            if name.endswith("_ATTENTION_CLASSES"):  # Some of its layers are looked up by the implementation's name.
                layers.setdefault(NAME, layers.get("sdpa", layers["eager"]))
    return NAME


def _descendants(base: Any) -> Iterator[Any]:
    for child in base.__subclasses__():
        yield child
        yield from _descendants(child)


@functools.cache
def _models_of(config_class: type) -> tuple[Any, ...]:
    """The model classes that take this configuration, or else the nearest base of it that some take."""
    models = list(_descendants(PreTrainedModel))
    for base in config_class.__mro__:
        if found := tuple(model for model in models if model.config_class is base):
            return found
    return ()


@functools.cache
def _takes_bool_masks(config_class: type) -> bool:
    return any(model._supports_sdpa and model._can_set_attn_implementation() for model in _models_of(config_class))


@torch.compiler.assume_constant_result
def takes_bool_masks(config_class: type) -> bool:
    """Whether SDPA is the model's default. Code that computes with a mask is best tested on its default's kind."""
    return _takes_bool_masks(config_class)


@torch.compiler.assume_constant_result
def needs_mask_tensors(config_class: type) -> bool:
    """DeepSeek-V4 extends its mask over its compressed keys, but in transformers 5.17 only if it is a `Tensor`."""
    return getattr(config_class, "model_type", None) == "deepseek_v4"


@torch.compiler.assume_constant_result
def hides_its_picks(config_class: type) -> bool:
    """In transformers 5.17, these models' indexers ignore a collator's bounds, and pass on a mask and no `indices`."""
    return getattr(config_class, "model_type", None) in ("glm5_next_text", "qwen4_exp_text")


@torch.compiler.assume_constant_result
def knows_its_causality(layer_class: type, config_class: type, is_decoder: bool) -> bool:
    """Whether a layer's `is_causal` holds when it gets no mask. Eager attention never reads it, so transformers has
    wrong ones in towers, in encoders that run on nothing else, and in layers that say they are no decoder's."""
    if not layer_class.__module__.startswith("transformers.models."):
        return True
    generates = any(model.can_generate() for model in _models_of(config_class))
    return is_decoder and reads_text(config_class) and (generates or _takes_bool_masks(config_class))


@torch.compiler.assume_constant_result
def reads_text(config_class: type) -> bool:
    """False for the configuration of a vision or audio tower."""
    models = _models_of(config_class)
    return hasattr(config_class, "vocab_size") and any(model.main_input_name == "input_ids" for model in models)
