"""Attention on DTensors. The placements of q say how the work is split, and everything else is brought into line."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from sparsetile.integrations.distributed import exchange, shards
from sparsetile.integrations.distributed.plan import ContextPlan, agreed_work, make_plan
from sparsetile.integrations.distributed.work import heads_differ
from sparsetile.ops.attention import operation
from sparsetile.ops.attention.call import Call
from sparsetile.runtime.checks import is_recording

Dims = dict[str, int]
"""The dimensions of a tensor that run over "batch", "tokens" and "heads", for those of them that are to be split."""


def register() -> None:
    """Make `sparsetile.attention` and `attention_varlen` take DTensors. Calls on ordinary tensors do not change."""
    operation.FORWARD.subclasses[DTensor] = _attend


def _chunk_sizes(size: int, parts: int) -> list[int]:
    """As `Shard` cuts a dimension: the last parts may be short or empty."""
    full = (size + parts - 1) // parts
    return [max(min(full, size - part * full), 0) for part in range(parts)]


class _Split:
    """What each dimension of the mesh splits: "batch", "tokens", "heads", or "" where it holds replicas."""

    def __init__(self, q: DTensor, dims: Dims) -> None:
        self.mesh: DeviceMesh = q.device_mesh
        coordinate = self.mesh.get_coordinate()
        if coordinate is None:
            raise ValueError("this process is not in the device mesh of q, so it cannot take part in the call")
        self.coordinate = coordinate
        self.roles = [self._role(placement, dims, q.dim()) for placement in q.placements]
        if self.roles.count("tokens") > 1:
            raise ValueError(f"q's tokens may be sharded over one mesh dimension, got {q.placements}; flatten the mesh")

    @staticmethod
    def _role(placement: Placement, dims: Dims, rank: int) -> str:
        if placement.is_replicate() or placement.is_partial():
            return ""
        for role, dim in dims.items():
            if type(placement) is Shard and placement.dim % rank == dim:
                return role
        choices = ", ".join([f"Shard({dim}) for {role}" for role, dim in dims.items()])
        raise ValueError(f"q's placements must be Replicate, Partial or {choices}; got {placement!r}")

    def parts(self, role: str) -> int:
        count = 1
        for dim, own in enumerate(self.roles):
            count *= self.mesh.size(dim) if own == role else 1
        return count

    def span(self, role: str, size: int) -> tuple[int, int]:
        """The start and length of this process's part of a dimension."""
        start = 0
        for dim, own in enumerate(self.roles):
            if own == role:
                sizes = _chunk_sizes(size, self.mesh.size(dim))
                start, size = start + sum(sizes[: self.coordinate[dim]]), sizes[self.coordinate[dim]]
        return start, size

    def shard_number(self) -> int:
        """The same on replicas, and different on all other processes."""
        number = 0
        for dim, role in enumerate(self.roles):
            number = number * self.mesh.size(dim) + self.coordinate[dim] if role else number
        return number

    def placements(self, dims: Dims, elsewhere: Placement) -> list[Placement]:
        return [Shard(dims[role]) if role in dims else elsewhere if role else Replicate() for role in self.roles]

    def local(self, tensor: Tensor, dims: Dims) -> Tensor:
        """This process's part. An ordinary tensor counts as replicated. Shards that read one part add up gradients."""
        if not isinstance(tensor, DTensor):
            if not tensor.requires_grad:
                for role, dim in dims.items():
                    tensor = tensor.narrow(dim, *self.span(role, tensor.shape[dim]))
                return tensor
            tensor = DTensor.from_local(tensor, self.mesh)
        placed = tensor.redistribute(self.mesh, self.placements(dims, Replicate()))
        return placed.to_local(grad_placements=self.placements(dims, Partial()))

    def whole(self, local: Tensor, dims: Dims, shape: Sequence[int]) -> DTensor:
        strides = [1]
        for size in shape[:0:-1]:
            strides.insert(0, strides[0] * max(size, 1))
        placements = self.placements(dims, Replicate())
        return DTensor.from_local(local, self.mesh, placements, shape=torch.Size(shape), stride=tuple(strides))

    def same_on_replicas(self, state: Tensor) -> Tensor:
        """Replicas must drop the same entries, even if their generators were seeded differently."""
        if self.parts("") == 1:
            return state
        placements = [Replicate() if role else Partial("max") for role in self.roles]
        return self.local(DTensor.from_local(state, self.mesh, placements), {})


