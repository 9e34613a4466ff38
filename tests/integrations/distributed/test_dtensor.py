"""Attention on DTensors. Each `check_` function runs in every process of a group."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import sparsetile
from sparsetile import BlockMask
from sparsetile.integrations import distributed
from sparsetile.ops.attention import operation
from tests.integrations.distributed import problems
from tests.integrations.distributed.problems import problem

pytestmark = pytest.mark.xdist_group("distributed")

PLACEMENTS = {"batch": Shard(0), "tokens": Shard(1), "heads": Shard(2), "replicas": Replicate()}


def mesh_for(roles):
    return problems.mesh() if len(roles) == 1 else problems.mesh(2, 2)


def spread(x, roles):
    """Keeps the way back to x for gradients."""
    return DTensor.from_local(x, mesh_for(roles)).redistribute(placements=[PLACEMENTS.get(r, r) for r in roles])


def on_whole_tensors(roles, kv_roles=None, attention=sparsetile.attention):
    def whole(q, k, v, *packing, **options):
        q, k, v = spread(q, roles), spread(k, kv_roles or roles), spread(v, kv_roles or roles)
        out, lse = attention(q, k, v, *packing, return_lse=True, **options)
        assert out.placements == q.placements
        return out.full_tensor(), lse.full_tensor()

    return whole


def check_matches(name, roles, kv_roles=None):
    problems.check(on_whole_tensors(roles, kv_roles), *problem(name))


@pytest.mark.parametrize("name", problems.SHAPES)
@pytest.mark.parametrize("role", ["batch", "heads", "tokens"])
def test_matches_one_process(ranks, role, name):
    ranks.run(check_matches, name, [role])


@pytest.mark.parametrize("name", ["every option", "odd heads", "bits and ranges", "rows of their own"])
@pytest.mark.parametrize("roles", ["batch heads", "heads heads", "replicas heads", "heads tokens", "tokens batch"])
def test_two_mesh_dimensions(groups, roles, name):
    groups["gloo4"].run(check_matches, name, roles.split())


@pytest.mark.parametrize(("role", "kv_role"), [("heads", "replicas"), ("batch", "heads"), ("replicas", "tokens")])
def test_keys_follow_the_queries(ranks, role, kv_role):
    ranks.run(check_matches, "masks", [role], [kv_role])


def check_sharded_options():
    def attention(q, k, v, *, block_mask, bias, sink_logits, alibi_slopes, sink_tokens, **options):
        return sparsetile.attention(
            q,
            k,
            v,
            block_mask=BlockMask.from_dense(spread(block_mask.to_dense()[0], [Shard(0)]), block_mask.block_size),
            bias=spread(bias, [Shard(0)]),
            sink_logits=spread(sink_logits, [Shard(0)]),
            alibi_slopes=spread(alibi_slopes, [Replicate()]),
            sink_tokens=spread(sink_tokens, [Shard(0)]),
            **options,
        )

    for role in ("batch", "heads", "tokens"):
        problems.check(on_whole_tensors([role], attention=attention), *problem("every option"))


def test_options_may_be_dtensors(ranks):
    ranks.run(check_sharded_options)


def check_partial_inputs():
    qkv, options = problem("masks")
    parts = [DTensor.from_local(x / dist.get_world_size(), problems.mesh(), [Partial()]) for x in qkv]
    out = sparsetile.attention(*parts, **options)
    assert out.placements == (Replicate(),)
    torch.testing.assert_close(out.to_local(), sparsetile.attention(*qkv, **options))


def test_partial_inputs_are_summed_first(ranks):
    ranks.run(check_partial_inputs)


def check_packed():
    qkv, _ = problem("masks")
    q, k, v = (x.flatten(0, 1) for x in qkv)
    starts = torch.tensor([0, 50, 50, len(q)], dtype=torch.int32, device=q.device)
    whole = on_whole_tensors([Shard(1)], attention=sparsetile.attention_varlen)
    packing = starts, starts, len(q), len(q)
    names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
    lengths = dict(zip(names, packing, strict=True))
    selected = sparsetile.select_blocks(q, k, top_k=3, causal=True, block_size=q.shape[-1], **lengths)
    for mask in (None, selected):
        problems.check(whole, (q, k, v), {"causal": True, "block_mask": mask}, *packing)


def test_packed_sequences_shard_by_head(ranks):
    ranks.run(check_packed)


def check_no_communication(role):
    qkv, _ = problem("dense")
    q, k, v = (spread(x, [role]).requires_grad_() for x in qkv)
    mask = BlockMask.from_dense(torch.rand(4, 4, 3, 3) < 0.5, 16)
    with CommDebugMode() as communication:
        out = sparsetile.attention(q, k, v, block_mask=mask, dropout=0.1)
        out.backward(out.detach())
    assert communication.get_total_counts() == 0
    assert q.grad.placements == k.grad.placements == v.grad.placements == q.placements


@pytest.mark.parametrize("role", ["batch", "heads"])
def test_batch_and_head_shards_do_not_communicate(groups, role):
    groups["gloo2"].run(check_no_communication, role)


def check_dropout(roles):
    """Returns this process's copy of the whole output."""
    q, k, v = problems.dropout_problem(4, 4)
    if "replicas" in roles:
        torch.manual_seed(dist.get_rank())
    out = on_whole_tensors(roles)(q, k, v.requires_grad_(), dropout=0.5)[0]
    assert problems.distinct_planes(out) == 16
    assert abs((out != 0).double().mean() - 0.5) < 0.02
    out.sum().backward()
    torch.testing.assert_close(v.grad[..., 0], out.sum(1).mT)  # Backward drops what forward dropped.
    return (out != 0).cpu().numpy().tobytes()


