"""Finds a transformers checkpoint, and builds its model."""

import copy
import glob
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sparsetile.checkpoints import files, native
from sparsetile.checkpoints.contents import Contents, cast_layers
from sparsetile.checkpoints.experts import expert_places
from sparsetile.checkpoints.modules import check_names, check_shapes, places, without_kv_cache_scales
from sparsetile.ops.moe.module import QuantizedExperts
from sparsetile.ops.sparse24.module import SparseLinear
from sparsetile.pruning.layers import swap
from sparsetile.runtime.files import set_aside
from sparsetile.runtime.tensors import FLOATS

_PASS_A_MODEL = "build the model and pass it as model="


def locate(source: str | Path) -> Path:
    """A path that exists, or else the downloaded files of the model with this name on the Hugging Face Hub."""
    path = Path(source).expanduser()
    if path.exists():
        return path
    if earlier := set_aside(path):
        raise FileNotFoundError(f"{source} does not exist: a save was killed, and the earlier checkpoint is {earlier}")
    if isinstance(source, Path) or source.startswith((".", "~")) or path.is_absolute() or len(path.parts) not in (1, 2):
        raise FileNotFoundError(f"{source} does not exist")
    patterns = [native.MANIFEST, "*config.json", files.WEIGHTS, files.INDEX, "sparse-*.safetensors"]
    path = _download(source, patterns)
    if (path / files.INDEX).is_file():  # Its shards may have any names.
        with files.loading(source):
            shards = files.shard_names(path / files.INDEX)
        path = _download(source, patterns + [glob.escape(name) for name in shards])
    return path


def _download(name: str, patterns: list[str]) -> Path:
    download = files.require("huggingface_hub").snapshot_download
    try:
        return Path(download(name, allow_patterns=patterns, ignore_patterns=["*/*", "*.bin"]))
    except Exception as error:  # The client's errors share no base across its versions.
        reason = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        raise FileNotFoundError(f"{name} is no folder here, and did not download by that name: {reason}") from error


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
        raise ValueError(f"it has no config.json to build a model from; {_PASS_A_MODEL}")
    with _blaming("config.json describes no model that transformers has"):
        with files.as_utf8(folder) as readable:
            config = transformers.AutoConfig.from_pretrained(readable, trust_remote_code=False)
        if (depth := getattr(config, "num_hidden_layers", 0) or 0) > 100 * tensors:
            raise ValueError(f"{depth} layers are too many for {tensors} tensors")
        # Published checkpoints name FSDP's wrapper, and spell classes as they once were, such as LLaMAForCausalLM.
        saved_as = config.architectures[0].removeprefix("FSDP") if config.architectures else ""
        kind = getattr(transformers, saved_as, None) or transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
        is_other_class = saved_as and (kind is None or kind.__name__.lower() != saved_as.lower())
        if not is_other_class and not (kind and issubclass(kind, transformers.PreTrainedModel)):
            raise TypeError("its architectures name no model")
    if is_other_class:
        raise ValueError(f"it was saved from a {saved_as}, which transformers does not have; {_PASS_A_MODEL}")
    for name in ("quantization_config", "compression_config"):
        vars(config).pop(name, None)
    # A file could name a kernel to download and run.
    config._attn_implementation = config._experts_implementation = None
    return config, kind


def _skeleton(config: Any, kind: Any) -> nn.Module:
    with _blaming("config.json describes no model that can be built"), torch.device("meta"):
        return kind(copy.deepcopy(config))


def _dense_entries(skeleton: nn.Module, contents: Contents, dtype: torch.dtype) -> tuple[dict[str, Tensor], list[str]]:
    """What transformers is to load, and the compressed layers whose names the model has."""
    found, tensors = places(skeleton, contents.layers), without_kv_cache_scales(contents.tensors, skeleton.state_dict())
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


def _is_cast_of(loaded: Tensor, saved: Tensor) -> bool:
    return saved.dtype in FLOATS and files.same_values(saved.to(loaded.dtype), loaded)


def _restore_as_saved(model: nn.Module, contents: Contents) -> None:
    """transformers casts all weights to one type and ties them as config.json says. The saved model may differ."""
    held = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    owners: dict[int, Tensor] = {}
    restored: dict[int, Tensor] = {}
    for name in filter(contents.tensors.__contains__, held):
        own, saved, (parent, _, attribute) = held[name], contents.tensors[name], name.rpartition(".")
        if not contents.manifest and not _is_cast_of(own.detach(), saved):
            continue  # save_pretrained rearranges some weights, and transformers has undone that.
        if id(saved) not in restored:
            if owners.setdefault(id(own), saved) is not saved:
                own = nn.Parameter(saved, own.requires_grad) if isinstance(own, nn.Parameter) else saved
            own.data, restored[id(saved)] = saved, own
        setattr(model.get_submodule(parent), attribute, restored[id(saved)])


def build(folder: Path, contents: Contents, attn_implementation: str | None = None) -> nn.Module:
    """The model on the CPU, with every weight from the checkpoint and none made up."""
    transformers = files.require("transformers")
    config, kind = _read_config(folder, len(contents.tensors) + len(contents.layers))
    if difference := contents.manifest.get("custom_code"):
        raise ValueError(f"transformers would build another model than was saved ({difference}); {_PASS_A_MODEL}")
    skeleton, dtype = _skeleton(config, kind), contents.main_dtype()
    if not contents.keeps_types:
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
    if contents.keeps_types:
        _restore_as_saved(model, contents)
    contents.exact &= len(found) == len(contents.layers)
    if (folder / "generation_config.json").is_file():
        files.read_json(folder / "generation_config.json")  # Its error has the line, and transformers' has not.
        with _blaming("generation_config.json is damaged"), files.as_utf8(folder) as readable:
            model.generation_config = transformers.GenerationConfig.from_pretrained(readable)
    model.name_or_path = model.config.name_or_path = str(folder)
    return model.eval()


def write_configs(model: Any, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    config.save_pretrained(folder)
    if model.can_generate():
        # Its save_pretrained refuses settings that many published models have.
        model.generation_config.to_json_file(folder / "generation_config.json")


def custom_code(model: nn.Module, folder: Path) -> str | None:
    """The first way in which the model's code is not what `build` would give for the config.json in `folder`."""
    try:
        usual = dict(_skeleton(*_read_config(folder, len(list(model.modules())))).named_modules(remove_duplicate=False))
    except ValueError:
        return None  # `build` says the same.
    for name, module in model.named_modules(remove_duplicate=False):
        if type(module) in (SparseLinear, QuantizedExperts):
            continue
        if _class_name(module) != _class_name(usual.get(name)) and not _is_variant(module, usual.get(name)):
            return f"{name or 'the model'} was a {_class_name(module)}"
        if "forward" in vars(module) and _code(module.forward) is not _code(type(module).forward):
            return f"{name or 'the model'} had a forward of its own"
    return None


def _class_name(module: object) -> str:
    return f"{type(module).__module__}.{type(module).__qualname__}"


def _is_variant(module: nn.Module, usual: object) -> bool:
    """Some older models have a subclass for each attention implementation."""
    related = isinstance(module, type(usual)) or isinstance(usual, type(module))
    return related and _class_name(module).startswith("transformers.")


def _code(function: Any) -> object:
    """Looks through wrappers, such as accelerate's and torch.compile's."""
    return getattr(inspect.unwrap(function), "__code__", None)
