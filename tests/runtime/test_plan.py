"""What a plan allocates, and which addresses its launches get, with stand-ins for the GPU and a kernel."""

from types import SimpleNamespace

import pytest
import torch

from sparsetile.runtime import driver, private
from sparsetile.runtime.form import Form
from sparsetile.runtime.plan import Steps


class Recorder(list):
    """A kernel that takes a list of forms, and collects their values at each launch."""

    def planned(self, blocks, forms):
        def binder(device, places):
            return lambda stream, values: lambda: self.append([values[place] for place in places])

        return SimpleNamespace(forms=forms, interpreted=False, binder=binder)


@pytest.fixture
def allocated(monkeypatch):
    found = []

    def empty(shape, strides, dtype):
        found.append(torch.empty_strided(shape, strides, dtype=dtype))
        return found[-1]

    monkeypatch.setattr(driver, "primary_context", lambda device: 1)
    monkeypatch.setattr(driver, "current_context", lambda: 1)
    monkeypatch.setattr(private, "current_device", lambda: 0)
    monkeypatch.setattr(private, "current_stream", lambda device: 0)
    monkeypatch.setattr(private, "empty_on_gpu", empty)
    return found


def test_small_workspaces_that_only_kernels_see_are_one_allocation(allocated):
    x, kernel = Form(0, (3,), (1,), torch.float32, torch.device("cuda", 0)), Recorder()
    steps = Steps([x])
    first, second, third, result, large, nothing = (
        steps.empty((size,), torch.int32) for size in (129, 128, 1, 5, 2**18 + 1, 0)
    )
    (length,) = steps.numbers(lambda form: form[0], x)
    steps.launch(kernel, 1, [second, x, length, first, large, nothing])
    filled = steps.full((2,), 7, torch.int32)
    steps.launch(kernel, 1, [filled, third, result, second])
    run, given = steps.returning(result), torch.zeros(3)
    for _ in range(2):
        allocated.clear(), kernel.clear()
        (returned,) = run([given])
        at = {tensor.numel(): tensor.data_ptr() for tensor in allocated}
        assert sorted(at) == [0, 2, 5, 2048, 2**18 + 1] and returned.data_ptr() == at[5]
        assert kernel == [
            [at[2048] + 1024, given.data_ptr(), 3, at[2048], at[2**18 + 1], 0],
            [at[2], at[2048] + 1536, at[5], at[2048] + 1024],
        ]
