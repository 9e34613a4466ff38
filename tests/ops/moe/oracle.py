"""The formulas in float64, sharing no code with a back end."""

import torch

INT8, FP8 = torch.int8, torch.float8_e4m3fn
LARGEST = {INT8: 127, FP8: 448}


def routed(tokens, hidden, experts, topk, device, dtype=torch.float16):
    """x, smooth and ids, with duplicates among a token's experts."""
    x, smooth = torch.randn(tokens, hidden).to(dtype), torch.rand(experts, hidden) + 0.01
    return x.to(device), smooth.to(device), torch.randint(experts, (tokens, topk), dtype=torch.int32).to(device)


def smoothed(x, smooth, ids):
    """Row `k * T + t`, before it is quantised."""
    x, smooth, ids = x.double(), smooth.double(), ids.T.long()
    valid = (ids >= 0) & (ids < len(smooth))
    return torch.where(valid[..., None], x * smooth[ids * valid], 0).flatten(0, 1)


def assert_quantized(result, x, smooth, ids, dtype=INT8):
    """Every value is a nearest one. A tie may go either way, within the error of fp32."""
    (q, scales), y = result, smoothed(x, smooth, ids)
    assert (q.dtype, q.shape, scales.dtype) == (dtype, y.shape, torch.float32)
    want = y.abs().amax(1) / LARGEST[dtype]
    torch.testing.assert_close(scales.double(), want, rtol=1e-6, atol=0)
    steps = (y / want[:, None]).nan_to_num(0)
    spacing = 1 if dtype == INT8 else 2 ** (steps.abs().log2().floor().clamp(min=-6) - 3)
    assert ((q.double() - steps).abs() <= spacing / 2 + 1e-6 * steps.abs()).all()


def same_bytes(a, b):
    return all(torch.equal(left.view(torch.uint8), right.view(torch.uint8)) for left, right in zip(a, b, strict=True))


ACTIVATIONS = {
    "silu": lambda x: x / (1 + (-x).exp()),
    "gelu": lambda x: x * (1 + (x / 2**0.5).erf()) / 2,
    "gelu_tanh": lambda x: x * (1 + ((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)).tanh()) / 2,
    "relu": lambda x: x.clamp(min=0),
}


def float_weights(experts, hidden, intermediate):
    gate_up = torch.randn(experts, 2 * intermediate, hidden) / hidden**0.5
    return gate_up, torch.randn(experts, hidden, intermediate) / intermediate**0.5


def _mixture(x, ids, weights, experts, project, activation):
    out = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(experts):
        tokens, slots = (ids == expert).nonzero().T
        gate, up = project("gate_up", expert, x[tokens].double()).chunk(2, 1)
        part = project("down", expert, ACTIVATIONS[activation](gate) * up)
        out.index_add_(0, tokens, part * weights[tokens, slots, None].double())
    return out


def float_experts(x, ids, weights, gate_up, down, activation="silu"):
    matrices = {"gate_up": gate_up.to(x.device), "down": down.to(x.device)}
    return _mixture(x, ids, weights, len(down), lambda name, e, rows: rows @ matrices[name][e].double().T, activation)


def quantized_experts(x, ids, weights, layer):
    """What the layer's saved tensors mean. Each projection's input is in x's dtype."""
    state = layer.state_dict()

    def project(name, expert, rows):
        weight, scale, smooth = (state[f"{name}_{part}"][expert] for part in ("weight", "scale", "smooth"))
        y = rows.to(x.dtype).double() * smooth
        step = y.abs().amax(1, keepdim=True) / LARGEST[weight.dtype]
        steps = (y / step).nan_to_num(0)
        steps = steps.round() if weight.dtype == INT8 else steps.float().to(FP8).double()
        return (steps * step) @ (weight.double() * scale[:, None]).T

    return _mixture(x, ids, weights, layer.experts, project, layer.activation)


def row_errors(result, want):
    """Each token's error, relative to its own size."""
    return (result.double() - want).norm(dim=1) / want.norm(dim=1).clamp(min=1e-30)
