"""Bad arguments, and the operator under opcheck, torch.compile, autograd and autocast."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import sparsetile
from sparsetile import select_blocks
from sparsetile.ops.attention.mask_parts import BAD_ROW, keep_as_bytes
from sparsetile.ops.attention.selection.call import Call
from tests.faults import noting
from tests.ops.attention.masks import short_lists
from tests.ops.attention.selection.scenes import assert_spoiled, check, draw, draw_packed


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"method": "mean"}, ValueError, "method must be 'antidiagonal' or 'pooled', got 'mean'"),
        ({"top_p": 0}, ValueError, "top_p must be above 0 and at most 1, got 0"),
        ({"top_p": 90}, ValueError, "top_p must be above 0 and at most 1, got 90"),
        ({"top_p": float("nan")}, ValueError, "top_p must be finite"),
        ({"top_p": "0.9"}, TypeError, "top_p must be a number"),
        ({"top_p": [0.5]}, ValueError, "each of the 2 heads, got 1"),
        ({"top_p": [0.5, 1.5]}, ValueError, "got 1.5"),
        ({"top_p": torch.ones(3)}, ValueError, r"top_p must be a number or have shape \(2,\), got \(3,\)"),
        ({"top_p": torch.tensor([0.5, -1])}, ValueError, "got -1.0 for head 1"),
        ({"top_p": torch.ones(2, dtype=torch.int32)}, TypeError, "top_p must have dtype"),
        ({"top_p": torch.ones(2, device="meta")}, ValueError, "top_p must be on cpu"),
        ({"top_k": 0}, ValueError, "top_k must be at least 1"),
        ({"top_k": 0.5}, TypeError, "top_k must be an int"),
        ({"top_k": [3]}, ValueError, "top_k must be a number or hold one for each of the 2 heads, got 1"),
        ({"top_k": [3, 0]}, ValueError, "top_k must be at least 1"),
        ({"top_k": torch.tensor([3, 0])}, ValueError, "top_k must be at least 1, got 0 for head 1"),
        ({"top_k": torch.ones(2)}, TypeError, "top_k must have dtype"),
        ({"top_k": torch.ones(3).int()}, ValueError, r"top_k must be a number or have shape \(2,\)"),
        ({"top_k": [3, 3], "share_heads": True, "k": torch.zeros(1, 9, 1, 16)}, ValueError, "the 1 KV heads, got 2"),
        ({"share_heads": 1}, TypeError, "share_heads must be True or False"),
        ({"return_scores": None}, TypeError, "return_scores must be True or False"),
        ({"stride": 4}, ValueError, "stride must be 8 or 16, got 4"),
        ({"block_size": 48}, ValueError, "block_size must be 16, 32 or a multiple of 64"),
        ({"causal": "yes"}, TypeError, "causal must be True or False"),
        ({"lookahead": 0}, TypeError, "lookahead must be True or False"),
        ({"scale": float("inf")}, ValueError, "scale must be finite"),
        ({"max_seqlen_q": 5, "max_seqlen_k": 5}, ValueError, "got no cu_seqlens_q and no cu_seqlens_k"),
        ({"k": torch.zeros(1, 9, 2, 8).half()}, ValueError, "k must have q's head dim 16, got 8"),
        ({"k": torch.zeros(1, 2, 9, 16).half()}, ValueError, "2 heads must be a multiple of the 9 heads"),
        ({"k": torch.zeros(1, 9, 2, 16)}, TypeError, "k must have dtype torch.float16"),
        ({"q": None}, TypeError, "q must be a tensor"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    q, k = draw("cpu", 9, 9, heads=(2, 2))
    with pytest.raises(error, match=message):
        select_blocks(**{"q": q, "k": k} | options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cu_seqlens_q": torch.tensor([0, 9, 5])}, "cu_seqlens_q must not decrease"),
        ({"cu_seqlens_k": torch.tensor([0, 5, 99])}, "cu_seqlens_k must lie within k's 12 tokens"),
        ({"cu_seqlens_k": torch.tensor([0, 5])}, "cu_seqlens_k must have 3 entries"),
        ({"max_seqlen_k": 6}, "max_seqlen_k must be at least the longest sequence, 7"),
    ],
)
def test_bad_packing_is_named(change, message):
    q, k, packing = draw_packed("cpu", [5, 7], [5, 7])
    with pytest.raises(ValueError, match=message):
        select_blocks(q, k, **packing | change)


STARTS = [0, 20, 30, 50, 70, 100]
BAD_PACKINGS = {  # The argument, its value, and the sequences that it spoils.
    "a fall": ("cu_seqlens_q", [0, 20, 60, 50, 70, 100], [1, 2, 3]),
    "past the end": ("cu_seqlens_k", [0, 20, 30, 50, 70, 101], [4]),
    "negative": ("cu_seqlens_k", [-(10**6), 20, 30, 50, 70, 100], [0]),
    "two, far apart": ("cu_seqlens_q", [0, -1, 30, 50, 70, 2**40], [0, 1, 2, 3, 4]),
    "runs that overlap": ("cu_seqlens_q", [0, 40, 45, 5, 10, 30], [0, 1, 2, 3, 4]),
    "extremes": ("cu_seqlens_k", [2**31 - 1, -(2**31), 2**31 - 1, 50, 70, 100], [0, 1, 2, 3]),
    "too many queries": ("max_seqlen_q", 29, [4]),
    "too many keys": ("max_seqlen_k", 17, [0, 2, 3, 4]),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("name", "value", "spoiled"), BAD_PACKINGS.values(), ids=BAD_PACKINGS)
def test_bad_lengths_mark_their_sequences_and_no_others(backend, device, unchecked, name, value, spoiled):
    lengths = torch.tensor(STARTS).diff().tolist()
    q, k, packing = draw_packed(device, lengths, lengths)
    options = {"method": "pooled" if len(spoiled) % 2 else "antidiagonal", "block_size": 16, "top_k": 1}
    expected = check(q, k, packing, **options)
    packing[name] = torch.tensor(value, device=device) if isinstance(value, list) else value
    with noting(f"call, select_blocks was given (a )?{name} [^;]*$"):
        mask = select_blocks(q, k, **packing, **options)
    assert_spoiled(mask, expected, spoiled)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("listed", [False, True], ids=["bytes", "lists"])
def test_every_row_of_a_sequence_that_is_too_long_is_marked(backend, device, unchecked, listed):
    q, k, packing = draw_packed(device, [9, 63, 1, 40], [70, 70, 70, 70])
    with short_lists(), noting("max_seqlen_q"):
        mask = select_blocks(q, k, **packing | {"max_seqlen_q": 62}, block_size=16, top_k=1 if listed else 2)
    marked = keep_as_bytes(mask.parts)[:, 0] == BAD_ROW
    assert mask.parts.listed == listed and marked[1].all() and not marked[[0, 2, 3]].any()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("share", [0, 1.5, torch.nan])
def test_a_bad_top_p_marks_its_head(backend, device, unchecked, share):
    q, k = draw(device, 20, 40, batch=2, heads=(2, 1))
    with noting("select_blocks was given a top_p"):
        keep = select_blocks(q, k, top_p=torch.tensor([share, 1], dtype=torch.float16, device=device)).keep
    assert keep.flatten().tolist() == [2, 1, 2, 1]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_bad_top_k_or_length_marks_its_rows_and_their_scores(backend, device, unchecked):
    q, k, packing = draw_packed(device, [9, 9], [40, 60], heads=(2, 1))
    options = packing | {"top_k": torch.tensor([1, -(2**40)], device=device), "max_seqlen_k": 50}
    with noting("select_blocks was given a top_k"):
        mask, scores = select_blocks(q, k, **options, return_scores=True)
    assert keep_as_bytes(mask.parts).flatten().tolist() == [1, BAD_ROW, BAD_ROW, BAD_ROW]
    assert scores.flatten().nan_to_num(-1).tolist() == pytest.approx([1, -1, -1, -1])


def test_flops_count_the_scores():
    with FlopCounterMode(display=False) as counter:
        select_blocks(*draw("meta", 64, 160, heads=(4, 2), dim=32))
    assert counter.get_total_flops() == 2 * 4 * (64 // 16) * (160 // 16) * 16 * 32


def test_a_forced_back_end_names_what_it_lacks(device):
    with sparsetile.use_backend("portable"), pytest.raises(ValueError, match="does not support float64"):
        select_blocks(*draw(device, 9, 9, dtype=torch.float64))


def test_opcheck(device):
    q, k, packing = draw_packed(device, [40, 7], [90, 7], heads=(2, 1))
    starts, shares = [packing[f"cu_seqlens_{side}"].int() for side in "qk"], torch.tensor([0.5, 0.9], device=device)
    scalars = 40, 90, 3, 1.0, "antidiagonal", True, True, False, True, 16, 16, 16, 0.25, 1.0, "fp16", ""
    call = Call(q, k, *starts, shares, starts[0][1:], None, None, None, *scalars)
    assert set(torch.library.opcheck(torch.ops.sparsetile.select_blocks.default, tuple(call)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("packed", [False, True])
def test_compiles_once_for_all_sizes(device, packed):
    def inputs(batch, queries, keys):
        if packed:
            return draw_packed(device, [queries, *[9] * batch], [keys, *[9] * batch], heads=(4, 2))
        return draw(device, queries, keys, batch=batch, heads=(4, 2))

    torch.compiler.reset()
    compiled = torch.compile(select_blocks, fullgraph=True, dynamic=True, backend="aot_eager")
    options = {"causal": True, "block_size": 32, "top_p": [0.5, 0.6, 0.7, 1.0] if packed else 0.7}
    options |= {"return_scores": packed, "share_heads": not packed}
    check(*inputs(5, 128, 196), select=compiled, top_k=5 if packed else [5, 3], **options)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(*inputs(6, 257, 300), select=compiled, top_k=7 if packed else [7, 4], **options)


def test_trains_in_one_compiled_graph_with_attention(device):
    def layer(q, k):
        mask = select_blocks(q, k, causal=True, block_size=64, top_k=3)
        return sparsetile.attention(q, k, k, block_mask=mask, causal=True, deterministic=True)

    torch.compiler.reset()
    inputs = [x.requires_grad_() for x in draw(device, 300, 300)]
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(torch.autograd.grad(run(*inputs).sum(), inputs) for run in (compiled, layer)))


def test_autocast_casts_the_inputs_and_nothing_else(device):
    q, k = draw(device, 300, 2000, dtype=torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        keep = select_blocks(q, k.half(), block_size=16).keep
    assert torch.equal(keep, select_blocks(q.bfloat16(), k.bfloat16(), block_size=16).keep)


def test_meta_tensors_give_the_shape():
    assert select_blocks(*draw("meta", 300, 129, batch=2, heads=(4, 2))).shape == (2, 4, 3, 2)


def test_a_long_mask_grows_with_the_blocks_that_it_can_keep():
    mask = select_blocks(*torch.empty(2, 1, 2**24, 32, 8, device="meta"), top_k=8, causal=True)
    assert mask.shape == (1, 32, 2**17, 2**17) and mask.keep.nbytes == 32 * 2**17 * 8 * 4
    assert mask.parts.mask_width == 8


def test_a_packed_mask_grows_with_its_sequences_own_rows():
    (q, k), starts = torch.empty(2, 2**16 + 1000 * 128, 4, 8, device="meta"), torch.empty(1002, device="meta").int()
    mask = select_blocks(q, k, cu_seqlens_q=starts, cu_seqlens_k=starts, max_seqlen_q=2**16, max_seqlen_k=2**16)
    assert mask.shape == (1001, 4, 512, 512) and mask.keep.nbytes <= 2 * (512 + 1000) * 4 * 512
