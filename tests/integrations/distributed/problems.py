"""Whole attention problems, which every process builds alike, and the comparison with one process's result."""

import functools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import sparsetile
from sparsetile import BlockMask
from sparsetile.ops.attention.mask_parts import LIST_END, MaskParts
from tests.ops.attention import oracle

SHAPES = {  # batch, queries, keys, heads, key heads, head dim, value dim; the tokens are in units of 1/16 of a block
    "dense": (4, 48, 48, 4, 4, 16, 16),
    "masks": (2, 70, 70, 8, 2, 16, 16),
    "one key head": (3, 41, 41, 6, 1, 16, 8),
    "odd heads": (1, 37, 53, 9, 3, 8, 16),
    "few heads": (1, 33, 33, 3, 3, 8, 8),
    "every option": (3, 50, 61, 8, 4, 16, 16),
    "streaming heads": (2, 96, 96, 8, 4, 16, 16),
    "shared options": (2, 40, 40, 4, 2, 8, 8),
    "no queries": (2, 0, 20, 4, 2, 8, 8),
    "ranges": (3, 50, 61, 8, 4, 16, 16),
    "bits and ranges": (3, 50, 61, 9, 3, 16, 16),
    "lists for key heads": (3, 50, 61, 8, 2, 16, 16),
    "rows of their own": (3, 50, 61, 8, 4, 16, 16),
}


def on_gpu():
    return dist.is_initialized() and dist.get_backend() == "nccl"


def device():
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu() else torch.device("cpu")


@functools.cache
def mesh(*shape):
    return init_device_mesh(device().type, shape or (dist.get_world_size(),))


def problem(name):
    """`(q, k, v), options`: float64 in blocks of 16 on the CPU, and bf16 in blocks of 64 on a GPU."""
    dtype, block = (torch.bfloat16, 64) if on_gpu() else (torch.float64, 16)
    batch, queries, keys, heads, kv_heads, dim, value_dim = SHAPES[name]
    queries, keys, dim, value_dim = (size * block // 16 for size in (queries, keys, dim, value_dim))
    generator = torch.Generator().manual_seed(len(name))

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(device(), dtype)

    def mask(*planes):
        density = torch.rand(*planes, 1, 1, generator=generator)
        draws = torch.rand(*planes, -(-queries // block), -(-keys // block), generator=generator)
        return BlockMask.from_dense((draws < density).to(device()), block)

    def ranges(*planes):
        starts = torch.randint(keys, (*planes, queries), generator=generator).to(device())
        return BlockMask.from_ranges(starts - block, starts + block, keys, block_size=block)

    def lists(*planes):
        """Only a far longer mask would be stored so."""
        dense = mask(*planes).to_dense()
        keep = torch.where(dense, torch.arange(dense.shape[3], device=device()), LIST_END).sort().values.int()
        return MaskParts(keep, block_q=block, block_k=block, mask_q=queries, mask_k=keys)

    def counts(*values):
        return torch.tensor(values, device=device())

    qkv = (
        normal(batch, queries, heads, dim),
        normal(batch, keys, kv_heads, dim),
        normal(batch, keys, kv_heads, value_dim),
    )
    options = {}
    if name in ("masks", "one key head", "odd heads", "few heads"):
        options = {"block_mask": mask(batch, heads), "causal": name != "one key head"}
    elif name == "every option":
        options = {
            "block_mask": mask(heads),
            "window": (counts(-1, 5, 20, 0, 33, -1, 9, 17), 30),
            "sink_tokens": counts(0, 3, 1, 4, 0, 0, 18, 2),
            "bias": normal(batch, heads, queries, keys),
            "alibi_slopes": normal(batch, heads).abs() / 8,
            "sink_logits": normal(heads),
            "softcap": 5.0,
            "scale": 0.2,
        }
    elif name == "streaming heads":
        options = {"causal": True, "window": (counts(-1, -1, -1, 8, 8, 8, 8, 8), None), "sink_tokens": 2}
    elif name == "shared options":
        shared = BlockMask.from_dense(mask().to_dense().expand(batch, heads, -1, -1), block)
        options = {"block_mask": shared, "bias": normal(keys), "alibi_slopes": normal(heads).abs() / 8}
    elif name == "ranges":
        options = {"block_mask": ranges(batch, kv_heads) | ranges() | mask(heads)}
    elif name == "bits and ranges":
        sizes = {"batch": batch, "heads": kv_heads, "block_size": block, "device": device()}
        strided = BlockMask.from_function(lambda b, h, i, j: (i + j + b) % (h + 2) == 0, queries, keys, **sizes)
        options = {"block_mask": strided & ranges(heads), "causal": True}
    elif name == "lists for key heads":
        options = {"block_mask": BlockMask.of(lists(batch, kv_heads)), "causal": True}
    elif name == "rows of their own":
        parts = lists(batch, heads)
        keep, row_starts = parts.keep.transpose(0, 1).flatten(1, 2)[None], counts(0, 4, 7, 11).int()
        options = {"block_mask": BlockMask.of(parts._replace(keep=keep, row_starts=row_starts))}
    return qkv, options


def check(function, qkv, options, *packing):
    """`function` takes and returns whole tensors. Holds out, lse and all gradients to the oracle and to one process."""
    results = oracle.check_attention(*qkv, *packing, function=function, through_lse=True, **options)
    if not on_gpu():  # In bf16 the order of the sums shows, and the oracle's rule is the measure.
        alone = oracle.evaluate(oracle.library_attention, *qkv, *packing, through_lse=True, **options)
        torch.testing.assert_close(results, alone, rtol=1e-11, atol=1e-11)


def dropout_problem(batch, heads, tokens=32):
    """Uniform attention over one-hot values, so that the output `(B, Sq, H, Sk)` shows which entries were kept."""
    dtype = torch.bfloat16 if on_gpu() else torch.float64
    q = torch.zeros(batch, tokens, heads, 16, dtype=dtype, device=device())
    v = torch.eye(tokens, dtype=dtype, device=device())[None, :, None].repeat(batch, 1, heads, 1)
    return q, q.clone(), v


def distinct_planes(out):
    """How many different dropout masks the batch entries and heads of a `dropout_problem` have."""
    return len((out != 0).transpose(1, 2).flatten(0, 1).flatten(1).unique(dim=0))


def shard_mask(state, shard, shape, p):
    """The mask that docs/guides/distributed.md promises for a shard."""
    return sparsetile.dropout_mask(state + torch.tensor([0, shard * 2**40], device=state.device), shape, p)
