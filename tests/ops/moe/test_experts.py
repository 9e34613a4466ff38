"""The results of `QuantizedExperts`, on both of its back ends."""

import copy

import pytest
import torch
from torch.autograd import forward_ad

from sparsetile import QuantizedExperts
from sparsetile.ops.moe import smoothquant
from tests.ops.moe import oracle
from tests.ops.moe.oracle import FP8, INT8, row_errors
from tests.poison import poison_free_memory

both_types = pytest.mark.parametrize("dtype", [INT8, FP8], ids=["int8", "fp8"])
both_backends = pytest.mark.parametrize("backend", ["torch", "portable"], indirect=True)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter

SIZES = 4, 256, 128  # experts, hidden, intermediate


def build(device, sizes=SIZES, **options):
    every_expert = torch.arange(sizes[0]).expand(32, -1)
    calibration = [(torch.randn(32, sizes[1]), every_expert)]
    return QuantizedExperts.from_float(*oracle.float_weights(*sizes), calibration, **options).to(device)


def inputs(layer, tokens, topk=2, dtype=torch.float16):
    x, ids = torch.randn(tokens, layer.hidden).to(dtype), torch.randint(layer.experts, (tokens, topk))
    return [tensor.to(layer.header.device) for tensor in (x, ids, torch.rand(tokens, topk) + 0.1)]


def check(layer, x, ids, weights, result=None):
    """Most tokens match closely. In a few, an inner value lay near a tie and took the neighbouring step."""
    poison_free_memory(x.device)
    result = layer(x, ids, weights) if result is None else result
    assert (result.shape, result.dtype) == (x.shape, x.dtype) and result.is_contiguous()
    errors = row_errors(result, oracle.quantized_experts(x, ids, weights, layer))
    fp8 = layer.down_weight.dtype == FP8
    close = 0.02 if fp8 and x.is_cuda else 0.006 if x.dtype == torch.bfloat16 else 0.002  # A GPU's fp8 sums are short.
    assert errors.median() < close and errors.max() < (0.06 if fp8 else 0.015), errors
    return result


@both_backends
@both_types
@pytest.mark.parametrize(("sizes", "tokens"), [(SIZES, 9), (SIZES, 90), ((3, 141, 75), 20)], ids=str)
def test_matches_the_quantised_formula(backend, device, dtype, sizes, tokens):
    layer = build(device, sizes, dtype=dtype)
    check(layer, *inputs(layer, tokens))


@both_backends
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "relu"])
def test_activations(backend, device, activation):
    layer = build(device, activation=activation)
    x, ids, weights = inputs(layer, 9, dtype=torch.float32)
    errors = row_errors(layer(x, ids, weights), oracle.quantized_experts(x, ids, weights, layer))
    assert errors.median() < 1e-5 and errors.max() < 0.015  # close enough to tell the two kinds of gelu apart


@both_backends
def test_invalid_slots_add_nothing(backend, device):
    layer = build(device)
    x, _, weights = inputs(layer, 4)
    ids = torch.tensor([[0, -1], [-1, -1], [4, 2], [2**32, 2**32 + 1]], device=device)
    weights[(ids < 0) | (ids > 3)], x[1] = torch.nan, torch.nan
    assert check(layer, x, ids, weights).any(1).tolist() == [True, False, True, False]


@both_backends
@both_types
def test_a_nan_token_stays_nan_and_spares_the_others(backend, device, dtype):
    layer = build(device, dtype=dtype)
    x, _, weights = inputs(layer, 3)
    ids = torch.tensor([[0, 0], [1, 2], [0, 0]], device=device)
    clean = check(layer, x, ids, weights)
    x[0, 5] = torch.nan
    result = layer(x, ids, weights)
    assert result[0].isnan().all() and torch.equal(result[1:], clean[1:])


@both_backends
def test_experts_without_tokens_and_no_tokens_at_all(backend, device):
    layer = build(device)
    x, _, weights = inputs(layer, 8, 1)
    check(layer, x, torch.tensor([0, 2, 2, 0, 2, 2, 0, 2], dtype=torch.int32, device=device)[:, None], weights)
    assert layer(*inputs(layer, 0)).shape == (0, layer.hidden)
    assert torch.equal(layer(*inputs(layer, 8, 0)), torch.zeros_like(x))


