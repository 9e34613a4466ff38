"""Opens the transformers model that a command's MODEL names. No code from its files is run."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch

from sparsetile.bench.results import one_line
from sparsetile.checkpoints import pretrained
from sparsetile.checkpoints.contents import read_contents
from sparsetile.checkpoints.files import as_utf8, loading, read_json, require
from sparsetile.pruning.layers import HALVES


@contextmanager
def as_bad_argument() -> Iterator[None]:
    try:
        yield
    except (OSError, ImportError) as error:
        raise ValueError(str(error)) from error


def load_model(source: str, dtype: torch.dtype | None) -> Any:
    """On the CPU, in 16 bits."""
    require("transformers").logging.disable_progress_bar()
    path = pretrained.locate(source)
    with loading(source):
        if not (path / "config.json").is_file():
            raise ValueError("MODEL must be a transformers folder, with a config.json")
        contents = read_contents(path, dtype)
        if contents.layers:
            raise ValueError("it is already compressed; sparsetile.load_sparse opens it")
        if contents.main_dtype() not in HALVES:
            print("The model is float32, and is converted to bfloat16.")
            contents.dtype = torch.bfloat16
        return pretrained.build(path, contents)


def load_tokenizer(source: str) -> Any:
    transformers, path = require("transformers"), Path(source).expanduser()
    try:
        with as_utf8(path) if path.exists() else nullcontext(source) as place:
            tokenizer = transformers.AutoTokenizer.from_pretrained(place, trust_remote_code=False)
        if not tokenizer("Some text", add_special_tokens=False)["input_ids"]:
            raise ValueError("its vocabulary is empty")
    except Exception as error:  # Each tokenizer fails in its own way.
        raise ValueError(f"{source} has no tokenizer that loads: {one_line(error)}") from error
    return tokenizer


def config_file(source: str) -> Path:
    """A transformers model's or a diffusers pipeline's. No weights are downloaded."""
    path, names = Path(source).expanduser(), ("config.json", "model_index.json")
    if path.exists() or source.startswith((".", "~", "/")):
        path = pretrained.locate(source)
        if found := next(filter(Path.is_file, (path, *(path / name for name in names))), None):
            return found
        raise ValueError(f"cannot load {source}: MODEL must be a transformers folder, with a config.json")
    download = require("huggingface_hub").hf_hub_download
    try:
        return Path(download(source, names[0]))
    except Exception as error:  # The client's errors share no base across its versions.
        with suppress(Exception):
            return Path(download(source, names[1]))
        raise ValueError(f"{source} is no folder here, and did not download by that name: {one_line(error)}") from error


def language_config(source: str) -> Any:
    """The configuration of a causal language model. Any other model is refused by its name."""
    transformers, file = require("transformers"), config_file(source)
    with loading(source):
        entries = read_json(file)
    if "_class_name" in entries:
        raise ValueError(f"{source} is diffusers' {entries['_class_name']}, which needs --random-weights")
    try:
        with as_utf8(file.parent) as folder:
            config = transformers.AutoConfig.from_pretrained(folder / file.name, trust_remote_code=False)
    except Exception as error:  # A bad value can raise anything at all.
        raise ValueError(f"{source} describes no model that transformers has: {one_line(error)}") from error
    name = (config.architectures or [config.model_type])[0]
    generates = getattr(getattr(transformers, name, None), "can_generate", lambda: True)()
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder or not generates:
        raise ValueError(f"{source} is a {name}; only causal language models are supported")
    config._attn_implementation = config._experts_implementation = None  # A file could name a kernel to download.
    return config


def random_model(config: Any, layers: int | None, dtype: torch.dtype | None, device: torch.device) -> Any:
    """The configuration's first `layers`, or all, in 16 bits."""
    if layers is not None:
        _keep_layers(config.get_text_config(decoder=True), layers)
    dtype = dtype or (config.dtype if config.dtype in HALVES else torch.bfloat16)
    torch.manual_seed(0)
    build = require("transformers").AutoModelForCausalLM.from_config
    with device:
        return build(config, dtype=dtype, trust_remote_code=False).eval()


def _keep_layers(config: Any, layers: int) -> None:
    if layers > config.num_hidden_layers:
        raise ValueError(f"--layers is {layers}, and the model has {config.num_hidden_layers}")
    kinds = list(getattr(config, "layer_types", None) or ())
    if "full_attention" in kinds and layers < (least := kinds.index("full_attention") + 1):
        raise ValueError(f"--layers must be at least {least}, to reach this model's first layer of full attention")
    config.num_hidden_layers = layers
    for name in filter(vars(config).get, ("layer_types", "layers_block_type")):
        setattr(config, name, getattr(config, name)[:layers])
    if config.num_hidden_layers != layers:
        raise ValueError(f"a {config.model_type} model cannot be cut to --layers {layers}")


def window_length(config: Any, asked: int | None, default: int) -> int:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None) or math.inf
    if asked is not None and asked > limit:
        raise ValueError(f"--length is {asked}, and the model takes at most {limit} tokens")
    return asked or int(min(default, limit))
