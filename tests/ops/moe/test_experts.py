"""The results of `QuantizedExperts`, on each of its back ends."""

import copy

import pytest
import torch
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils.flop_counter import FlopCounterMode

from sparsetile import QuantizedExperts, moe_smoothquant, trace, use_backend
from sparsetile.runtime import compiler
from sparsetile.runtime.kernel import Kernel
from tests.ops.moe import oracle
from tests.ops.moe.oracle import FP8, INT8, row_errors
from tests.poison import poison_free_memory

both_types = pytest.mark.parametrize("dtype", [INT8, FP8], ids=["int8", "fp8"])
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
    # An fp8 step is up to an eighth of its value, so one token in some thousands tips a value that moves it by over 6%.
    tipped = 0.06 if fp8 else 0.015
    assert errors.median() < close and errors.max() < 2 * tipped, errors
    assert (errors >= tipped).sum() <= len(errors) // 500, errors
    return result


@both_types
@pytest.mark.parametrize(("sizes", "tokens"), [(SIZES, 9), (SIZES, 90), ((3, 141, 75), 20)], ids=str)
def test_matches_the_quantised_formula(backend, device, dtype, sizes, tokens):
    layer = build(device, sizes, dtype=dtype)
    check(layer, *inputs(layer, tokens))


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "relu"])
def test_activations(backend, device, activation):
    layer = build(device, activation=activation)
    x, ids, weights = inputs(layer, 9, dtype=torch.float32)
    errors = row_errors(layer(x, ids, weights), oracle.quantized_experts(x, ids, weights, layer))
    assert errors.median() < 1e-5 and errors.max() < 0.015  # close enough to tell the two kinds of gelu apart


def test_invalid_slots_add_nothing(backend, device):
    layer = build(device)
    x, _, weights = inputs(layer, 4)
    ids = torch.tensor([[0, -1], [-1, -1], [4, 2], [2**32, 2**32 + 1]], device=device)
    weights[(ids < 0) | (ids > 3)], x[1] = torch.nan, torch.nan
    assert check(layer, x, ids, weights).any(1).tolist() == [True, False, True, False]


@both_types
def test_a_nan_token_stays_nan_and_spares_the_others(backend, device, dtype):
    layer = build(device, dtype=dtype)
    x, _, weights = inputs(layer, 3)
    ids = torch.tensor([[0, 0], [1, 2], [0, 0]], device=device)
    clean = check(layer, x, ids, weights)
    x[0, 5] = torch.nan
    result = layer(x, ids, weights)
    assert result[0].isnan().all() and torch.equal(result[1:], clean[1:])


def test_experts_without_tokens_and_no_tokens_at_all(backend, device):
    layer = build(device)
    x, _, weights = inputs(layer, 8, 1)
    check(layer, x, torch.tensor([0, 2, 2, 0, 2, 2, 0, 2], dtype=torch.int32, device=device)[:, None], weights)
    assert layer(*inputs(layer, 0)).shape == (0, layer.hidden)
    assert torch.equal(layer(*inputs(layer, 8, 0)), torch.zeros_like(x))


def test_any_layout_gives_the_same_result(backend, device):
    layer = build(device)
    tensors = inputs(layer, 9)
    want = layer(*tensors)
    layer.down_weight.data = layer.down_weight.mT.contiguous().mT
    assert torch.equal(layer(*(tensor.T.contiguous().T for tensor in tensors)), want)


def smoothquant_in_pytorch(steps, *forms):
    def fill(x, smooth, ids, q, scales):
        q = q.view(INT8).flatten()[: len(scales) * x.shape[1]].view(len(scales), -1)
        with use_backend("torch"):
            moe_smoothquant(x, smooth, ids.view(len(x), -1), out=(q, scales))

    steps.do(fill, *forms)


def test_long_lists_among_invalid_slots(backend, device, monkeypatch):
    """More slots than one step of the sort takes, and more tiles for one expert than run together."""
    layer = build(device)
    x, ids, weights = inputs(layer, 33, 128)
    ids[:, ::3], ids[:, 1::3] = 2, -1
    if backend == "portable" and device.type == "cpu":  # The interpreter would take a minute over this smooth-quant.
        monkeypatch.setattr("sparsetile.ops.moe.portable.smoothquant.launch", smoothquant_in_pytorch)
    check(layer, x, ids, weights)


