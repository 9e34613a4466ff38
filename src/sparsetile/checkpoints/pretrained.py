"""Finds a transformers checkpoint, and builds its model."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sparsetile.checkpoints import files, native
from sparsetile.checkpoints.contents import Contents, cast_layers
from sparsetile.checkpoints.experts import expert_places
from sparsetile.checkpoints.modules import check_names, check_shapes, places
from sparsetile.pruning.layers import swap


def locate(source: str | Path) -> Path:
    """A path that exists, or else the downloaded files of the model with this name on the Hugging Face Hub."""
    path = Path(source).expanduser()
    if path.exists():
        return path
    if isinstance(source, Path) or source.startswith((".", "~")) or path.is_absolute() or len(path.parts) not in (1, 2):
        raise FileNotFoundError(f"{source} does not exist")
    download = files.require("huggingface_hub").snapshot_download
    patterns = [native.MANIFEST, "*config.json", files.WEIGHTS, files.INDEX, "model-*", "sparse-*"]
    try:
        return Path(download(source, allow_patterns=patterns, ignore_patterns=["*/*", "*.bin"]))
    except Exception as error:  # The client's errors share no base across its versions.
        reason = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        raise FileNotFoundError(f"{source} is no folder here, and did not download by that name: {reason}") from error


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    """A bad value in a configuration can raise anything at all in a model's code."""
    try:
        yield
    except (ImportError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise ValueError(f"{what} ({type(error).__name__}: {' '.join(str(error).split())[:400]})") from error


def _read_config(folder: Path, tensors: int) -> tuple[Any, Any]:
    """The configuration without its compression, and the class of the model."""
    transformers = files.require("transformers")
    if not (folder / "config.json").is_file():
        raise ValueError("it has no config.json to build a model from; build the model and pass it as model=")
    with _blaming("config.json describes no model that transformers has"):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if (depth := getattr(config, "num_hidden_layers", 0) or 0) > 100 * tensors:
            raise ValueError(f"{depth} layers are too many for {tensors} tensors")
        named = getattr(transformers, config.architectures[0], None) if config.architectures else None
        kind = named or transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        if not issubclass(kind, transformers.PreTrainedModel):
            raise TypeError(f"{kind.__name__} is not a model")
    for name in ("quantization_config", "compression_config"):
        vars(config).pop(name, None)
    config._attn_implementation = config._experts_implementation = (
        None  # A file could name a kernel to download and run.
    )
    return config, kind


def _dense_entries(skeleton: nn.Module, contents: Contents, dtype: torch.dtype) -> tuple[dict[str, Tensor], list[str]]:
    """What transformers is to load, and the compressed layers whose names the model has."""
    found, tensors = places(skeleton, contents.layers), dict(contents.tensors)
    for name, layer in contents.layers.items():
        if layer.bias is not None:
            tensors[f"{name}.bias"] = layer.bias.detach()
        if name in found:  # One zero stands for the weight, until the layer is swapped.
            tensors[f"{name}.weight"] = torch.zeros((), dtype=dtype).expand(found[name].weight.shape)  # type: ignore[arg-type]
        elif layer.weight_scale is None:  # transformers renames or fuses some weights as it loads them.
            tensors[f"{name}.weight"] = layer.weight.to_dense()
        else:
            check_names((), [name])
    return tensors, list(found)


def build(folder: Path, contents: Contents, attn_implementation: str | None = None) -> nn.Module:
    """The model on the CPU, with every weight from the checkpoint and none made up."""
    transformers = files.require("transformers")
    config, kind = _read_config(folder, len(contents.tensors) + len(contents.layers))
    with _blaming("config.json describes no model that can be built"), torch.device("meta"):
        skeleton = kind(copy.deepcopy(config))
    dtype = contents.main_dtype()
    cast_layers(contents.layers, dtype)
    tensors, found = _dense_entries(skeleton, contents, dtype)
    experts = expert_places(skeleton, contents.experts)
    for name in experts:  # Zeros stand for these too.
        floats = skeleton.get_submodule(name).named_parameters(name)
        tensors |= {key: torch.zeros((), dtype=dtype).expand(weight.shape) for key, weight in floats}
    check_shapes(tensors, skeleton.state_dict())
    # transformers allocates whatever is missing before it reports it.
    if sum(weight.numel() for weight in skeleton.parameters()) > sum(tensor.numel() for tensor in tensors.values()):
        check_names(dict(skeleton.named_parameters()).keys() - tensors.keys(), ())
    options = {"attn_implementation": attn_implementation} if attn_implementation else {}
    with _blaming("transformers could not load it"):
        model, report = kind.from_pretrained(
            None, config=config, state_dict=tensors, dtype=dtype, output_loading_info=True, **options
        )
    check_names(report["missing_keys"], report["unexpected_keys"])
    swap(model, {model.get_submodule(name): contents.layers[name] for name in found})
    for name, layer in experts.items():
        model.set_submodule(name, layer)
    contents.exact &= len(found) == len(contents.layers)
    if (folder / "generation_config.json").is_file():
        with _blaming("generation_config.json is damaged"):
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    model.name_or_path = model.config.name_or_path = str(folder)
    return model.eval()


def write_configs(model: Any, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    config.save_pretrained(folder)
    if model.can_generate():
        # Its save_pretrained refuses settings that many published models have.
        model.generation_config.to_json_file(folder / "generation_config.json")
