"""Every back end against the oracle."""

import random

import pytest
import torch

from sparsetile import softmax, softmax_backward
from tests.ops.softmax import oracle

pytestmark = pytest.mark.usefixtures("backend")

NAN, INF = torch.nan, torch.inf


def check_both(x, **options):
    """Checks forward and backward, out of place and in place, and returns the probabilities and the gradient."""
    before, scale = x.clone(), options.get("scale", 1.0)
    probs = softmax(x, **options)
    torch.testing.assert_close(x, before, rtol=0, atol=0, equal_nan=True)
    oracle.assert_forward(probs, x, **options)
    grad = torch.randn_like(probs).masked_fill(probs == 0, NAN)
    result = softmax_backward(grad, probs, scale=scale)
    oracle.assert_backward(result, grad, probs, scale)
    assert softmax(x, inplace=True, **options) is x
    oracle.assert_forward(x, before, **options)
    assert softmax_backward(grad, probs, scale=scale, inplace=True) is grad
    assert torch.equal(grad, result)
    return probs, result


def check_causal(x, offset):
    options = {"causal": True, "causal_offset": offset}
    x[oracle.forward(x, **options) == 0] = NAN
    oracle.assert_forward(softmax(x, **options), x, **options)


def keep(*shape, device):
    return (torch.rand(shape) < 0.7).to(device)


@pytest.mark.parametrize("width", [1, 33, 64, 511, 513, 2048, 2049, 65537])
def test_seven_rows_match_and_a_hidden_one_gives_zeros(randn, width):
    x = randn(7, width) * 3
    mask = keep(7, width, device=x.device)
    mask[:, 0], mask[4] = True, False
    probs, grad = check_both(x.masked_fill(~mask, NAN), mask=mask, scale=0.5)
    assert not probs[4].any() and not grad[4].any()
    assert probs[[0, 1, 2, 3, 5, 6]].any(-1).all()


def test_only_the_last_two_of_131072_columns_are_finite(device):
    x = torch.full((2, 131072), -INF, dtype=torch.float16, device=device)
    x[0, -2:] = 0
    probs = softmax(x)
    assert probs[0, -2:].tolist() == [0.5, 0.5]
    assert probs.count_nonzero() == 2


@pytest.mark.parametrize("width", [200, 203])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_other_dtypes(randn, backend, device, dtype, width):
    if (backend, device.type, dtype) == ("portable", "cpu", torch.bfloat16):
        pytest.skip("Triton's interpreter has no bfloat16")
    check_both(randn(2, 5, width, dtype=dtype), mask=randn(2, 1, width, dtype=dtype), scale=-1.5)


@pytest.mark.parametrize("leading", [(), (1, 1, 1), (2, 1, 1), (3, 1), (5,), (2, 1, 5), (2, 3, 5)], ids=str)
def test_masks_broadcast(randn, leading):
    for width in 64, 67:
        x = randn(2, 3, 5, width)
        mask = keep(*leading, width, device=x.device)
        oracle.assert_forward(softmax(x, mask=mask), x, mask=mask)


@pytest.mark.parametrize("width", [64, 139])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.float32], ids=str)
def test_key_padding_with_causality(randn, dtype, width):
    x = randn(3, 2, 3, width)
    mask = torch.arange(width, device=x.device) < torch.tensor([[width], [17], [0]], device=x.device)
    if dtype != torch.bool:
        mask = randn(3, width, dtype=dtype).masked_fill(~mask, -INF)
    probs, _ = check_both(x, key_mask=mask, causal=True, scale=0.125)
    assert not probs[2].any() and not probs[1, ..., 17:].any()


@pytest.mark.parametrize("offset", [None, 0, 5, -3, 10**12, -(10**12)])
@pytest.mark.parametrize(("queries", "keys"), [(64, 64), (5, 139), (36, 33)])
def test_causality_hides_nan(randn, queries, keys, offset):
    check_causal(randn(2, queries, keys), offset)


@pytest.mark.parametrize("offset", [None, -2, 8190])
def test_causality_in_wide_rows(randn, offset):
    check_causal(randn(4, 40003), offset)


def test_a_vector_is_one_query(randn):
    assert softmax(randn(67), causal=True).all()
    probs, _ = check_both(randn(67), causal=True, causal_offset=2)
    assert probs.count_nonzero() == 3


