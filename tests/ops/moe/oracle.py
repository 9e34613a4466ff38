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
