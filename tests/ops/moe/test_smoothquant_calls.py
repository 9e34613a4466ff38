"""`moe_smoothquant` under PyTorch's machinery, and its errors."""

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from sparsetile import moe_smoothquant, use_backend
from tests.ops.moe.oracle import FP8, INT8, assert_quantized, routed, same_bytes

X, SMOOTH, IDS = torch.ones(3, 8), torch.ones(4, 8), torch.zeros(3, 2, dtype=torch.int32)
Q, SCALES = torch.ones(6, 8, dtype=INT8), torch.ones(6)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": X.tolist()}, TypeError, "x must be a tensor, got list"),
        ({"x": X.double()}, TypeError, "x must have dtype .* got torch.float64"),
        ({"x": X.to_sparse()}, TypeError, "x must be a dense tensor"),
        ({"x": X[None]}, ValueError, r"x must have shape \(tokens, hidden\), got \(1, 3, 8\)"),
        ({"smooth": SMOOTH.half()}, TypeError, "smooth must have dtype torch.float32"),
        ({"smooth": SMOOTH.T}, ValueError, r"smooth must have shape \(experts, 8\)"),
        ({"smooth": torch.ones(31)}, ValueError, r"got \(31,\)"),
        ({"smooth": SMOOTH.to("meta")}, ValueError, "smooth must be on cpu with the other tensors, got meta"),
        ({"topk_ids": IDS.float()}, TypeError, "topk_ids must have dtype torch.int32 or torch.int64"),
        ({"topk_ids": IDS.T}, ValueError, r"topk_ids must have shape \(3, top-k\), got \(2, 3\)"),
        ({"topk_ids": IDS[:, :1].expand(3, 2**29)}, ValueError, "split the tokens"),
        ({"dtype": torch.uint8}, TypeError, "dtype must be torch.int8 or torch.float8_e4m3fn, got torch.uint8"),
        ({"out": Q}, TypeError, "out must be a pair"),
        ({"out": (Q, SCALES), "dtype": FP8}, TypeError, "out's q must have dtype torch.float8_e4m3fn"),
        ({"out": (Q, SCALES[:5])}, ValueError, r"out's scales must have shape \(6,\), got \(5,\)"),
        ({"out": (Q.as_strided((6, 8), (7, 1)), SCALES)}, ValueError, "out's q .* must not share memory"),
        ({"out": (Q, SCALES[:1].expand(6))}, ValueError, "out's scales .* must not share memory"),
        ({"out": (Q, SCALES.clone().requires_grad_())}, ValueError, "must not require a gradient"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(change, error, message):
    with pytest.raises(error, match=message):
        moe_smoothquant(**{"x": X, "smooth": SMOOTH, "topk_ids": IDS} | change)
    assert (Q == 1).all() and (SCALES == 1).all()


def test_a_forced_back_end_that_cannot_run_says_why():
    with use_backend("hopper"), pytest.raises(ValueError, match="does not support cpu tensors"):
        moe_smoothquant(X, SMOOTH, IDS)


def test_the_operator_is_well_formed(device):
    x, smooth, ids = routed(3, 1096, 4, 2, device)
    out = x.new_zeros(6, 1096, dtype=INT8), smooth.new_zeros(6)
    for name, given in (("moe_smoothquant", (None, None)), ("moe_smoothquant_", out)):
        results = torch.library.opcheck(getattr(torch.ops.sparsetile, name).default, (x, smooth, ids, *given, INT8, ""))
        assert set(results.values()) == {"SUCCESS"}


def test_lazy_tensors_and_subclasses_give_their_values(backend, device):
    x, smooth, ids = routed(2, 72, 4, 2, device)
    assert_quantized(moe_smoothquant(torch._neg_view(x), smooth, AsyncCollectiveTensor(ids)), -x, smooth, ids)
    assert not moe_smoothquant(torch._efficientzerotensor(x.shape, device=device), smooth, ids)[1].any()
    q, scales = x.new_zeros(4, 72, dtype=INT8), smooth.new_zeros(4)
    moe_smoothquant(x, smooth, ids, out=(q, torch._neg_view(scales)))
    assert_quantized((q, -scales), x, smooth, ids)


@pytest.mark.parametrize("dtype", [INT8, FP8], ids=str)
def test_one_compiled_graph_serves_every_length(device, dtype):
    def twice(x, smooth, ids, out):
        moe_smoothquant(x, smooth.flatten(), ids, dtype=dtype, out=out)
        return moe_smoothquant(x, smooth, ids, dtype=dtype)

    torch.compiler.reset()
    compiled = torch.compile(twice, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 9):
        x, smooth, ids = routed(tokens, 1096, 4, 2, device)
        out = x.new_empty(2 * tokens, 1096, dtype=dtype), smooth.new_empty(2 * tokens)
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            result = compiled(x, smooth, ids, out)
        assert_quantized(result, x, smooth, ids, dtype)
        assert same_bytes(result, out)


def test_autocast_changes_nothing_and_no_gradient_is_recorded(backend, device):
    x, smooth, ids = routed(3, 1096, 4, 2, device, torch.float32)
    with torch.autocast(device.type):
        result = moe_smoothquant(x.requires_grad_(), torch.nn.Parameter(smooth), ids)
    assert not result[1].requires_grad
    assert_quantized(result, x.detach(), smooth, ids)


def test_autograd_notices_that_saved_scales_were_overwritten(backend, device):
    inputs = routed(3, 1096, 4, 2, device)
    with torch.inference_mode():
        moe_smoothquant(*inputs)
    out = moe_smoothquant(*inputs)
    loss = (out[1] * torch.ones(6, device=device, requires_grad=True)).sum()
    moe_smoothquant(*inputs, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_out_may_overlap_the_tokens(backend, device):
    x, smooth, ids = routed(3, 72, 4, 2, device)
    before, out = x.clone(), (x.view(INT8).view(6, 72), smooth.new_zeros(6))
    assert_quantized(moe_smoothquant(x, smooth, ids, out=out), before, smooth, ids)


def test_meta_tensors_give_shapes():
    q, scales = moe_smoothquant(X.to("meta"), SMOOTH.to("meta"), IDS.to("meta"))
    assert (q.shape, scales.shape, q.is_meta) == (Q.shape, SCALES.shape, True)


@pytest.mark.gpu
def test_a_graph_replays_on_new_inputs(backend, device):
    inputs = routed(40, 1096, 4, 2, device)
    moe_smoothquant(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = moe_smoothquant(*inputs)
    for old, new in zip(inputs, routed(40, 1096, 4, 2, device), strict=True):
        old.copy_(new)
    graph.replay()
    assert_quantized(result, *inputs)