def _check_mesh(call: Call, mesh: DeviceMesh) -> None:
    for name in ("k", "v"):
        if not isinstance(getattr(call, name), DTensor):
            raise TypeError(f"{name} must be a DTensor like q, got an ordinary tensor; use DTensor.from_local")
    for name, value in zip(Call._fields, call, strict=True):
        if isinstance(value, DTensor) and value.device_mesh != mesh:
            raise ValueError(f"{name} must be on q's device mesh {mesh}, got {value.device_mesh}")


def _local_call(call: Call, split: _Split, dims: Dims) -> Call:
    heads, kv_heads = (operator.index(x.shape[-2]) for x in (call.q, call.k))  # Numbers, even under torch.compile

    def by_key_head(tensor: Tensor, dims: Dims) -> Tensor:
        if heads == kv_heads or kv_heads % split.parts("heads") == 0:
            return split.local(tensor, dims)
        # The shards of q cut through groups, so each takes the key heads that it reads from a whole copy.
        first, count = split.span("heads", heads)
        read = shards.key_heads(range(first, first + count), heads // kv_heads)
        others = {role: dim for role, dim in dims.items() if role != "heads"}
        return shards.pick(split.local(tensor, others), dims["heads"], read)

    def own_part(option: Tensor, batch_dim: int | None, head_dim: int | None) -> Tensor:
        axes = (("batch", batch_dim, call.batch), ("heads", head_dim, heads))
        own = {role: dim for role, dim, size in axes if dim is not None and option.shape[dim] == size}
        if head_dim is not None and "heads" not in own and option.shape[head_dim] != 1:
            return by_key_head(option, {**own, "heads": head_dim})
        return split.local(option, own)

    k, v = (by_key_head(x, dims) for x in (call.k, call.v))
    local = shards.cut_options(call, own_part)._replace(q=split.local(call.q, dims), k=k, v=v)
    if local.row_starts is not None and len(local.row_starts) > 2:
        first, count = split.span("batch", call.batch)
        local = local._replace(row_starts=local.row_starts[first : first + count + 1])
    if call.seed_offset is not None:
        local = local._replace(seed_offset=split.same_on_replicas(split.local(call.seed_offset, {})))
    return shards.with_own_dropout(local, split.shard_number())


def _context_plan(local: Call, split: _Split) -> ContextPlan:
    dim = split.roles.index("tokens")
    group, ranks = split.mesh.get_group(dim), split.mesh.size(dim)
    recording = is_recording(local.q)
    work = agreed_work(local, group) if heads_differ(local) and not recording else [1.0] * local.q.shape[2]
    tokens_q, tokens_k = _chunk_sizes(local.max_seqlen_q, ranks), _chunk_sizes(local.max_seqlen_k, ranks)
    return make_plan(group, tokens_q, tokens_k, work, local.k.shape[2])


def _attend(call: Call) -> tuple[Tensor, Tensor]:
    """`call` has been checked against the global shapes, so every process refuses the same calls."""
    assert isinstance(call.q, DTensor)
    dims = {"heads": 1} if call.packed else {"batch": 0, "tokens": 1, "heads": 2}
    lse_dims = {"heads": 0} if call.packed else {"batch": 0, "tokens": 2, "heads": 1}
    split = _Split(call.q, dims)
    _check_mesh(call, split.mesh)
    local = _local_call(call, split, dims)
    if "tokens" in split.roles:
        out, lse = exchange.attend(local, _context_plan(local, split), with_lse=True)
    else:
        out, lse = operation.FORWARD(local)
    return split.whole(out, dims, call.out_shape), split.whole(lse, lse_dims, call.lse_shape)
