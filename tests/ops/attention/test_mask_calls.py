"""Masks with ranges, bits and lists under PyTorch's tools, in files, and at sizes where their memory matters."""

import copy
import io
import pickle

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import sparsetile
from sparsetile import BlockMask
from tests.ops.attention.masks import CUTTING, Masks, short_lists
from tests.ops.attention.oracle import check_forward
from tests.ops.attention.suite.problems import capture
from tests.ops.attention.test_block_mask import through_torch_save

KINDS = {name: CUTTING[name] for name in ("band", "blocks | ranges", "lists & bits", "every part")}
KINDS["own rows"] = lambda masks: masks.lists(lengths=[20, masks.queries])
each_kind = pytest.mark.parametrize("build", KINDS.values(), ids=KINDS)


def plain(known):
    return BlockMask.of(known.parts)


def attend(q, mask):
    return sparsetile.attention(q, q, q, block_mask=mask)


def never_waiting(starts, indices, keep, block=16):
    """A mask from every constructor and combination that is promised not to wait."""
    tokens = starts.shape[-1]
    i = torch.arange(tokens, device=starts.device)
    documents = BlockMask.from_ranges(starts, i + 1, tokens, block_size=block)
    window = BlockMask.from_ranges(i - 30, i + 9, tokens, block_size=block)
    chosen = BlockMask.from_indices(indices, key_blocks=keep.shape[-1], block_size=block)
    local = BlockMask.streaming(tokens, tokens, sink_blocks=1, local_blocks=1, block_size=block, device=i.device)
    either = ((documents & window) | BlockMask.from_ranges(0, i.clamp(max=3), tokens, block_size=block)) | local
    return (either | chosen) & BlockMask.from_dense(keep, block), (chosen | chosen) & documents


