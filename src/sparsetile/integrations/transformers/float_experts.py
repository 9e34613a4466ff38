"""Finds a model's experts, and checks that they compute what `QuantizedExperts` does."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.integrations import moe

from sparsetile.integrations.transformers.expert_parallel import local
from sparsetile.runtime.numerics import ACTIVATIONS

_LACKING = {"has_bias": "biases", "has_post_expert_norm": "a norm after each expert"}


class FloatExperts(NamedTuple):
    gate_up: Tensor  # (experts, 2 * intermediate, hidden)
    down: Tensor  # (experts, hidden, intermediate)
    activation: str


def find_experts(model: nn.Module) -> list[str]:
    """The names of the modules that follow transformers' experts interface."""
    return [
        name for name, module in model.named_modules() if hasattr(module, "_apply_gate") and hasattr(module, "has_gate")
    ]


def read_experts(name: str, module: Any) -> FloatExperts:
    """Those that this process holds. Raises ValueError for experts of another form."""
    features = [feature for flag, feature in _LACKING.items() if getattr(module, flag, False)]
    if not module.has_gate:
        features.append("no gate")
    elif type(module)._apply_gate is not moe._default_apply_gate or not module.is_concatenated:
        features.append("a gating function of their own")
    elif (activation := _activation_name(module.act_fn)) is None:
        features.append(f"an activation other than {', '.join(ACTIVATIONS)}")
    if features or activation is None:
        raise ValueError(f"cannot quantise {name}: its experts have {' and '.join(features)}")
    gate_up, down = local(module.gate_up_proj.detach()), local(module.down_proj.detach())
    return FloatExperts(*((gate_up.mT, down.mT) if module.is_transposed else (gate_up, down)), activation)


def _activation_name(function: Any) -> str | None:
    """By its values, because transformers has several classes for each. The two GELUs differ by up to 5e-4."""
    if isinstance(function, nn.Module) and any(True for _ in function.parameters()):
        return None
    x = torch.linspace(-16, 16, 129, dtype=torch.float32, device="cpu")
    values = function(x.clone())
    return next((name for name, ours in ACTIVATIONS.items() if torch.allclose(values, ours(x), atol=1e-5)), None)
