"""Lets `from_pretrained` load a model whose experts were saved as `QuantizedExperts`."""

from typing import Any, NoReturn

import torch
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from sparsetile import QuantizedExperts
from sparsetile.checkpoints.experts import METHOD
from sparsetile.integrations.transformers.float_experts import find_experts, read_experts
from sparsetile.ops.moe import storage

VERSION = 1
DTYPES = {"int8": torch.int8, "float8_e4m3fn": torch.float8_e4m3fn}


class ExpertsConfig(QuantizationConfigMixin):
    """`quantization_config` in config.json."""

    def __init__(self, experts_dtype: str | None = None, version: int = VERSION, **others: Any) -> None:
        if version != VERSION:
            raise ValueError(
                f"quantization_config has version {version!r}, and this sparsetile reads version {VERSION}"
            )
        if not isinstance(experts_dtype, str) or experts_dtype not in DTYPES:
            raise ValueError(
                f"quantization_config's experts_dtype must be {' or '.join(DTYPES)}, got {experts_dtype!r}"
            )
        self.quant_method: Any = METHOD
        self.experts_dtype, self.version = experts_dtype, version


def name_implementation(model: PreTrainedModel) -> None:
    """Puts an `experts_implementation` into the saved config.json, which transformers refuses until `register()`.

    An unknown `quant_method` alone is skipped with a warning, and the model then gets random experts.
    """
    model.config.experts_implementation = METHOD


def refuse_float_experts(module: torch.nn.Module, *arguments: Any, **options: Any) -> NoReturn:
    """The entry in `ExpertsInterface`. Only experts that were not replaced reach it."""
    raise ValueError(
        f"{type(module).__name__} has float weights, but its configuration is that of a model with 8-bit experts; "
        "load that model with from_pretrained, and keep the quantization_config in its config.json"
    )


class ExpertsLoader(HfQuantizer):
    """Puts empty layers in place before transformers loads the tensors, and checks them afterwards."""

    requires_calibration = True
    quantization_config: ExpertsConfig

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **options: Any) -> PreTrainedModel:
        dtype = DTYPES[self.quantization_config.experts_dtype]
        for name in find_experts(model):
            _, down, activation = read_experts(name, model.get_submodule(name))
            model.set_submodule(name, QuantizedExperts(*down.shape, dtype=dtype, activation=activation, device="meta"))
        return model

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **options: Any) -> PreTrainedModel:
        """transformers only warns of a missing tensor, and leaves it uninitialised."""
        dtype = DTYPES[self.quantization_config.experts_dtype]
        for name, layer in model.named_modules():
            if isinstance(layer, QuantizedExperts):
                tensors = layer.requires_grad_(False).state_dict(keep_vars=True)
                try:
                    if missing := [key for key in tensors if not getattr(tensors[key], "_is_hf_initialized", False)]:
                        raise ValueError(f"it lacks {', '.join(missing)}")
                    storage.check_tensors(tensors, layer._description(dtype))
                except ValueError as error:
                    raise ValueError(f"cannot load {name} from the checkpoint: {error}") from error
        name_implementation(model)  # Loading took it out of the configuration.
        return model

    def is_serializable(self, *arguments: Any, **options: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True
