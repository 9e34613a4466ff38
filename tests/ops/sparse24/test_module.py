"""SparseLinear as a module, and the operators under PyTorch's compiler and transforms."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from sparsetile import SparseLinear, compress_2_4, prune_2_4, sparse_linear, sparse_matmul
from sparsetile.ops.sparse24.call import Call
from tests.ops.sparse24 import oracle
from tests.ops.sparse24.oracle import BF16, DTYPES, F16, FP8, INT8, assert_matches, draw, draw_2_4, same


@pytest.fixture
def dense(device):
    linear = nn.Linear(100, 70, device=device, dtype=F16)
    prune_2_4(linear.weight, inplace=True)
    return linear


def input_for(dtype, device):
    return draw(5, 100, dtype=BF16 if dtype == BF16 else F16, device=device)


@pytest.mark.parametrize(("dtype", "error"), [(None, 1e-3), (INT8, 2e-2), (FP8, 8e-2)])
def test_it_follows_the_dense_layer_both_ways(dense, dtype, error, device):
    layer, x = SparseLinear.from_dense(dense, dtype=dtype), input_for(dtype, device)
    x[1] = 0
    out, expected = layer(x.requires_grad_()), oracle.linear(x, dense.weight, dense.bias)
    assert out.dtype == F16 and layer.weight.dtype == (dtype or F16) and same(out[1], dense.bias)
    assert_matches(out, expected, error)
    out.sum().backward()
    assert_matches(x.grad, dense.weight.double().sum(0).expand(5, 100), error)
    assert (layer.bias.grad == 5).all() and dense.bias.grad is None


@pytest.mark.parametrize(("dtype", "error"), [(INT8, 2e-2), (FP8, 8e-2)])
def test_aligned_tokens_are_quantised_alike(dtype, error, device):
    """On a GPU these take one kernel."""
    linear = nn.Linear(104, 70, device=device, dtype=F16)
    prune_2_4(linear.weight, inplace=True)
    x = draw(2, 5, 104, device=device)
    assert_matches(SparseLinear.from_dense(linear, dtype=dtype)(x), oracle.linear(x, linear.weight, linear.bias), error)


@pytest.mark.parametrize("dtype", DTYPES)
def test_copies_are_equal_and_separate(dense, dtype, device):
    layer, x = SparseLinear.from_dense(dense, dtype=dtype), input_for(dtype, device)
    loaded, assigned = (SparseLinear(100, 70, device=where, dtype=dtype) for where in (device, "meta"))
    loaded.load_state_dict(layer.state_dict())
    assigned.load_state_dict(copy.deepcopy(layer.state_dict()), assign=True)
    expected, copies = layer(x), [copy.deepcopy(layer), loaded, assigned, copy.deepcopy(layer).cpu().to(device)]
    for tensor in (*layer.buffers(), layer.packed, layer.bias.detach()):
        tensor.zero_()
    assert all(same(other(x), expected) for other in copies)


def test_it_holds_one_copy_of_the_weight(dense):
    layer = SparseLinear.from_dense(dense)
    assert [name for name, _ in (*layer.named_buffers(), *layer.named_parameters())] == ["bias", "packed"]
    assert list(layer.state_dict()) == ["weight.header", "weight.values", "weight.positions", "bias"]
    assert layer.weight._packed is layer.packed and "in_features=100" in repr(layer)


@pytest.mark.parametrize("dtype", [None, INT8])
def test_it_counts_as_the_dense_layer(dense, dtype):
    model = nn.Sequential(SparseLinear.from_dense(dense, dtype=dtype))
    for each in (model, copy.deepcopy(model).to(BF16), copy.deepcopy(model).to("meta")):
        assert sum(weight.numel() for weight in each.parameters()) == 100 * 70 + 70
        assert sum(weight.numel() for weight in each.parameters() if weight.requires_grad) == 70
        assert each[0].packed.nbytes == each[0].weight.nbytes


@pytest.mark.parametrize(
    "use",
    [
        lambda layer: layer.weight.data,
        lambda layer: layer.weight.T,
        lambda layer: torch.cat([layer.weight] * 2),
        lambda layer: nn.functional.linear(layer.bias, layer.weight),
        lambda layer: setattr(layer, "weight", nn.Parameter(layer.bias)),
    ],
)
def test_taking_its_weight_for_a_tensor_names_densify(dense, use):
    with pytest.raises((TypeError, AttributeError), match="densify"):
        use(SparseLinear.from_dense(dense))


def test_casts(dense, device):
    model = nn.Sequential(SparseLinear.from_dense(dense), SparseLinear.from_dense(dense, dtype=INT8))
    scale, state = model[1].weight_scale.clone(), copy.deepcopy(model.state_dict())
    model.to(BF16)
    assert same(model[0].weight.to_dense(), dense.weight.to(BF16)) and same(model[1].weight_scale, scale)
    model.load_state_dict(state)
    assert same(model[0].weight.to_dense(), dense.weight.to(BF16))
    with pytest.raises(TypeError, match=r"float16 or bfloat16, got torch\.float32"):
        model.float()
    assert all(layer(input_for(BF16, device)).dtype == BF16 for layer in model)


def test_what_does_not_fit_is_refused(dense):
    state = SparseLinear.from_dense(dense).state_dict()
    for layer in (SparseLinear(100, 71), SparseLinear(100, 70, dtype=INT8)):
        with pytest.raises(ValueError, match="does not fit"):
            layer.load_state_dict(state)
    with pytest.raises(RuntimeError, match=r"(?s)Missing.*weight\.values.*Unexpected"):
        SparseLinear(100, 70).load_state_dict({"other": state["bias"], "bias": state["bias"]})
    with pytest.raises(RuntimeError, match=r"Missing.*weight\.values"):
        SparseLinear(100, 70).load_state_dict(dense.state_dict())
    for dtype in (None, INT8):
        with pytest.raises(ValueError, match=r"not 2:4.*row 0"):
            SparseLinear.from_dense(nn.Linear(8, 8).half(), dtype=dtype)


def test_autocast_and_checkpointing(dense, device):
    layer, x = SparseLinear.from_dense(dense), torch.randn(5, 100, device=device, requires_grad=True)
    with torch.autocast(device.type, BF16):
        out = checkpoint(layer, x, use_reentrant=False)
    out.sum().backward()
    assert out.dtype == BF16
    assert_matches(out, oracle.linear(x.half(), dense.weight, dense.bias))
    assert_matches(x.grad, dense.weight.double().sum(0).expand(5, 100), 1e-3)


@pytest.mark.parametrize("dtype", [None, INT8])
def test_one_compiled_graph_serves_every_length(dense, dtype, device):
    torch._dynamo.reset()
    layer = SparseLinear.from_dense(dense, dtype=dtype)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, tokens in (("default", 3), ("fail_on_recompile", 6)):
        x = draw(2, tokens, 100, device=device).requires_grad_()
        with torch.compiler.set_stance(stance):
            got, expected = compiled(x), layer(x)
        assert same(got, expected)
        assert same(*(torch.autograd.grad(out.sum(), x)[0] for out in (got, expected)))


def test_the_functions_compile(device):
    weight, b, scale = compress_2_4(draw_2_4(24, 40, F16, device)), draw(40, 7, device=device), torch.rand(7).to(device)

    def both(weight, b, c):
        sparse_matmul(weight, b, c=c, alpha=2.0, beta=0.5, out=c)
        return sparse_linear(b.T, weight, x_scale=scale, activation="gelu") + c.T

    c = draw(24, 7, device=device)
    other = c.clone()
    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend="aot_eager")
    assert same(compiled(weight, b, c), both(weight, b, other)) and same(c, other)


@pytest.mark.parametrize("dtype", [None, INT8])
def test_torch_func_gives_each_samples_gradients(dense, dtype, device):
    layer, x = SparseLinear.from_dense(dense, dtype=dtype), input_for(dtype, device)

    def loss(x, bias):
        return torch.func.functional_call(layer, {"bias": bias}, x).float().square().sum()

    expected = [torch.autograd.grad(loss(row, layer.bias), (row, layer.bias)) for row in x.clone().requires_grad_()]
    gradient = torch.func.grad(loss, (0, 1))
    torch.testing.assert_close(gradient(x[0], layer.bias), expected[0])
    mapped = torch.vmap(gradient, (0, None))(x, layer.bias)
    for got, rows in zip(mapped, zip(*expected, strict=True), strict=True):
        assert_matches(got, torch.stack(rows).double(), 1e-3)


def test_flops_are_those_of_the_dense_layer(dense, device):
    counts = []
    for layer in (dense.requires_grad_(False), SparseLinear.from_dense(dense)):
        with FlopCounterMode(display=False) as counter:
            layer(draw(2, 3, 100, device=device).requires_grad_()).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts == [2 * (2 * 6 * 100 * 70)] * 2


def test_a_parametrised_bias_is_used(dense, device):
    layer, x = SparseLinear.from_dense(dense), input_for(F16, device)
    nn.utils.parametrize.register_parametrization(layer, "bias", nn.ReLU())
    assert_matches(layer(x), oracle.linear(x, dense.weight, dense.bias.relu()))


def test_opcheck(device):
    packed = compress_2_4(draw_2_4(24, 40, F16, device))._packed
    x, bias = (draw(*shape, device=device).requires_grad_() for shape in ((3, 40), (24,)))
    call = Call(x, packed, bias, None, None, None, None, 24, 40, F16, F16, activation="silu")
    for op, arguments in (("sparse_gemm", tuple(call)), ("sparse_to_dense", (packed, 24, 40, F16))):
        assert set(torch.library.opcheck(getattr(torch.ops.sparsetile, op).default, arguments).values()) == {"SUCCESS"}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [None, INT8])
def test_a_cuda_graph_replays_on_new_input(dense, dtype, device):
    layer, x, graph = SparseLinear.from_dense(dense, dtype=dtype), input_for(F16, device), torch.cuda.CUDAGraph()
    with torch.no_grad():
        layer(x)
        with torch.cuda.graph(graph):
            out = layer(x)
        x.normal_()
        graph.replay()
        assert same(out, layer(x))


@pytest.mark.parametrize("dtype", [torch.float16, INT8], ids=str)
def test_a_new_layer_holds_what_compressing_zeros_gives(dtype, device):
    layer = SparseLinear(300, 70, device=device, dtype=dtype)
    zeros = torch.zeros(70, 300, dtype=dtype, device=device)
    assert same(layer.packed, compress_2_4(zeros)._packed)
