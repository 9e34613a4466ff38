"""Lets accelerate offload a `SparseLinear`.

accelerate keeps a model's state dict on the host or on disk, and before each call it asks that for a layer's parameters
by name. A `SparseLinear`'s parameter is in the kernels' order, and its state dict is not.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from sparsetile.ops.sparse24 import saved
from sparsetile.ops.sparse24.weight import assemble


class _PackingMap(Mapping[str, Tensor]):
    """One layer's offloaded entries, and `packed`, which is made from them on the device that will run the layer."""

    def __init__(self, layer: Any, hook: Any) -> None:
        self.layer, self.entries, self.device, self.checked = layer, hook.weights_map, hook.execution_device, False

    def __getitem__(self, name: str) -> Tensor:
        if name != "packed":
            return self.entries[name]
        state = {key: self.entries[key] for key in saved.LAYER_KEYS}
        if not self.checked:
            saved.read(state, "weight.")
            self.checked = True
        values, positions = state["weight.values"].to(self.device), state["weight.positions"].to(self.device)
        return assemble(values.to(self.layer.weight_dtype), positions, self.layer.in_features)._packed

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


def _offloading(hook: Any) -> list[Any]:
    return [each for each in getattr(hook, "hooks", [hook]) if getattr(each, "offload", False)]


def adapt(layer: Any, hook: Any) -> None:
    """For a hook that accelerate is attaching to the layer."""
    for each in _offloading(hook):
        if not isinstance(each.weights_map, _PackingMap) and "weight.header" in each.weights_map:
            each.weights_map = _PackingMap(layer, each)


def offloading_hook(module: Any) -> Any:
    """accelerate's hook that holds the module's weights, or None if they are not offloaded."""
    return next(iter(_offloading(getattr(module, "_hf_hook", None))), None)