def arguments(tokens, device="cpu", block=16):
    blocks = -(-tokens // block)
    found = torch.randint(tokens, (2, tokens)), torch.randint(blocks, (blocks, 2)), torch.rand(blocks, blocks) < 0.8
    return [x.to(device) for x in found]


def layer(q, *tensors):
    masks = never_waiting(*tensors)
    return attend(q, masks[0]) + attend(q, masks[1])


@pytest.mark.parametrize("lengths", [(70, 100), (8300, 8500)], ids=["bytes", "lists"])
def test_they_are_built_in_one_graph_for_all_lengths(lengths):
    torch.compiler.reset()
    compiled = torch.compile(never_waiting, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in zip(lengths, ("default", "fail_on_recompile"), strict=True):
        tensors = arguments(tokens)
        with torch.compiler.set_stance(stance):
            masks = compiled(*tensors)
        for mask, expected in zip(masks, never_waiting(*tensors), strict=True):
            assert mask.parts[6:] == expected.parts[6:]
            assert all(map(torch.equal, tree_leaves(mask), tree_leaves(expected)))


@each_kind
def test_a_compiled_function_takes_masks_of_any_length(build):
    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((170, "default"), (300, "fail_on_recompile")):
        q, mask = torch.randn(2, tokens, 2, 8, requires_grad=True), build(Masks(tokens, tokens, 16, (2, 2)))
        with torch.compiler.set_stance(stance):
            out = compiled(q, plain(mask))
        check_forward(out, None, q, q, q, block_mask=mask)
        assert torch.equal(*(torch.autograd.grad(x.sum(), q)[0] for x in (out, attend(q, mask))))


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def exported(function, *inputs):
    file = io.BytesIO()
    torch.export.save(torch.export.export(Calling(function), inputs), file)
    return torch.export.load(io.BytesIO(file.getvalue())).module()


def test_an_exported_program_takes_a_mask_or_builds_one():
    q, masks = torch.randn(2, 70, 2, 8), Masks(70, 70, 16)
    first, second = (masks.blocks() | masks.band() for _ in range(2))
    check_forward(exported(attend, q, plain(first))(q, plain(second)), None, q, q, q, block_mask=second)
    tensors = arguments(70)
    assert torch.equal(exported(layer, q, *arguments(70))(q, *tensors), layer(q, *tensors))


def test_vmap_builds_masks_and_maps_over_them():
    q, entries = torch.randn(3, 1, 140, 2, 8), [arguments(140) for _ in range(3)]
    stacked = [torch.stack(tensors) for tensors in zip(*entries, strict=True)]
    with short_lists():
        expected = torch.stack([layer(x, *tensors) for x, tensors in zip(q, entries, strict=True)])
        assert torch.equal(torch.vmap(layer)(q, *stacked), expected)
        assert torch.equal(sum(torch.vmap(attend)(q, mask) for mask in torch.vmap(never_waiting)(*stacked)), expected)


@each_kind
@pytest.mark.parametrize(
    "trip",
    [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save, lambda m: tree_map(torch.clone, m)],
    ids=["deepcopy", "pickle", "weights only", "pytree"],
)
def test_copying_saving_and_moving(device, build, trip):
    known = build(Masks(70, 90, 16, (2, 2)))
    mask = trip(plain(known)).to(device)
    assert mask.device == device and mask.parts[6:] == known.parts[6:]
    assert torch.equal(mask.to_tokens(70, 90).cpu(), known.pairs)


def test_meta_tensors_give_the_shapes():
    with short_lists():
        masks = never_waiting(*arguments(140, "meta"))
    for mask in masks:
        assert mask.shape == mask.to_dense().shape == (1, 2, 9, 9) and repr(mask).endswith("(16, 16))")
        assert mask.to_tokens(140, 140).shape == (1, 2, 140, 140)
        assert attend(torch.empty(3, 140, 2, 8, device="meta"), mask).shape == (3, 140, 2, 8)


DAMAGE = {
    "no bounds": lambda p: p._replace(range_bounds=None),
    "short ranges": lambda p: p._replace(ranges=p.ranges[..., :64, :]),
    "wide ranges": lambda p: p._replace(ranges=p.ranges.long()),
    "no bits": lambda p: p._replace(bits=p.bits[:0]),
    "narrow bits": lambda p: p._replace(bits=p.bits[:, :8]),
    "short cuts": lambda p: p._replace(cuts=p.cuts[..., :2]),
    "cuts alone": lambda p: p._replace(keep=None),
    "short rows": lambda p: p._replace(keep=p.keep[..., :2]),
    "own rows": lambda p: p._replace(row_starts=torch.tensor([0, 5]).int()),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_parts_that_do_not_fit_are_refused(damage):
    mask = BlockMask.of(damage(CUTTING["every part"](Masks(70, 70, 16)).parts))
    with pytest.raises(ValueError, match="parts do not fit together"):
        attend(torch.ones(1, 70, 1, 8), mask)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1000, 70_000], ids=["bytes", "lists"])
def test_building_never_waits_and_a_graph_reads_new_values(device, tokens):
    tensors = arguments(tokens, device, 128)
    graph, masks = capture(lambda: never_waiting(*tensors, 128))  # A wait would end the capture with an error.
    for old, new in zip(tensors, arguments(tokens, device, 128), strict=True):
        old.copy_(new)
    graph.replay()
    expected = never_waiting(*(x.cpu() for x in tensors), 128)
    assert all(torch.equal(a.cpu(), b) for a, b in zip(tree_leaves(masks), tree_leaves(expected), strict=True))


def nbytes(mask):
    return sum(x.untyped_storage().nbytes() for x in tree_leaves(mask))


def test_8_blocks_a_row_for_16_million_tokens_and_32_heads_take_under_1_gb():
    tokens, blocks = 2**24, 2**17
    chosen = BlockMask.from_indices(torch.empty(32, blocks, 8, dtype=torch.int64, device="meta"), key_blocks=blocks)
    local = BlockMask.streaming(tokens, tokens, sink_blocks=1, local_blocks=7, device="meta")
    documents = BlockMask.from_ranges(*torch.empty(2, tokens, dtype=torch.int64, device="meta"), tokens)
    assert chosen.shape == (1, 32, blocks, blocks) and nbytes(chosen) == 32 * blocks * 8 * 4
    assert nbytes(documents) < 9 * tokens and nbytes(documents | documents) < 18 * tokens
    assert nbytes((chosen | local) & documents) < 1e9
