"""What a call refuses, what it launches, and how the kernel compiles."""

import pytest
import torch

import sparsetile
from sparsetile.ops.rotary.api import rotary
from tests.faults import noting
from tests.offline_triton import SHARED_BYTES, assert_fit, compile_in_subprocess
from tests.ops.attention.suite.problems import capture
from tests.ops.rotary import oracle


@pytest.mark.parametrize(
    ("shape", "width", "keywords", "message"),
    [
        ((2, 4, 1, 8), 8, {"seqlen_offsets": 3}, "positions 0 to 5, but the tokens are at 3 to 6"),
        ((2, 4, 1, 8), 8, {"seqlen_offsets": torch.tensor([0, -1])}, "tokens are at -1 to 3"),
        ((2, 4, 1, 8), 8, {"seqlen_offsets": torch.tensor([0])}, r"tensor of shape \(2,\)"),
        ((2, 4, 1, 8), 8, {"cu_seqlens": torch.tensor([0, 2])}, "x must have shape"),
        ((2, 4, 1, 8), 10, {}, "up to the head dim of 8"),
        ((8, 1, 8), 8, {"cu_seqlens": torch.tensor([0, 1, 8])}, "tokens are at 0 to 6"),
        ((8, 1, 8), 8, {"cu_seqlens": torch.tensor([0, 5, 3])}, "cu_seqlens must never fall"),
        ((8, 1, 8), 8, {"cu_seqlens": torch.tensor([[0, 5]])}, "cu_seqlens must have shape"),
    ],
)
def test_a_refused_call_writes_nothing(shape, width, keywords, message):
    x = torch.ones(shape)
    with pytest.raises(ValueError, match=message):
        rotary(x, *oracle.tables(6, width, "cpu"), inplace=True, **keywords)
    assert (x == 1).all()


def test_an_expanded_tensor_cannot_be_overwritten():
    with pytest.raises(ValueError, match="x is written to"):
        rotary(torch.ones(1, 4, 1, 8).expand(2, -1, -1, -1), *oracle.tables(6, 8, "cpu"), inplace=True)


def test_derivatives_of_any_order_and_under_vmap():
    x, tables = torch.randn(1, 2, 1, 6, dtype=torch.float64, requires_grad=True), oracle.tables(2, 4, "cpu")
    for inplace in (False, True):
        assert torch.autograd.gradgradcheck(lambda x, i=inplace: rotary(x * x, *tables, inplace=i), x)
    gradients = torch.vmap(torch.func.grad(lambda x: rotary(x, *tables).sum()))(x.detach()[None])
    torch.testing.assert_close(gradients[0], rotary(torch.ones_like(x), *tables, conjugate=True))


def test_a_rotation_in_place_keeps_the_gradient_that_a_transform_hides():
    (x, weights), tables = torch.randn(2, 3, 1, 2, 1, 6), oracle.tables(2, 4, "cpu")
    expected = rotary(weights[:, 0], *tables, conjugate=True)[:, None]

    def loss(x):
        return (torch.vmap(lambda entry: rotary(entry * 1, *tables, inplace=True))(x) * weights).sum()

    def through_an_inner_gradient(x):
        return torch.func.grad(lambda factor: factor * loss(x))(torch.ones(()))

    torch.testing.assert_close(torch.func.grad(loss)(x), expected)
    torch.testing.assert_close(torch.func.grad(through_an_inner_gradient)(x), expected)
    torch.testing.assert_close(torch.autograd.grad(loss(x.requires_grad_()), x)[0], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["torch"], indirect=True)
def test_a_valid_replay_clears_no_note(backend, device):
    x, offsets = torch.ones(1, 2, 1, 8, device=device), torch.zeros(1, dtype=torch.int32, device=device)
    tables = oracle.tables(6, 8, device)
    graph, out = capture(lambda: rotary(x, *tables, offsets))
    with noting("outside cos and sin"):
        for offset in (5, 4):
            offsets.fill_(offset)
            graph.replay()
    assert out.isfinite().all()


@pytest.mark.parametrize("inplace", [False, True])
def test_each_pass_is_one_launch(launches, inplace):
    pytest.importorskip("triton")
    x, starts = torch.zeros(9, 4, 64, requires_grad=True), torch.tensor([0, 4, 9], dtype=torch.int32)
    rotary(x.clone(), *oracle.tables(16, 32, "cpu"), starts[:2], starts, inplace=inplace).backward(x.detach())
    assert [launch.kernel.name for launch in launches] == ["sparsetile_rotary"] * 2


def launch(shape, width=128, dtype=torch.float16, offsets=0, starts=None, **options):
    with sparsetile.use_backend("portable"):
        rotary(torch.zeros(shape, dtype=dtype), *oracle.tables(64, width, "cpu", dtype), offsets, starts, **options)


def launches_to_compile():
    for shape, offset in ((2, 16, 32, 128), 0), ((1, 1, 8, 128), 1), ((3, 5, 40, 128), 16):
        launch(shape, offsets=offset)
    starts = torch.tensor([0, 4, 9], dtype=torch.int32)
    launch((9, 3, 80), 48, torch.bfloat16, starts[:2].long(), starts, interleaved=True, inplace=True)


@pytest.mark.parametrize(
    "capability", [sm if sm == 90 else pytest.param(sm, marks=pytest.mark.exhaustive) for sm in SHARED_BYTES]
)
def test_the_kernel_compiles_once_for_all_lengths(capability):
    pytest.importorskip("triton")
    kernels = compile_in_subprocess(launches_to_compile, capability)
    assert len(kernels) == 4 and len({kernel["hash"] for kernel in kernels}) == 2
    assert_fit(kernels, capability)
