"""Building `QuantizedExperts` from float weights."""

import pytest
import torch

from sparsetile import QuantizedExperts
from tests.ops.moe import oracle
from tests.ops.moe.oracle import FP8, INT8

EXPERTS, HIDDEN, INTERMEDIATE = 4, 256, 128


@pytest.fixture
def weights():
    return oracle.float_weights(EXPERTS, HIDDEN, INTERMEDIATE)


def batch(tokens=128, loudness=1.0):
    return torch.randn(tokens, HIDDEN) * loudness, torch.rand(tokens, EXPERTS).topk(2).indices


def error_of(layer, weights, x, ids):
    device = layer.header.device
    tensors = x.half().to(device), ids.to(device), torch.full(ids.shape, 0.5, device=device)
    return oracle.row_errors(layer(*tensors), oracle.float_experts(*tensors, *weights)).mean()


@pytest.mark.parametrize(("dtype", "bound"), [(INT8, 0.025), (FP8, 0.08)], ids=str)
def test_stays_close_to_the_float_layer(weights, dtype, bound):
    assert error_of(QuantizedExperts.from_float(*weights, [batch()], dtype=dtype), weights, *batch()) < bound


@pytest.mark.parametrize("backend", ["torch", "portable"], indirect=True)
def test_smoothing_lowers_the_error_on_outlier_channels(backend, device, weights):
    loudness = torch.ones(HIDDEN).index_fill(0, torch.tensor([3, 77, 200]), 60.0)
    unseen = batch(24, loudness)
    plain = QuantizedExperts.from_float(*weights, None).to(device)
    smoothed = QuantizedExperts.from_float(*weights, [batch(512, loudness)]).to(device)
    assert error_of(smoothed, weights, *unseen) < 0.5 * error_of(plain, weights, *unseen)


@pytest.mark.parametrize("alpha", [0.0, 0.5, 0.8, 1.0])
def test_factors_follow_the_formula_over_all_batches(weights, alpha):
    (gate_up, down), batches = weights, [batch(40), batch(0), batch(30)]
    batches[0][1][:5, 0], batches[0][1][5:9, 1] = -1, EXPERTS
    parameters = map(torch.nn.Parameter, weights)
    with torch.autocast("cpu"):
        layer = QuantizedExperts.from_float(*parameters, iter(batches), alpha=alpha)
    x, ids = (torch.cat(parts) for parts in zip(*batches, strict=True))
    for expert in range(EXPERTS):
        rows = x[(ids == expert).any(1)].double()
        gate, up = (rows @ gate_up[expert].double().T).chunk(2, 1)
        inner = oracle.ACTIVATIONS["silu"](gate) * up
        for smooth, values, weight in ((layer.gate_up_smooth, rows, gate_up), (layer.down_smooth, inner, down)):
            factor = values.abs().amax(0) ** alpha / weight[expert].abs().amax(0) ** (1 - alpha)
            torch.testing.assert_close(smooth[expert].double(), 1 / factor, rtol=1e-4, atol=0)
    assert not any(tensor.requires_grad for tensor in layer.state_dict(keep_vars=True).values())


def test_an_expert_never_reached_gets_ones_and_a_warning(weights):
    x, ids = batch()
    with pytest.warns(UserWarning, match="no token to experts 1, 3;") as caught:
        layer = QuantizedExperts.from_float(*weights, [(x, ids // 2 * 2)])
    assert caught[0].filename == __file__
    for smooth in (layer.gate_up_smooth, layer.down_smooth):
        assert (smooth == 1).all(1).tolist() == [False, True, False, True]


def test_silent_channels_and_zero_weights_get_a_typical_factor(weights):
    (x, ids), (gate_up, down) = batch(), weights
    x[:, 7], gate_up[:, :, 9], down[:, 4] = 0, 0, 0
    layer = QuantizedExperts.from_float(gate_up, down, [(x, ids)])
    smooth = layer.gate_up_smooth
    torch.testing.assert_close(
        smooth[:, [7, 9]], smooth.median(1, keepdim=True).values.expand(-1, 2), rtol=0.02, atol=0
    )
    assert error_of(layer, weights, *batch()) < 0.025


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda gate_up, down: {"gate_up": gate_up[:, :128]}, ValueError, r"gate_up must have shape \(4, 256, 256\)"),
        (lambda gate_up, down: {"down": down[0]}, ValueError, "down must have shape"),
        (lambda gate_up, down: {"down": down.to(INT8)}, TypeError, "down must have dtype"),
        (lambda gate_up, down: {"down": down / 0}, ValueError, "down holds NaN or infinite values in expert 0"),
        (lambda gate_up, down: {"gate_up": gate_up[:0], "down": down[:0]}, ValueError, "experts must be at least 1"),
        (lambda *_: {"alpha": 1.5}, ValueError, "alpha must be from 0 to 1, got 1.5"),
        (lambda *_: {"dtype": torch.float16}, TypeError, "dtype must be torch.int8 or"),
        (lambda *_: {"activation": "swish"}, ValueError, "activation must be one of silu, gelu, gelu_tanh, relu"),
        (lambda *_: {"calibration": batch()}, TypeError, r"calibration must yield pairs \(x, topk_ids\)"),
        (lambda *_: {"calibration": [batch(), batch(9, torch.nan)]}, ValueError, "calibration batch 1 gives"),
    ],
)
def test_bad_arguments_are_named(weights, change, error, message):
    arguments = {"gate_up": weights[0], "down": weights[1], "calibration": None} | change(*weights)
    with pytest.raises(error, match=message):
        QuantizedExperts.from_float(**arguments)
