"""Calibration batches, as calls of a model."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    real: Tensor | None
    """`(batch, tokens)`, False for padding. None if there is none."""

    def tokens_of(self, x: Tensor) -> Tensor:
        """A layer's input as `(tokens, columns)`, without the padding if it is laid out as the mask is."""
        rows = x.reshape(-1, x.shape[-1])
        if self.real is not None and x.shape[:-1] in (self.real.shape, (self.real.numel(),)):
            return rows[self.real.flatten().to(x.device)]
        return rows


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Modes are restored by name, so a module that is swapped in meanwhile gets that of the one that it replaced."""
    modes = {name: module.training for name, module in model.named_modules()}
    try:
        model.eval()
        yield
    finally:
        for name, training in modes.items():
            model.get_submodule(name).training = training


def _real_tokens(mask: Any) -> Tensor | None:
    """A float mask marks padding if it holds zeros and ones. Any other is added to the scores."""
    if not isinstance(mask, Tensor) or mask.dim() != 2 or mask.all():
        return None
    if mask.is_floating_point() and mask.unique().tolist() != [0, 1]:
        return None
    return mask != 0


def _with_batch_dimension(inputs: Any) -> Any:
    """For a transformers model, which takes token ids as `(batch, tokens)` only."""
    if not isinstance(inputs, Mapping):
        return inputs[None] if isinstance(inputs, Tensor) and inputs.dim() == 1 else inputs
    ids = inputs.get("input_ids")
    if ids is not None and not isinstance(ids, Tensor):
        raise TypeError(f'input_ids must be a tensor, got {type(ids).__name__}; give the tokenizer return_tensors="pt"')
    if ids is None or ids.dim() != 1:
        return inputs
    return {name: value[None] if isinstance(value, Tensor) else value for name, value in inputs.items()}


def _takes_use_cache(model: nn.Module) -> bool:
    """Some of transformers' models, such as GraniteMoe, take it only among their other keywords."""
    parameters = inspect.signature(model.forward).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    configs = (getattr(module, "config", None) for module in model.modules())
    return "use_cache" in parameters or (takes_any and any(hasattr(config, "use_cache") for config in configs))


def as_batches(model: nn.Module, calibration: Any) -> list[Batch]:
    """Each is on the device of the model's first parameter that is not offloaded."""
    if isinstance(calibration, (Tensor, Mapping)):
        calibration = [calibration]
    if isinstance(calibration, (str, bytes)) or not isinstance(calibration, Iterable):
        raise TypeError(f"calibration must hold batches of the model's inputs, got {type(calibration).__name__}")
    device = next((weight.device for weight in model.parameters() if not weight.is_meta), "cpu")
    # A cache would hold every layer's keys and values, and would grow each time that a block is run again.
    fixed = {"use_cache": False} if _takes_use_cache(model) else {}
    two_sequences = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    takes_ids = getattr(model, "main_input_name", None) == "input_ids"

    def moved(value: Any) -> Any:
        return value.to(device) if isinstance(value, Tensor) else value

    def as_batch(inputs: Any) -> Batch:
        if takes_ids:
            inputs = _with_batch_dimension(inputs)
        if isinstance(inputs, Mapping):
            kwargs = {name: moved(value) for name, value in inputs.items()}
            mask = None if two_sequences else kwargs.get("attention_mask")
            return Batch((), kwargs | fixed, _real_tokens(mask))
        args = inputs if isinstance(inputs, (tuple, list)) else (inputs,)
        if not any(isinstance(value, Tensor) for value in args):
            raise TypeError(
                "each calibration batch must be a tensor, a tuple of arguments or a dict of keywords, "
                f"got {type(inputs).__name__} without a tensor; tokenise text first"
            )
        return Batch(tuple(map(moved, args)), fixed, None)

    batches = [as_batch(inputs) for inputs in calibration]
    if not batches:
        raise ValueError("calibration holds no batches")
    return batches
