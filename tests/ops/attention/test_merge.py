import pytest
import torch

from sparsetile import merge_attention
from tests.ops.attention.oracle import check_attention, library_attention


def in_parts(q, k, v, *, bias, sink_logits=None):
    """Attention over four runs of keys, one of them empty, merged."""
    runs = zip(*(x.tensor_split([3, 3, 11], dim) for x, dim in ((k, 1), (v, 1), (bias, -1))), strict=True)
    parts = [
        library_attention(q, keys, values, bias=seen, sink_logits=None if index else sink_logits)
        for index, (keys, values, seen) in enumerate(runs)
    ]
    return merge_attention(*zip(*parts, strict=True))


@pytest.mark.parametrize("backend", ["torch"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("sinks", [False, True], ids=["", "sink logits"])
def test_merged_parts_are_the_whole_with_gradients_and_empty_rows(backend, dtype, sinks):
    q, k, v = (torch.randn(2, tokens, 4, 8).to(dtype) for tokens in (9, 20, 20))
    seen = torch.rand(9, 20) < 0.7
    seen[0], seen[1, :11], seen[2, 3:] = False, False, False
    sink_logits = torch.randn(4).to(dtype) if sinks else None
    check_attention(q, k, v, function=in_parts, bias=seen, sink_logits=sink_logits, through_lse=True)


def test_packed_and_stacked_parts_with_distant_lses(device):
    outs, lses = torch.randn(3, 5, 2, 8, device=device), torch.randn(3, 2, 5, device=device) * 1000
    out, lse = merge_attention(outs, lses)
    torch.testing.assert_close(lse, lses.logsumexp(0))
    torch.testing.assert_close(out, torch.einsum("pht,pthd->thd", lses.double().softmax(0), outs.double()).float())


@pytest.mark.parametrize("nothing", [-torch.inf, torch.inf])
def test_an_empty_part_adds_nothing_whatever_its_output_holds(device, nothing):
    outs, lses = torch.randn(2, 2, 1, 4, device=device), torch.full((2, 1, 2), nothing, device=device)
    outs[1], outs[0, 1], lses[0, 0, 0] = torch.nan, torch.nan, 3.0
    out, lse = merge_attention(outs.requires_grad_(), lses.requires_grad_())
    assert torch.equal(out[0], outs[0, 0])
    assert not out[1].any()
    assert lse.tolist() == [[3.0, -torch.inf]]
    torch.autograd.backward((out, lse), (torch.ones_like(out), torch.ones_like(lse)))
    assert outs.grad.sum((2, 3)).tolist() == [[4, 0], [0, 0]]
    torch.testing.assert_close(lses.grad.cpu(), torch.tensor([[[1.0, 0]], [[0, 0]]]))


def test_sums_are_fp32_for_narrow_parts():
    out, lse = merge_attention(torch.ones(3, 1, 1, 4).bfloat16(), torch.full((3, 1, 1), 100).bfloat16())
    assert out.dtype == torch.bfloat16
    torch.testing.assert_close(lse, 100 + torch.full((1, 1), 3).log())


def test_compiled():
    parts = [list(torch.randn(2, *shape)) for shape in ((2, 5, 3, 8), (2, 3, 5))]
    compiled = torch.compile(merge_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*parts), merge_attention(*parts))


OUT, LSE = torch.zeros(2, 5, 3, 8), torch.zeros(2, 3, 5)


@pytest.mark.parametrize(
    ("outs", "lses", "error", "message"),
    [
        ([], [], ValueError, "at least 1; got 0 and 0"),
        ([OUT, OUT], [LSE], ValueError, "same number of parts"),
        ([OUT], [None], TypeError, "must hold floating-point tensors"),
        ([OUT[0, 0]], [LSE], ValueError, r"outs\[0\] must be \(B, Sq, H, Dv\) or"),
        ([OUT, OUT[:1]], [LSE, LSE], ValueError, r"outs\[1\] must have shape \(2, 5, 3, 8\)"),
        ([OUT], [LSE.mT], ValueError, r"lses\[0\] must have shape \(2, 3, 5\), got \(2, 5, 3\)"),
        ([OUT, OUT.half()], [LSE, LSE], TypeError, r"outs\[1\] must be torch.float32"),
        ([OUT], [LSE.to("meta")], ValueError, "part 0 must be on cpu"),
    ],
)
def test_errors(outs, lses, error, message):
    with pytest.raises(error, match=message):
        merge_attention(outs, lses)
