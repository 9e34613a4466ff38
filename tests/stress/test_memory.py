"""Running out of GPU memory leaves the process usable."""

import contextlib
import gc

import pytest
import torch

from tests.stress.calls import CALLS, Inputs, differs, each_of
from tests.stress.guards import replacing_allocators


def fails_at(call, position):
    """Whether the call makes that many allocations. The last of them then asks for more than the GPU has."""
    made = 0

    def failing(function):
        def allocate(*arguments, **keywords):
            nonlocal made
            if (made := made + 1) == position:
                torch.empty(2 * torch.cuda.mem_get_info()[1], dtype=torch.uint8, device="cuda")
            return function(*arguments, **keywords)

        return allocate

    try:
        with replacing_allocators(failing):
            call()
    except torch.OutOfMemoryError:
        return True
    assert made < position, "the error was swallowed"
    return False


@pytest.mark.gpu
@each_of(CALLS)
def test_each_allocation_fails_in_turn(backend, build, device):
    call = build(Inputs(device))
    expected, position = call(), 1
    gc.collect()
    held = torch.cuda.memory_allocated()
    while fails_at(call, position):
        assert not differs(call(), expected), f"after allocation {position} failed"
        position += 1
    gc.collect()
    assert position > 1 and torch.cuda.memory_allocated() <= held


@pytest.mark.large
def test_a_full_gpu(device):
    """The driver may run out too, while it loads a kernel."""
    calls = [build(Inputs(device, copies=48)) for _, build in CALLS.values()]
    # Requests of up to 1 MiB have a pool of their own, so only one just above that takes the other pool's last blocks.
    sizes, hoard, refused = sorted([2**20 + 512, *(2**n for n in range(9, 35))], reverse=True), [], 0
    gc.collect()
    try:
        for size in sizes:
            with contextlib.suppress(torch.OutOfMemoryError):
                while True:
                    hoard.append(torch.empty(size, dtype=torch.uint8, device=device))
        for call in calls:
            try:
                call()
            except RuntimeError as error:
                assert "out of memory" in str(error).lower().replace("_", " ")
                refused += 1
    finally:
        hoard.clear()
        torch.cuda.empty_cache()
    assert refused == len(calls)
    assert not any(differs(call(), call()) for call in calls)