@both_backends
def test_any_layout_gives_the_same_result(backend, device):
    layer = build(device)
    tensors = inputs(layer, 9)
    want = layer(*tensors)
    layer.down_weight.data = layer.down_weight.mT.contiguous().mT
    assert torch.equal(layer(*(tensor.T.contiguous().T for tensor in tensors)), want)


@both_backends
def test_long_lists_among_invalid_slots(backend, device, monkeypatch):
    """More slots than one step of the sort takes, and more tiles for one expert than run together."""
    layer = build(device)
    x, ids, weights = inputs(layer, 33, 128)
    ids[:, ::3], ids[:, 1::3] = 2, -1
    if device.type == "cpu":  # The interpreter would take a minute over this many rows of smooth-quant.
        monkeypatch.setitem(smoothquant._KERNELS, "portable", smoothquant._KERNELS["torch"])
    check(layer, x, ids, weights)


def test_one_compiled_graph_serves_every_length(device):
    layer = build(device)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 9):
        tensors = inputs(layer, tokens)
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            assert torch.equal(compiled(*tensors), layer(*tensors))


def test_the_operator_is_well_formed(device):
    layer = build(device)
    arguments = (*inputs(layer, 5), *layer._projections()[0], *layer._projections()[1], "silu", "")
    assert set(torch.library.opcheck(torch.ops.sparsetile.quantized_experts.default, arguments).values()) == {"SUCCESS"}


def test_autocast_sets_the_dtype_and_not_the_sums(device):
    layer = build(device)
    x, ids, weights = inputs(layer, 9, dtype=torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        result = layer(x, ids, weights)
    assert torch.equal(result, check(layer, x.bfloat16(), ids, weights))


def test_runs_with_gradients_enabled_and_refuses_tangents(device):
    layer = build(device)
    x, ids, weights = inputs(layer, 5)
    result = layer(x.clone().requires_grad_(), ids, weights)
    assert torch.equal(result, layer(x, ids, weights))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        layer(forward_ad.make_dual(x, x), ids, weights)


@both_types
def test_casts_and_copies_keep_the_values(device, dtype):
    layer = build(device, dtype=dtype)
    tensors = inputs(layer, 5)
    other = copy.deepcopy(layer).half().to(torch.bfloat16).type(torch.float64).cpu().to(device)
    assert all(tensor.dtype == layer.state_dict()[name].dtype for name, tensor in other.state_dict().items())
    assert torch.equal(other(*tensors), layer(*tensors))
    assert other.down_weight.data_ptr() != layer.down_weight.data_ptr()
    assert other.to("meta")(*(tensor.to("meta") for tensor in tensors)).shape == tensors[0].shape


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x, ids, w: (x[:, 1:], ids, w), ValueError, r"x must have shape \(tokens, 256\), got \(5, 255\)"),
        (lambda x, ids, w: (x, w, ids), TypeError, "topk_ids must have dtype"),
        (lambda x, ids, w: (x, ids, ids), TypeError, "topk_weights must have dtype"),
        (lambda x, ids, w: (x, ids, w[:, :1]), ValueError, r"topk_weights must have topk_ids' shape \(5, 2\)"),
        (lambda *all: [tensor.to("meta") for tensor in all], ValueError, "x must be on cpu like the layer"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    layer = QuantizedExperts(*SIZES)
    with pytest.raises(error, match=message):
        layer(*change(*inputs(layer, 5)))


@pytest.mark.gpu
@both_types
def test_the_largest_tiles_match_and_repeat(device, dtype):
    layer = build(device, (4, 2048, 384), dtype=dtype)
    tensors = inputs(layer, 1500, dtype=torch.bfloat16)
    first = check(layer, *tensors)
    assert all(torch.equal(layer(*tensors), first) for _ in range(50))


@pytest.mark.gpu
def test_never_waits_and_replays_on_a_new_routing(device):
    layer = build(device)
    tensors = inputs(layer, 40)
    layer(*tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = layer(*tensors)
    for old, new in zip(tensors, inputs(layer, 40), strict=True):
        old.copy_(new)
    tensors[1][:, 0], tensors[1][::3, 1] = 3, -1
    graph.replay()
    check(layer, *tensors, result)
