"""Lets `from_pretrained` load a model that was saved with `SparseLinear` and `QuantizedExperts` layers."""

import re
from collections import Counter
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.distributed.utils import is_dtensor
from transformers.integrations.moe import ExpertsInterface
from transformers.quantizers import HfQuantizer, auto
from transformers.utils.quantization_config import QuantizationConfigMixin

from sparsetile import QuantizedExperts, SparseLinear
from sparsetile.integrations.transformers.expert_parallel import (
    ShardedExperts,
    has_local_ids,
    local,
    mesh_of,
    plan_sharding,
    run_experts,
    together,
)
from sparsetile.integrations.transformers.float_experts import find_experts, read_experts
from sparsetile.integrations.transformers.placement import hook_like
from sparsetile.ops.moe.module import TENSORS
from sparsetile.ops.sparse24 import pretrained, saved
from sparsetile.ops.sparse24.offloading import offloading_hook
from sparsetile.pruning.layers import HALVES, is_linear, matrix, swap

_DTYPES = {"int8": torch.int8, "float8_e4m3fn": torch.float8_e4m3fn}
_STORED = {"I8": "int8", "F8_E4M3": "float8_e4m3fn", "F16": pretrained.HALF, "BF16": pretrained.HALF}
_USE_LOAD_SPARSE = "open the checkpoint with sparsetile.load_sparse"


def register_checkpoints() -> None:
    for implementation in (pretrained.IMPLEMENTATION, pretrained.EXPERTS_METHOD):
        ExpertsInterface.register(implementation, run_experts)
    for method in (pretrained.METHOD, pretrained.EXPERTS_METHOD):
        if method not in auto.AUTO_QUANTIZER_MAPPING:
            auto.register_quantization_config(method)(_Settings)
            auto.register_quantizer(method)(_Loader)
    pretrained.wrap_saving()


class _Settings(QuantizationConfigMixin):
    """`quantization_config` in config.json."""

    def __init__(
        self,
        quant_method: str = pretrained.EXPERTS_METHOD,
        version: int = pretrained.VERSION,
        experts_dtype: str | None = None,
        layers: Any = None,
        **others: Any,
    ) -> None:
        if version != pretrained.VERSION:
            raise ValueError(
                f"quantization_config has version {version!r}, and this sparsetile reads version {pretrained.VERSION}"
            )
        has_experts = experts_dtype is not None or quant_method == pretrained.EXPERTS_METHOD
        if has_experts and experts_dtype not in list(_DTYPES):
            raise ValueError(
                f"quantization_config's experts_dtype must be {' or '.join(_DTYPES)}, got {experts_dtype!r}"
            )
        kinds = [pretrained.HALF, *_DTYPES]
        if quant_method == pretrained.METHOD and not (
            isinstance(layers, dict)
            and all(kind in kinds and isinstance(names, list) for kind, names in layers.items())
            and all(isinstance(name, str) for names in layers.values() for name in names)
        ):
            raise ValueError(f"quantization_config's layers must give lists of names for any of {', '.join(kinds)}")
        self.quant_method: Any = quant_method
        self.version, self.experts_dtype = version, experts_dtype
        self.layers: dict[str, list[str]] = layers if quant_method == pretrained.METHOD else {}


