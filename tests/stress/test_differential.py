"""Random calls of every operation on every back end, between guard bands, against the oracles.

STRESS_CASES is the least number of cases to run in all, and STRESS_SEED picks other ones. A test's id and those two
variables repeat its cases.
"""

import math
import os

import pytest
import torch

from tests.stress import cases, hostile
from tests.stress.drawing import Draw
from tests.stress.guards import Guards

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter

GPU = torch.cuda.is_available()
HOPPER = ("hopper",) if GPU and torch.cuda.get_device_capability() == (9, 0) else ()
ALL, NO_HOPPER = ("torch", "portable", *HOPPER), ("torch", "portable")
CUDA_ONLY = ALL if GPU and torch.cuda.get_device_capability() >= (8, 9) else ("torch",)  # No interpreter runs these.
BACKENDS = {
    "attention": ALL,
    "attention_varlen": ALL,
    "int8_attention": ALL,
    "attention_with_cache": ALL,
    "write_cache": NO_HOPPER,
    "huge_scores": ALL,
    "bad_offsets": ALL,
    "bad_pages": ALL,
    "select_blocks": NO_HOPPER,
    "select_among_whole_groups": HOPPER,
    "select_from_cache": NO_HOPPER,
    "sparse_decoding": NO_HOPPER,
    "block_masks": NO_HOPPER if GPU else ("torch",),
    "range_masks": NO_HOPPER if GPU else ("torch",),
    "head_patterns": NO_HOPPER if GPU else ("torch",),
    "softmax": ALL,
    "rotary": NO_HOPPER,
    "moe_smoothquant": ALL,
    "quantized_experts": ALL,
    "sparse_linear": CUDA_ONLY,
    "sparse_matmul": CUDA_ONLY,
}
TARGETS = [(operation, backend) for operation, backends in BACKENDS.items() for backend in backends]
SEED, EACH = os.environ.get("STRESS_SEED", "0"), math.ceil(int(os.environ.get("STRESS_CASES", "32")) / len(TARGETS))
FAMILIES = min(6, math.ceil(EACH / 10))


@pytest.mark.parametrize("family", range(FAMILIES))
@pytest.mark.parametrize(("operation", "backend"), TARGETS, indirect=["backend"])
def test_random_cases(operation, backend, device, family):
    failures = []
    for case in range(math.ceil(EACH / FAMILIES)):
        draw = Draw(f"{SEED} {operation}", backend, device, family, case)
        try:
            with draw.guards.allocating(), hostile.disguising(draw):
                (getattr(hostile, operation, None) or getattr(cases, operation))(draw)
            draw.guards.check()
        except Exception as error:
            error.add_note(f"case {case} drew {draw.drawn}")
            if not isinstance(error, AssertionError):  # After a fault on the GPU, no later case means anything.
                raise
            failures.append(f"{error}\n{error.__notes__[-1]}")
    assert not failures, "\n\n".join(failures)


@pytest.mark.parametrize("offset", [-1, 3, 22], ids=["before", "between rows", "after"])
@pytest.mark.parametrize("kind", ["input", "output", "allocation"])
def test_the_guards_notice_a_stray_write(device, kind, offset):
    guards, values = Guards(), torch.ones(2, 3, device=device)
    if kind == "allocation":
        with guards.allocating():
            tensor = values.new_empty(3)
        assert tensor.isnan().all()
    else:
        tensor = guards.place("x", values, "gaps between rows", written=kind == "output")
    tensor.fill_(1)
    guards.check()
    tensor.as_strided((1,), (1,), tensor.storage_offset() + offset).zero_()
    with pytest.raises(AssertionError, match="was written to"):
        guards.check()
