"""8-bit experts under transformers' expert parallelism, which gives each process a run of every layer's experts.

transformers wraps the `forward` of an experts module in the code that moves tokens and results between the processes.
That code, and the way to install it, change from release to release. So the module that it wrapped is kept, without its
weights, and passes its calls on to the 8-bit layer.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.distributed.utils import is_dtensor

from sparsetile import QuantizedExperts
from sparsetile.ops.moe.module import TENSORS
from sparsetile.ops.sparse24.pretrained import EXPERTS_METHOD

_SPLIT_BY_EXPERT, _ROUTER = "grouped_gemm", "ep_router"  # styles in transformers' plans


def local(tensor: Any) -> Tensor:
    """This process's part."""
    return tensor.to_local() if is_dtensor(tensor) else tensor


class ShardedExperts(QuantizedExperts):
    """A whole layer, whose tensors are DTensors that are sharded by expert. It takes the place of `replaced`."""

    def __init__(self, own: QuantizedExperts, mesh: Any, replaced: Any) -> None:
        from torch.distributed.tensor import DTensor, Shard

        def sharded(tensor: Tensor) -> Tensor:
            return DTensor.from_local(tensor.detach(), mesh, [Shard(0)])

        sizes, weight = (own.experts * mesh.size(), own.hidden, own.intermediate), own.down_weight
        super().__init__(*sizes, dtype=weight.dtype, activation=own.activation, device="meta")
        self.header = own.header.new_tensor(self._description(weight.dtype).header())
        for name in TENSORS:
            tensor = sharded(getattr(own, name))
            setattr(self, name, nn.Parameter(tensor, requires_grad=False) if name in self._parameters else tensor)
        self._exchange = replaced.forward
        replaced._parameters.clear()
        # The results are summed only if the module has a sharded parameter.
        replaced._parameters["sharded"] = nn.Parameter(sharded(own.header), requires_grad=False)
        replaced.config, replaced.run_own = SimpleNamespace(_experts_implementation=EXPERTS_METHOD), self._run_own

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        return self._exchange(x, topk_ids, topk_weights)

    def _run_own(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """The ids count from this process's first expert."""
        return self._run(x, ids, weights, [local(getattr(self, name)) for name in TENSORS])

    def gathered_weights(self) -> Iterator[tuple[str, Tensor]]:
        """The whole weights, for `save_pretrained`. They travel as bytes, since gloo knows no fp8."""
        for name, weight in self.named_parameters():
            part, mesh = local(weight).view(torch.int8), weight.device_mesh  # type: ignore[attr-defined]
            parts = part.new_empty(mesh.size(), *part.shape)
            dist.all_gather(list(parts), part, mesh.get_group())
            yield name, parts.flatten(0, 1).cpu().view(weight.dtype)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> NoReturn:
        raise TypeError("these experts are split among processes; call the model's save_pretrained in each of them")

    def take(self, experts: range) -> NoReturn:
        raise TypeError("these experts are split among processes already; load the model in one to take a slice")


def run_experts(module: Any, *arguments: Any, **options: Any) -> Tensor:
    """The entry in `ExpertsInterface`."""
    if not hasattr(module, "run_own"):
        raise ValueError(
            f"{type(module).__name__} has float weights, but its configuration is that of a compressed model; "
            "load that model with from_pretrained, and keep the quantization_config in its config.json"
        )
    return module.run_own(*arguments, **options)


def plan_sharding(model: PreTrainedModel) -> None:
    """Makes the model's plans split the 8-bit tensors wherever they would split the float ones by expert."""
    for plan in filter(None, (model._tp_plan, model._ep_plan)):
        for rule, style in list(plan.items()):
            if style == _SPLIT_BY_EXPERT and rule.endswith(".gate_up_proj"):
                module = rule.removesuffix(".gate_up_proj")
                del plan[rule]
                plan.pop(f"{module}.down_proj", None)
                plan |= {f"{module}.{name}": style for name in TENSORS}


def has_local_ids(model: PreTrainedModel) -> bool:
    """Whether the routers count the ids from this process's first expert, as they do in transformers 5.17."""
    if model._device_mesh is None:
        return False
    plans = filter(None, (model._tp_plan, model._ep_plan))
    rules = [rule for plan in plans for rule, style in plan.items() if style == _ROUTER]
    wrapped = [name for name, module in model.named_modules() if "forward" in vars(module)]
    return any(fnmatchcase(name, rule) for name in wrapped for rule in rules)


def mesh_of(experts: nn.Module) -> Any:
    """The processes that share the experts, or None if this one has them all. Raises ValueError for another split."""
    weights: list[Any] = [weight for weight in experts.parameters(recurse=False) if is_dtensor(weight)]
    if not weights:
        return None
    if getattr(experts, "_is_fsdp_managed_module", False):
        raise ValueError("8-bit experts cannot be sharded by FSDP; use expert parallelism alone")
    by_expert = all(len(weight.placements) == 1 and weight.placements[0].is_shard(0) for weight in weights)
    if not by_expert or "forward" not in vars(experts):
        raise ValueError("each expert is split among the processes; load the model with expert parallelism")
    return weights[0].device_mesh


@contextmanager
def together(mesh: Any) -> Iterator[None]:
    """A ValueError in one of the mesh's processes is raised in all, so that none goes on to wait for it."""
    if mesh is None:
        yield
        return
    failure, failures = None, [""] * mesh.size()
    try:
        yield
    except ValueError as error:
        failure = error
    dist.all_gather_object(failures, str(failure or ""), mesh.get_group())
    if failure:
        raise failure
    for rank, message in enumerate(failures):
        if message:
            raise ValueError(f"in process {rank}: {message}")