class _Slots(nn.Module):
    """Stands for a layer while transformers loads it, with a parameter for each entry of the layer's state dict."""

    _is_hf_initialized = True  # So no model draws random values for it, or for a `weight` that is one of these.
    gate_up_proj = down_proj = SimpleNamespace(_is_hf_initialized=True)  # Some models draw these from the parent.
    forward = run_experts

    def __init__(self, layer_name: str, state: dict[str, Tensor]) -> None:
        super().__init__()
        self.layer_name = layer_name
        self.num_experts = len(state.get("down_weight", ()))  # Expert parallelism sets it to this process's number.
        self.register_parameter("bias", None)
        matrix_entries = {key.removeprefix("weight."): state[key] for key in state if key in saved.LAYER_KEYS}
        if matrix_entries:
            self.weight = _Slots(f"{layer_name}.weight", matrix_entries)
        # Floats come first, so that FSDP meets the refusal below before an older PyTorch fails on an integer.
        for key in sorted(state, key=lambda key: not state[key].is_floating_point()):
            if key not in saved.LAYER_KEYS:
                self.register_parameter(key, nn.Parameter(state[key], requires_grad=False))

    def __setattr__(self, key: str, value: Any) -> None:
        """transformers only warns of a missing tensor, and puts uninitialised memory in its place."""
        if is_dtensor(value) and value.is_meta:
            raise ValueError(f"cannot load {self.layer_name}: compressed layers cannot be sharded by FSDP")
        if isinstance(value, Tensor) and not getattr(value, "_is_hf_initialized", False):
            raise ValueError(f"cannot load {self.layer_name} from the checkpoint: it lacks {key}, or has another shape")
        super().__setattr__(key, value)

    def tensors(self) -> dict[str, Tensor]:
        found = {}
        for prefix, part in self.named_modules():
            hook = offloading_hook(part)
            for key, tensor in part.named_parameters(recurse=False):
                found[f"{prefix}.{key}".lstrip(".")] = hook.weights_map[key] if hook else tensor.detach()
        return found