def test_a_scale_of_zero_is_uniform_over_what_is_visible(randn):
    check_both(randn(5, 67), causal=True, scale=0.0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_most_negative_float_in_a_mask_stays_finite(randn, device):
    mask = torch.full((2, 64), torch.finfo(torch.float32).min, device=device)
    mask[0, 3] = 0
    probs = softmax(randn(2, 64), mask=mask)
    assert probs[0, 3] == 1 and probs[0].count_nonzero() == 1
    assert (probs[1] == 1 / 64).all()


def test_scores_may_pass_the_range_of_fp16(randn):
    x = (randn(3, 2048) * 20000).clamp(-60000, 60000)
    check_both(x, scale=8.0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("width", [67, 2049, 40003])
def test_a_visible_nan_or_infinity_spoils_its_own_row_alone(randn, width):
    x = randn(5, width)
    x[1, -1], x[2, 40], x[3], x[3, 9] = NAN, INF, -INF, NAN
    probs = softmax(x)
    assert probs[1:4].isnan().all()
    oracle.assert_forward(probs[::4], x[::4])


VIEWS = {
    "padded rows": lambda t: t[:, :9, :64],
    "ragged rows": lambda t: t[:, :9, :67],
    "long ragged rows": lambda t: t[:, :3, :131],
    "offset": lambda t: t.view(-1)[3 : 3 + 4 * 67].view(4, 67),
    "every other column": lambda t: t[:, :9, :134:2],
    "every other row": lambda t: t[:, :9:2, :67],
    "heads swapped": lambda t: t[:, :9, :64].transpose(0, 1),
    "transposed": lambda t: t[..., :5].mT,
}


@pytest.mark.parametrize("view", VIEWS)
def test_views_are_read_and_written_within_their_bounds(randn, view):
    whole = randn(2, 64, 136)
    before, outside = whole.clone(), torch.ones_like(whole, dtype=torch.bool)
    VIEWS[view](outside).fill_(False)
    probs, _ = check_both(VIEWS[view](whole), causal=True)
    assert probs.is_contiguous()
    assert torch.equal(whole[outside], before[outside])
    grad = VIEWS[view](before)
    want = grad.clone()
    oracle.assert_backward(softmax_backward(grad, VIEWS[view](whole), inplace=True), want, probs)
    assert torch.equal(whole[outside], before[outside])


def test_a_mask_may_start_anywhere(randn):
    x = randn(3, 64)
    check_both(x, mask=keep(3, 80, device=x.device)[:, 3:67])


@pytest.mark.parametrize("backend", ["torch", "portable"], indirect=True)
def test_masks_of_any_layout(randn, device):
    masks = keep(device=device), keep(5, 1, device=device), randn(67, 5).T, keep(2, 1, 2, 1, 67, device=device)
    for mask in masks:
        x = randn(2, 2, 2, 5, 67)
        oracle.assert_forward(softmax(x, mask=mask), x, mask=mask)


@pytest.mark.parametrize("backend", ["torch", "portable"], indirect=True)
def test_there_is_no_widest_row(randn):
    x = randn(1, 300_001)
    oracle.assert_forward(softmax(x, scale=4.0), x, scale=4.0)


def test_in_place_with_an_operand_that_shares_memory(randn):
    x = randn(70, 64)
    before = x.clone()
    oracle.assert_forward(softmax(x, mask=x[0], inplace=True), before, mask=before[0])
    before = x.clone()
    oracle.assert_backward(softmax_backward(x[1:], x[:-1], inplace=True), before[1:], before[:-1])


@pytest.mark.parametrize("shape", [(0,), (0, 5), (3, 0), (2, 0, 4, 8)])
def test_empty_tensors(randn, shape):
    x = randn(*shape)
    assert softmax(x, causal=True, mask=x).shape == shape
    assert softmax_backward(x, x, inplace=True) is x


@pytest.mark.parametrize("seed", range(6))
def test_random_calls(randn, device, seed):
    draw = random.Random(seed)
    shape = [*(draw.randint(1, 3) for _ in range(draw.randint(1, 3))), draw.randint(137, 143)]
    mask_shape = [draw.choice([1, size]) for size in shape[:-1]][draw.randint(0, 1) :]
    options = {"scale": draw.uniform(-2, 2), "mask": keep(*mask_shape, shape[-1], device=device)}
    if draw.random() < 0.6:
        options |= {"causal": True, "causal_offset": draw.choice([None, draw.randint(-6, 150)])}
    check_both(randn(*shape), **options)
