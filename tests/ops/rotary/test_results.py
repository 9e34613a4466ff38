import pytest
import torch

import sparsetile
from sparsetile.ops.rotary.api import rotary
from tests.ops.rotary import oracle

pytestmark = pytest.mark.parametrize("backend", ["torch", "portable"], indirect=True)
NAN = -1  # in a list of positions


def ints(values, device, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


@pytest.mark.parametrize(("interleaved", "inplace"), [(False, False), (False, True), (True, False), (True, True)])
@pytest.mark.parametrize(("width", "offsets"), [(24, 0), (16, 4), (10, (3, 0, 9))])
@pytest.mark.parametrize("packed", [False, True])
def test_rotation_and_its_gradient(backend, device, interleaved, inplace, width, offsets, packed):
    lengths = (5, 0, 7) if packed else (7, 7, 7)
    positions = oracle.positions_of(lengths, offsets if isinstance(offsets, tuple) else (offsets,) * 3, device, packed)
    leaf = torch.randn(*positions.shape, 11, 24, device=device, dtype=torch.float16, requires_grad=True)
    tables, x = oracle.tables(16, width, device), leaf.clone()
    offsets = ints(offsets, device) if isinstance(offsets, tuple) else offsets
    starts = ints([0, 5, 5, 12], device) if packed else None
    with sparsetile.trace() as calls:
        out = rotary(x, *tables, offsets, starts, interleaved=interleaved, inplace=inplace)
        upstream = torch.randn_like(x)
        offsets += 1
        (gradient,) = torch.autograd.grad(out, leaf, upstream)
    assert [(call.operation, call.backend) for call in calls] == [("rotary", backend)] * 2
    assert (out is x) == inplace and (inplace or torch.equal(x, leaf))
    expected = oracle.rotated(leaf, *tables, positions, interleaved)
    oracle.assert_matches(out, expected)
    oracle.assert_matches(gradient, torch.autograd.grad(expected, leaf, upstream)[0])
    assert torch.equal(out[..., width:], leaf[..., width:])


def test_any_strides_and_mixed_types(backend, device):
    whole = torch.randn(3, 10, 2, 5, 2, device=device, dtype=torch.float16)
    x, before = whole[..., 0].permute(2, 3, 0, 1), whole.clone()
    cos, sin = oracle.tables(9, 8, device, torch.float32)
    offsets = ints([[4, 0], [1, 0]], device, torch.int64)[:, 0]
    expected = oracle.rotated(x, cos, -sin, oracle.positions_of((5, 5), (4, 1), device, False), False)
    out = rotary(x, cos.T.contiguous().T, sin, offsets, conjugate=True)
    assert out.is_contiguous()
    oracle.assert_matches(out, expected)
    rotary(x, cos, sin, offsets, conjugate=True, inplace=True)
    assert torch.equal(x, out) and torch.equal(whole[..., 1], before[..., 1])


def test_many_sequences_and_tokens_outside_them(backend, device):
    lengths = torch.randint(3, (150,)).tolist()
    starts = 2 + ints([0, *lengths], device).cumsum(0)
    x, tables = torch.randn(sum(lengths) + 5, 1, 4, device=device), oracle.tables(9, 4, device, torch.float32)
    firsts = [b % 7 if n else -50 for b, n in enumerate(lengths)]  # An empty sequence's offset is no fault.
    expected = x.clone()
    expected[2:-3] = oracle.rotated(x[2:-3], *tables, oracle.positions_of(lengths, firsts, device, True), False)
    oracle.assert_matches(rotary(x, *tables, ints(firsts, device), starts), expected)


@pytest.mark.parametrize("shape", [(0, 3, 2, 8), (2, 0, 2, 8), (2, 3, 0, 8)])
def test_empty_tensors(backend, device, shape):
    x, offsets = torch.zeros(shape, device=device), ints([0] * shape[0], device)
    assert rotary(x, *oracle.tables(4, 8, device), offsets).shape == shape


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    ("offsets", "starts", "positions", "argument"),
    [
        ([4, 0], None, [[4, 5, NAN], [0, 1, 2]], "seqlen_offsets"),
        ([-1, 2**63 - 1], None, [[NAN, 0, 1], [NAN] * 3], "seqlen_offsets"),
        (3, [0, 2, 6], [3, 4, 3, 4, 5, NAN], "seqlen_offsets or cu_seqlens"),
        (0, [0, 4, 2], [0, 1, 2, 3, NAN, NAN], "cu_seqlens that fall"),
        (0, [0, 4, 2, 6], [0, 1, NAN, NAN, 2, 3], "cu_seqlens that fall"),
        (0, [0, 2, 7], [0, 1, *[NAN] * 4], "cu_seqlens that fall"),
    ],
)
def test_bad_values_give_nan_and_one_error(backend, device, unchecked, inplace, offsets, starts, positions, argument):
    positions = torch.tensor(positions, device=device)
    x, tables = torch.randn(*positions.shape, 2, 12, device=device), oracle.tables(6, 8, device)
    expected = oracle.rotated(x, *tables, positions, False).masked_fill((positions < 0)[..., None, None], torch.nan)
    offsets = ints(offsets, device, torch.int64) if isinstance(offsets, list) else offsets
    oracle.assert_matches(rotary(x, *tables, offsets, starts and ints(starts, device), inplace=inplace), expected)
    valid = torch.ones(1, 1, 1, 8, device=device)
    with pytest.raises(ValueError, match=f"rotary was given {argument}"):
        rotary(valid, *tables)
    assert rotary(valid, *tables).isfinite().all()


@pytest.mark.parametrize("inplace", [False, True])
def test_compiles_whole_for_any_length(backend, device, inplace):
    def step(x, offsets):
        return rotary(x * 2, *tables, offsets, inplace=inplace), rotary(x.detach() * 2, *tables, 1, inplace=inplace)

    tables = oracle.tables(16, 8, device, torch.float32)
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (5, 7):
        x, offsets = torch.randn(2, length, 3, 8, device=device, requires_grad=True), ints([3, 1], device)
        with torch.compiler.set_stance("fail_on_recompile" if length == 7 else "default"):
            runs = [function(x, offsets) for function in (compiled, step)]
        torch.testing.assert_close(*[(*run, *torch.autograd.grad(run[0], x, x.detach())) for run in runs])
