"""The 8-bit experts of a model that was both pruned and given `QuantizedExperts`."""

from collections.abc import Mapping

from torch import Tensor, nn

from sparsetile.ops.moe import storage
from sparsetile.ops.moe.module import QuantizedExperts


def take_experts(tensors: dict[str, Tensor]) -> dict[str, QuantizedExperts]:
    """Removes each layer's entries from `tensors`."""
    names = [key.removesuffix(".gate_up_smooth") for key in sorted(tensors) if key.endswith(".gate_up_smooth")]
    layers = {}
    for name in names:
        own = {key.removeprefix(f"{name}."): tensors[key] for key in tensors if key.startswith(f"{name}.")}
        try:
            found = storage.describe(own)
        except ValueError as error:
            raise ValueError(f"{name} is damaged: {error}") from error
        layer = layers[name] = QuantizedExperts(**found._asdict(), device="meta")
        layer.load_state_dict({key: tensors.pop(f"{name}.{key}") for key in layer.state_dict()}, assign=True)
    return layers


def down_weight(module: nn.Module) -> Tensor | None:
    """`(experts, hidden, intermediate)`, of 8-bit experts or of transformers' own. None for any other module."""
    down = module.down_weight if isinstance(module, QuantizedExperts) else getattr(module, "down_proj", None)
    if not isinstance(down, Tensor) or down.dim() != 3:
        return None
    return down.mT if getattr(module, "is_transposed", False) else down


def _without_parent(name: str) -> list[str]:
    """`save_pretrained` gives the parent its old name in some models, such as block_sparse_moe for Mixtral's mlp."""
    parts = name.split(".")
    return parts[:-2] + [part for part in parts[-2:-1] if part.isdigit()] + parts[-1:]


def expert_places(model: nn.Module, layers: Mapping[str, QuantizedExperts]) -> dict[str, QuantizedExperts]:
    """The layers by the names of the model's experts that they replace. Raises ValueError unless they are alike."""
    downs = {name: down for name, module in model.named_modules() if (down := down_weight(module)) is not None}
    placed = {}
    for name, layer in layers.items():
        names = [name] if name in downs else [own for own in downs if _without_parent(own) == _without_parent(name)]
        if len(names) != 1 or names[0] in placed:
            advice = "if save_pretrained renamed them, from_pretrained can open it"
            raise ValueError(f"the model has no place for the experts {name}; {advice}")
        if (shape := downs[names[0]].shape) != layer.down_weight.shape:
            raise ValueError(
                f"{name}.down_weight is {tuple(layer.down_weight.shape)}, and the model's is {tuple(shape)}"
            )
        if (first := getattr(model.get_submodule(names[0]), "first_expert", 0)) != layer.first_expert:
            raise ValueError(f"{name} holds the experts from {layer.first_expert} on, and the model those from {first}")
        placed[names[0]] = layer
    return placed