def layer_of(values, hidden, intermediate, dtype, device):
    """One expert with the weights `values(shape)`, whose gate and up GEMMs give their terms' mean."""
    layer = QuantizedExperts(1, hidden, intermediate, dtype=dtype, activation="relu", device=device)
    for (weight, scale, smooth), terms in zip(layer._projections(), (hidden, intermediate), strict=True):
        weight.copy_(values(weight.shape).to(dtype)), scale.fill_(1 / terms), smooth.fill_(1)
    return layer


@pytest.mark.parametrize("tokens", [4, 200])
@pytest.mark.parametrize(("hidden", "intermediate"), [(14336, 128), (128, 14336), (1000, 40)])
def test_long_fp8_sums_of_values_with_mean_1(backend, device, hidden, intermediate, tokens):
    if device.type == "cpu":
        if tokens > 4:
            pytest.skip("only a GPU's tiles differ with the number of tokens")
        hidden, intermediate = min(hidden, 640), min(intermediate, 640)
    layer = layer_of(lambda shape: torch.randn(shape) + 1, hidden, intermediate, FP8, device)
    x, ids, weights = inputs(layer, tokens, 1, torch.float32)
    errors = row_errors(layer(x + 1, ids, weights), oracle.quantized_experts(x + 1, ids, weights, layer))
    assert errors.median() < 0.004 and errors.max() < 0.02  # An inner value near a tie may take the neighbouring step.


def test_an_int8_sum_past_int32_does_not_wrap(device):
    layer = layer_of(lambda shape: torch.full(shape, 127), 270336, 1, INT8, device)
    tensors = torch.ones(1, 270336), torch.zeros(1, 1, dtype=torch.int64), torch.ones(1, 1)
    tensors = [tensor.to(device) for tensor in tensors]
    torch.testing.assert_close(layer(*tensors), torch.full_like(tensors[0], 127.0**3), rtol=1e-3, atol=0)
    with use_backend("portable"), pytest.raises(ValueError, match="int8 sums of more than 131071 terms"):
        layer(*tensors)


def test_lazy_tensors_and_subclasses_give_their_values(backend, device):
    layer = build(device, (2, 32, 16))
    x, ids, weights = inputs(layer, 2, 1)
    lazy = torch._neg_view(x), AsyncCollectiveTensor(ids), torch._neg_view(weights)
    assert torch.equal(layer(*lazy), layer(-x, ids, -weights))
    assert not layer(torch._efficientzerotensor(x.shape, dtype=x.dtype, device=device), ids, weights).any()
    assert not torch.autograd.grad(layer(x.requires_grad_(), ids, weights).sgn().sum(), x)[0].any()


def test_flops_count_three_gemms_for_each_slot(device):
    layer = build(device, (2, 32, 16))
    with FlopCounterMode(display=False) as counter:
        layer(*inputs(layer, 5))
    assert counter.get_total_flops() == 3 * 2 * 10 * 32 * 16


@pytest.mark.skipif(torch.cuda.is_available() or bool(compiler.unavailable()), reason="needs NVRTC, and no GPU")
@pytest.mark.parametrize(
    ("forced", "intermediate", "ran"), [("", 64, "hopper"), ("portable", 64, "portable"), ("", 20496, "portable")]
)
def test_trace_names_the_back_end_whose_kernels_ran(launches, monkeypatch, forced, intermediate, ran):
    monkeypatch.setenv("SPARSETILE_BACKEND", forced)
    layer = QuantizedExperts(2, 32, intermediate)
    with trace() as calls:
        layer(*inputs(layer, 5))
    assert [call.backend for call in calls] == [ran]
    names = ["sort_slots", *["smoothquant", "grouped_gemm"] * 2, "weighted_sum"]
    assert [launch.kernel.name for launch in launches] == [f"sparsetile_{name}" for name in names]
    assert sum(isinstance(launch.kernel, Kernel) for launch in launches) == (6 if ran == "hopper" else 0)


