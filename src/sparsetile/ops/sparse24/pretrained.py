"""Makes `save_pretrained` note a model's compressed layers in config.json, as docs/guides/pruning.md specifies.

Without the note, `from_pretrained` only warns that the dense weights are missing, and makes up random ones. Neither
transformers nor diffusers has a hook that runs before config.json is written, so their methods are wrapped once a
`SparseLinear` exists. Other models are saved as before, and nothing here imports either library.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from sparsetile.ops.sparse24 import saved
from sparsetile.ops.sparse24.offloading import offloading_hook

VERSION = 1
METHOD = "sparsetile-2:4"
EXPERTS_METHOD = "sparsetile-experts"
HALF = "16-bit"

# transformers skips a `quant_method` that it does not know, but refuses such an `experts_implementation`, in any model.
# Both libraries quote the name that they refuse, which is the only way to tell a user without sparsetile what to do.
IMPLEMENTATION = f"{METHOD} (call sparsetile.integrations.transformers.register() first, or use sparsetile.load_sparse)"
_UNLOADABLE = f"{METHOD} (from_pretrained cannot open this; use sparsetile.save_sparse and load_sparse, or densify)"


def wrap_saving() -> None:
    """Wraps the method of each library that has been imported. Calling this again does nothing."""
    for module, name, noting in (
        ("transformers.modeling_utils", "PreTrainedModel", _noting_for_transformers),
        ("diffusers.models.modeling_utils", "ModelMixin", _noting_for_diffusers),
    ):
        kind = getattr(sys.modules.get(module), name, None)
        if kind is not None and not hasattr(kind.save_pretrained, "notes_compressed_layers"):
            kind.save_pretrained = _wrapped(kind.save_pretrained, noting)


def _wrapped(save: Callable[..., Any], noting: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save)
    def save_pretrained(self: nn.Module, *arguments: Any, **options: Any) -> Any:
        with noting(self, options):
            return save(self, *arguments, **options)

    save_pretrained.notes_compressed_layers = True  # type: ignore[attr-defined]
    return save_pretrained


def _instances(model: nn.Module, name: str) -> Iterator[tuple[str, Any]]:
    """By the class's name, because `SparseLinear` imports this module, and no operation imports another."""
    for path, module in model.named_modules():
        if any(kind.__name__ == name and kind.__module__.startswith("sparsetile.") for kind in type(module).__mro__):
            yield path, module


def _settings(model: nn.Module) -> dict[str, Any]:
    """The model's `quantization_config`, which is empty if nothing in it is compressed."""
    layers: dict[str, list[str]] = {}
    for name, layer in _instances(model, "SparseLinear"):
        kind = HALF if layer.weight_scale is None else str(layer.weight_dtype).removeprefix("torch.")
        layers.setdefault(kind, []).append(name)
    found = [layer.down_weight.dtype for _, layer in _instances(model, "QuantizedExperts")]
    experts = {"experts_dtype": str(found[0]).removeprefix("torch.")} if found else {}
    if layers:
        return {"quant_method": METHOD, "version": VERSION, **experts, "layers": layers}
    return {"quant_method": EXPERTS_METHOD, "version": VERSION, **experts} if experts else {}


@contextmanager
def _noting_for_transformers(model: Any, options: dict[str, Any]) -> Iterator[None]:
    if options.get("distributed_checkpoint") and any(_instances(model, "ShardedExperts")):
        raise ValueError("transformers could not open 8-bit experts from a distributed_checkpoint; save without it")
    entries, settings = vars(model.config), _settings(model)
    before = {key: entries[key] for key in ("quantization_config", "experts_implementation") if key in entries}
    old = before.get("quantization_config")
    if isinstance(old, dict) and old.get("quant_method") in (METHOD, EXPERTS_METHOD):
        del entries["quantization_config"]  # The model was built from a compressed one's configuration.
    if settings and getattr(model, "hf_quantizer", None) is not None:  # Another library's, whose entry has to stay.
        entries["experts_implementation"] = _UNLOADABLE
    elif settings:
        entries["quantization_config"] = settings
        entries["experts_implementation"] = IMPLEMENTATION if "layers" in settings else EXPERTS_METHOD
    try:
        if options.get("state_dict") is None and (distant := dict(_distant_weights(model))):
            options["state_dict"] = model.state_dict() | distant
        yield
    finally:
        entries.pop("quantization_config", None)
        entries.pop("experts_implementation", None)
        entries.update(before)


def _distant_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Those that transformers cannot fetch: an offloaded one that is saved under another name, or one in fp8 shards."""
    for name, layer in _instances(model, "ShardedExperts"):
        if layer.down_weight.is_floating_point():
            yield from ((f"{name}.{key}", weight) for key, weight in layer.gathered_weights())
    for name, layer in _instances(model, "SparseLinear"):
        if hook := offloading_hook(layer):
            yield from ((f"{name}.{key}", hook.weights_map[key]) for key in saved.LAYER_KEYS)


@contextmanager
def _noting_for_diffusers(model: Any, options: dict[str, Any]) -> Iterator[None]:
    if "layers" not in _settings(model):
        yield
        return
    before = model.config
    model.register_to_config(quantization_config={"quant_method": _UNLOADABLE})
    try:
        yield
    finally:
        model._internal_dict = before