class _Loader(HfQuantizer):
    """Lets transformers load, place and offload the saved tensors, and then builds the layers from them."""

    requires_calibration = True
    quantization_config: _Settings

    def _process_model_before_weight_loading(
        self, model: PreTrainedModel, checkpoint_files: list[str] | None = None, **options: Any
    ) -> PreTrainedModel:
        self._check_files(checkpoint_files or [])
        self.empty = dict(self._empty_layers(model))
        _check_unsplit(model, [name for name, layer in self.empty.items() if isinstance(layer, SparseLinear)])
        swap(model, {model.get_submodule(name): layer for name, layer in self.empty.items()})
        for name, layer in self.empty.items():
            model.set_submodule(name, _Slots(name, layer.state_dict()))
        if self.quantization_config.experts_dtype:
            plan_sharding(model)
            for key in [key for key in model.all_tied_weights_keys if key.rpartition(".")[0] in self.empty]:
                del model.all_tied_weights_keys[key]  # Experts that shared their weights were quantised apart.
        for part in model.modules():
            if isinstance(part, PreTrainedModel) and part.config._experts_implementation == pretrained.IMPLEMENTATION:
                part.config._experts_implementation = part.get_correct_experts_implementation(None)
        return model

    def _check_files(self, paths: list[str]) -> None:
        """A layer that config.json leaves out would get a random weight, and one of another type would be cast."""
        settings, layers = self.quantization_config, _stored_kinds(paths, ".weight.values")
        if (listed := sum(map(len, settings.layers.values()))) < layers.total():
            raise ValueError(
                f"config.json lists {listed} of the {layers.total()} compressed layers; {_USE_LOAD_SPARSE}"
            )
        for kind, found in layers.items():
            if (listed := len(settings.layers.get(kind, ()))) < found:
                raise ValueError(f"config.json lists {listed} of the {found} {kind} layers; {_USE_LOAD_SPARSE}")
        for kind in _stored_kinds(paths, ".gate_up_weight", ".down_weight") if settings.experts_dtype else ():
            if kind != settings.experts_dtype:
                raise ValueError(f"config.json says that the experts are {settings.experts_dtype}, but they are {kind}")

    def _empty_layers(self, model: PreTrainedModel) -> Iterator[tuple[str, nn.Module]]:
        settings, modules, prefix = self.quantization_config, dict(model.named_modules()), f"{model.base_model_prefix}."
        for name in find_experts(model) if settings.experts_dtype else ():
            _, down, activation = read_experts(name, modules[name])
            dtype = _DTYPES[str(settings.experts_dtype)]
            yield name, QuantizedExperts(*down.shape, dtype=dtype, activation=activation, device="meta")
        for kind, names in settings.layers.items():
            for listed in names:  # The model may have been saved with a head, and be loaded without, or the reverse.
                name = next(
                    (each for each in (listed, listed.removeprefix(prefix), prefix + listed) if each in modules), ""
                )
                if not name and model.base_model is model and not listed.startswith(prefix):
                    continue
                if not is_linear(dense := modules[name]):
                    raise ValueError(f"{type(model).__name__} has no linear layer {listed}; {_USE_LOAD_SPARSE}")
                dtype = _DTYPES.get(kind, dense.weight.dtype)
                if kind == pretrained.HALF and dtype not in HALVES:
                    raise ValueError(
                        f"{name} is compressed in 16 bits, and cannot be loaded in {dtype}; pass dtype=torch.bfloat16 "
                        "or torch.float16, and for wider weights call sparsetile.densify(model) afterwards"
                    )
                rows, columns = matrix(dense).shape
                yield name, SparseLinear(columns, rows, dense.bias is not None, "meta", dtype)

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **options: Any) -> PreTrainedModel:
        # From here on it is like a model that was compressed in this process, which may be cast, trained and densified.
        model.hf_quantizer, model.is_quantized = None, False
        vars(model).pop("quantization_method", None)
        del model.config.quantization_config
        local_ids = has_local_ids(model)
        present = {name for name, _ in model.named_modules(remove_duplicate=False)}  # A pipeline's stage has only some.
        for name in [name for name in self.empty if name in present]:
            model.set_submodule(name, _filled(self.empty.pop(name), model.get_submodule(name), local_ids))
        return model

    def is_serializable(self, *arguments: Any, **options: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True


def _stored_kinds(paths: list[str], *suffixes: str) -> Counter[str]:
    """How many tensors with such names the files hold in each type, by config.json's name for it."""
    found: list[str] = []
    for path in paths:
        if str(path).endswith(".safetensors"):
            with safe_open(path, "pt") as file:
                keys = file.keys()
                found += [file.get_slice(key).get_dtype() for key in keys if key.endswith(suffixes)]
    return Counter(_STORED.get(code, code) for code in found)


def _check_unsplit(model: PreTrainedModel, names: list[str]) -> None:
    """Raises if transformers is about to distribute these 2:4 layers in a way that they cannot take."""
    split = getattr(model.config, "distributed_config", None)
    if split is None or not names:
        return
    if split.pp_size > 1:  # A stage takes its activations' type from its first parameter, which would be bytes.
        raise ValueError("a model with 2:4 layers cannot be split into a pipeline; spread it with device_map")
    if split.tp_size == 1:
        return
    plan = model.tp_plan
    if isinstance(split.tp_plan, dict):  # In transformers 5.17, which has no `ep_size`, it replaces the model's plan.
        plan = plan | split.tp_plan if split.tp_plan and hasattr(split, "ep_size") else split.tp_plan
    rules = {rule.removesuffix(".weight") for rule in plan}
    for name in names:
        if re.sub(r"\.\d+\b", ".*", name) in rules:
            raise ValueError(
                f"cannot load {name}: a 2:4 layer cannot be split by tensor parallelism; spread the model with "
                "device_map, or pass tp_plan={} to keep all but its experts whole in each process"
            )


def _filled(layer: nn.Module, slots: _Slots, local_ids: bool) -> nn.Module:
    """The layer with the slots' tensors, checked, and placed, offloaded or sharded as they were."""
    mesh, entries = None, None
    try:
        if isinstance(layer, QuantizedExperts):
            if mesh := mesh_of(slots):
                sizes, dtype = (slots.num_experts, layer.hidden, layer.intermediate), layer.down_weight.dtype
                layer = QuantizedExperts(*sizes, dtype=dtype, activation=layer.activation, device="meta")
            elif local_ids:
                raise ValueError(f"its router is split among processes, so tp_plan must split {', '.join(TENSORS)}")
        with together(mesh):
            tensors = slots.tensors()
            layer.load_state_dict({key: local(tensors[key]) for key in tensors} if mesh else tensors, assign=True)
    except ValueError as error:
        raise ValueError(f"cannot load {slots.layer_name} from the checkpoint: {error}") from error
    if mesh and isinstance(layer, QuantizedExperts):
        return ShardedExperts(layer, mesh, slots).eval()
    holder: Any = getattr(slots, "weight", slots)
    if offloading := offloading_hook(holder):
        from accelerate.utils import PrefixedDataset

        entries = PrefixedDataset(offloading.weights_map.dataset, f"{slots.layer_name}.")
    hook_like(holder, layer, entries, bool(offloading and offloading.offload_buffers))
    return layer.eval()