@pytest.mark.skipif(torch.cuda.is_available() or bool(compiler.unavailable()), reason="needs NVRTC, and no GPU")
@pytest.mark.parametrize(
    ("sizes", "offset"), [((2, 64, 32), 8), ((2, 64, 24), 0), ((2, 72, 32), 0), ((1025, 16, 16), 0)]
)
def test_a_layer_that_hoppers_gemm_cannot_take_keeps_its_smoothquant(launches, sizes, offset):
    layer = QuantizedExperts(*sizes)
    weight = layer.down_weight
    weight.data = weight.new_empty(weight.numel() + offset)[offset:].view(weight.shape)
    layer(*inputs(layer, 5))
    own = [launch.kernel for launch in launches if isinstance(launch.kernel, Kernel)]
    assert [(kernel.name, kernel.early) for kernel in own] == [("sparsetile_smoothquant", False)] * 2


@pytest.mark.skipif(torch.cuda.is_available() or bool(compiler.unavailable()), reason="needs NVRTC, and no GPU")
def test_new_lengths_compile_nothing_on_hopper(launches):
    layer = QuantizedExperts(2, 32, 16)
    for tokens in (1, 37, 1023, 1024, 5000):
        layer(*inputs(layer, tokens))
    few, many = ({launch.kernel.program for launch in part} for part in (launches[: 3 * 6], launches[3 * 6 :]))
    assert len(few) == len(many) == 6
    assert [launch.kernel.early for launch in launches[:6]] == [False, *[True] * 5]  # The sort does not wait.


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
    arguments = (*inputs(layer, 5), *layer._projections()[0], *layer._projections()[1], None, "silu", "")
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
@both_types
@pytest.mark.parametrize("sizes", [(70, 272, 144), (2, 16, 16), (3, 1168, 656)], ids=str)
def test_many_rows_with_ragged_edges_and_a_nan_token(device, dtype, sizes):
    """More experts than a warp searches at once, one with most of the slots, and one with none."""
    layer = build(device, sizes, dtype=dtype)
    x, ids, weights = inputs(layer, 1500, 3)
    ids[:, 0], ids[ids == 0] = sizes[0] - 1, -1
    clean = check(layer, x, ids, weights)
    x[0, 5] = torch.nan
    result = layer(x, ids, weights)
    assert result[0].isnan().all() and torch.equal(result[1:], clean[1:])


@pytest.mark.gpu
@both_types
@pytest.mark.parametrize("sizes", [(2, 384, 512), (2, 768, 896), (2, 1024, 384)], ids=str)
def test_sums_that_end_anywhere_in_a_run_and_blocks_with_many_tiles(device, dtype, sizes):
    layer = build(device, sizes, dtype=dtype)
    tensors = inputs(layer, 2000, 11, torch.bfloat16)
    first = check(layer, *tensors)
    assert all(torch.equal(layer(*tensors), first) for _ in range(20))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [3, 1500])
def test_the_most_experts_that_hopper_sorts_and_no_valid_slot(device, tokens):
    layer = QuantizedExperts.from_float(*(w.to(device) for w in oracle.float_weights(1024, 128, 128)), None)
    x, ids, weights = inputs(layer, tokens)
    ids[0] = 1023
    check(layer, x, ids, weights.bfloat16())
    assert not layer(x, torch.full_like(ids, -1), weights.bfloat16()).any()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [5, 1500])
def test_layers_in_a_row_share_memory_safely(device, tokens):
    """Kernels start early, and each call reuses the workspaces of the one before."""
    layer = build(device)
    calls = [inputs(layer, tokens) for _ in range(4)]
    want = [layer(*tensors).cpu() for tensors in calls]
    torch.cuda._sleep(20_000_000)  # All the launches are queued before the first runs.
    results = [layer(*tensors) for tensors in calls * 10]
    assert all(map(torch.equal, (result.cpu() for result in results), want * 10))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [40, 400])
def test_never_waits_and_replays_on_a_new_routing(device, tokens):
    layer = build(device)
    tensors = inputs(layer, tokens)
    layer(*tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = layer(*tensors)
    for old, new in zip(tensors, inputs(layer, tokens), strict=True):
        old.copy_(new)
    tensors[1][:, 0], tensors[1][::3, 1] = 3, -1
    graph.replay()
    check(layer, *tensors, result)
