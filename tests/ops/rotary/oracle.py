"""Rotary embedding in float64, as a product of complex numbers."""

import math

import torch


def tables(positions, width, device, dtype=torch.float16):
    angles = torch.rand(positions, width // 2, device=device) * 2 * math.pi
    return angles.cos().to(dtype), angles.sin().to(dtype)


def rotated(x, cos, sin, positions, interleaved):
    """`positions` broadcasts to x's tokens."""
    pairs = torch.arange(cos.shape[1], device=x.device)
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    result = x.double().clone()
    turns = torch.complex(cos.double(), sin.double())[positions].unsqueeze(-2)
    product = torch.complex(result[..., real], result[..., imaginary]) * turns
    result[..., real], result[..., imaginary] = product.real, product.imag
    return result.to(x.dtype)


def positions_of(lengths, firsts, device, packed):
    found = torch.cat([first + torch.arange(n, device=device) for first, n in zip(firsts, lengths, strict=True)])
    return found if packed else found.view(len(lengths), lengths[0])


def assert_matches(found, expected):
    """Within one rounding of the result, and fp32's error in the two products."""
    atol = 1e-12 if found.dtype == torch.float64 else 2e-6
    torch.testing.assert_close(found, expected, atol=atol, rtol=1.01 * torch.finfo(found.dtype).eps, equal_nan=True)
