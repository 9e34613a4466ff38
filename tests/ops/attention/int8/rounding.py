"""How far 8-bit attention may be from the naive formula, and the Hopper kernels from the simulation.

Each weight and each value is rounded by a few percent, independently of the others. So a row's error is a few percent
of its *spread*, the size that it has for random values: the norm of its weights times the values' size.
"""

import math

import torch

import sparsetile
from tests.ops.attention.oracle import library_attention, naive_attention
from tests.poison import poison_free_memory

EVERYWHERE = ("torch", "torch-cuda", "portable", "hopper-64", "hopper-128")
UNINTERPRETED = ("torch", "portable-cuda", "hopper-64", "hopper-128")

MEAN_ERROR, ROW_ERROR = 0.045, 0.2  # of the spread
LSE_ERROR = 0.1
SIMULATION_SHARE = 0.25  # of the simulation's own error
_PROBES = 64


def attend(q, *inputs, **options):
    """`(out, lse)`, which must have been computed in 8 bits."""
    poison_free_memory(q.device)
    with sparsetile.trace() as calls:
        results = library_attention(q, *inputs, precision="int8", **options)
    assert {call.precision for call in calls if call.operation == "attention"} == {"int8"}, calls
    return results


def exactly(q, k, v, *packing, **options):
    return naive_attention(q.double(), k.double(), v.double(), *packing, **options)


def relative_error(actual, exact):
    return ((actual.double() - exact).norm() / exact.double().norm()).item()


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def _rms(x):
    return x.double().square().mean(-1).sqrt()


def _check_against_formula(out, lse, q, k, v, *packing, **options):
    probes = torch.randn(*v.shape[:-1], _PROBES, generator=torch.Generator().manual_seed(1)).to(v)
    both, exact_lse = exactly(q, k, torch.cat((v, probes), -1), *packing, **options)
    exact, spread = both[..., :-_PROBES], _rms(both[..., -_PROBES:]) * _rms(v.flatten()).nan_to_num()
    torch.testing.assert_close(lse.double(), exact_lse, rtol=0, atol=LSE_ERROR)
    assert out.shape == exact.shape, out.shape
    assert not out[spread == 0].any(), "a row without keys is not 0"
    errors = _rms(out - exact) / spread.clamp_min(torch.finfo(torch.float16).tiny)  # A sink logit may take all weight.
    if rows := int((spread > 0).sum()):
        mean, worst = errors.norm().item() / math.sqrt(rows), errors.max().item()
        place = [int(i) for i in torch.unravel_index(errors.argmax().cpu(), errors.shape)]
        message = f"rows are off by {mean:.1%} of their spread, and the one at {place} by {worst:.1%}"
        assert worst <= ROW_ERROR and mean <= MEAN_ERROR + ROW_ERROR / math.sqrt(rows), message
    return exact


def check_against_simulation(out, lse, exact, *inputs, **options):
    """They differ where the order of a sum tips a rounding, and by the rounding of the result."""
    with sparsetile.use_backend("torch"):
        simulated, simulated_lse = attend(*inputs, **options)
    rounding = torch.finfo(out.dtype).eps / 2 * exact.norm().item()
    # In a few rows, one tipped rounding may be most of the error.
    share = SIMULATION_SHARE + 2 / math.sqrt(max(int(exact.any(-1).sum()), 1))
    difference, own_error = ((simulated.double() - x).norm().item() for x in (out, exact))
    assert difference <= share * own_error + rounding, f"{difference:.3g} from a simulation that is {own_error:.3g} off"
    torch.testing.assert_close(lse, simulated_lse, rtol=1e-4, atol=LSE_ERROR)


def check_int8(backend, *inputs, **options):
    """Runs the library on inputs of ordinary size, and holds it to the formula and the simulation."""
    out, lse = attend(*inputs, **options)
    assert (out.dtype, lse.dtype) == (inputs[0].dtype, torch.float32), (out.dtype, lse.dtype)
    exact = _check_against_formula(out, lse, *inputs, **options)
    if backend == "hopper":
        check_against_simulation(out, lse, exact, *inputs, **options)
    return out, lse


def check_visibility(q, k, v, *packing, **options):
    """Equal scores and values of one size survive 8 bits, so a single key too many or too few shows."""
    inputs = torch.zeros_like(q), k, v.sign(), *packing
    (out, lse), (exact, exact_lse) = attend(*inputs, **options), exactly(*inputs, **options)
    torch.testing.assert_close(lse.double(), exact_lse, rtol=0, atol=5e-4)
    torch.testing.assert_close(out.double(), exact, rtol=torch.finfo(q.dtype).eps, atol=1e-3)