@pytest.mark.parametrize("role", PLACEMENTS)
def test_shards_draw_different_dropout_masks_and_replicas_the_same(ranks, role):
    assert len(set(ranks.run(check_dropout, [role]))) == 1


@pytest.mark.parametrize("roles", ["batch heads", "replicas heads", "tokens replicas", "heads tokens"])
def test_dropout_on_two_mesh_dimensions(groups, roles):
    assert len(set(groups["gloo4"].run(check_dropout, roles.split()))) == 1


def check_fixed_dropout():
    qkv, state = problems.dropout_problem(2, 4), torch.tensor([3, 5])
    out = sparsetile.attention(*(spread(x, ["heads"]) for x in qkv), dropout=0.25, seed_offset=state).to_local()
    kept = (out != 0).transpose(1, 2).cpu()
    assert torch.equal(kept, problems.shard_mask(state, dist.get_rank(), kept.shape, 0.25))


def test_seed_offset_fixes_each_shards_mask(ranks):
    ranks.run(check_fixed_dropout)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(32, width, dtype=torch.float64) for width in (32, 16, 16, 32))
        self.sink_logits = nn.Parameter(torch.randn(4, dtype=torch.float64))
        self.mask = BlockMask.from_dense(torch.rand(4, 3, 3) < 0.6, 16)

    def forward(self, x):
        q, k, v = (project(x).unflatten(2, (-1, 8)) for project in (self.q, self.k, self.v))
        out = sparsetile.attention(q, k, v, block_mask=self.mask, causal=True, sink_logits=self.sink_logits)
        return self.out(out.flatten(2))


def check_tensor_parallel_layer():
    layer, x = Layer(), torch.randn(2, 40, 32, dtype=torch.float64)

    def step():
        out = layer(x)
        grads = torch.autograd.grad(out.square().sum(), list(layer.parameters()))
        return out + 0, [grad.full_tensor() if isinstance(grad, DTensor) else grad for grad in grads]

    expected = step()
    styles = {name: ColwiseParallel(use_local_output=False) for name in "qkv"}
    parallelize_module(layer, problems.mesh(), styles | {"out": RowwiseParallel()})
    torch.testing.assert_close(step(), expected)


def test_a_tensor_parallel_layer_trains_like_the_whole_one(groups):
    groups["gloo2"].run(check_tensor_parallel_layer)


def check_compiled(role):
    torch.compiler.reset()
    backend = "inductor" if problems.on_gpu() else "aot_eager"
    compiled = torch.compile(sparsetile.attention, fullgraph=True, backend=backend)
    for name in ("masks", "bits and ranges"):
        problems.check(on_whole_tensors([role], attention=compiled), *problem(name))


@pytest.mark.parametrize("role", ["heads", "tokens"])
@pytest.mark.parametrize("ranks", ["gloo2", pytest.param("nccl1", marks=pytest.mark.gpu)], indirect=True)
def test_compiles_to_one_graph(ranks, role):
    ranks.run(check_compiled, role)


def check_refusals():
    x = torch.randn(2, 32, 4, 8)
    q, channels, twice = spread(x, ["heads"]), spread(x, [Shard(3)]), spread(x, ["tokens", "tokens"])
    for error, message, qkv, options in [
        (ValueError, r"Shard\(2\) for heads; got Shard\(dim=3\)", (channels, q, q), {}),
        (ValueError, "one mesh dimension", (twice,) * 3, {}),
        (ValueError, "k must be on q's device mesh", (q, twice, q), {}),
        (TypeError, "v must be a DTensor like q", (q, q, x), {}),
        (ValueError, r"shape \(2, 4, 2, 2\)", (q,) * 3, {"block_mask": BlockMask.from_dense(torch.ones(3, 2, 2), 16)}),
    ]:
        with pytest.raises(error, match=message):
            sparsetile.attention(*qkv, **options)
    packed, starts = spread(x[0], [Shard(0)]), torch.tensor([0, 32])
    with pytest.raises(ValueError, match=r"Shard\(1\) for heads; got Shard\(dim=0\)"):
        sparsetile.attention_varlen(packed, packed, packed, starts, starts, 32, 32)
    operation.FORWARD.subclasses.clear()
    with pytest.raises(TypeError, match=r"distributed.register\(\)"):
        sparsetile.attention(q, q, q)
    distributed.register()


def test_refusals(groups):
    groups["gloo4"].run(check_refusals)
