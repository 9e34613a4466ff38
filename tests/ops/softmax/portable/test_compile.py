"""The Triton kernels compile for every GPU that they claim, and new sizes select no new kernel."""

import pytest
import torch

from sparsetile.ops.softmax.call import Call
from sparsetile.ops.softmax.operation import BACKWARD, FORWARD
from tests.offline_triton import GPUS, assert_fit, compile_in_subprocess

pytest.importorskip("triton")


def launch(shape, dtype=torch.float16, mask=None, backward=False, offset=None):
    x = torch.empty(shape, dtype=dtype)
    mask = mask and torch.empty(shape[0], 1, 1, shape[-1], dtype=mask)
    call = Call(x, x if backward else None, mask, False, 0.5, offset is not None, offset, False, "portable")
    (BACKWARD if backward else FORWARD)(call)


def both_passes():
    launch((2, 2, 3, 511), torch.bfloat16, mask=torch.bool, offset=0)
    launch((2, 20000), torch.float32, backward=True)


def launches_of_one_class():
    for shape, offset in ((2, 3, 5, 512), 0), ((16, 16, 16, 264), 1), ((3, 1, 32, 496), -16):
        launch(shape, mask=torch.float16, offset=offset)


@pytest.mark.parametrize("capability", GPUS)
def test_kernels_fit_the_gpu(capability):
    kernels = compile_in_subprocess(both_passes, capability)
    assert len({kernel["hash"] for kernel in kernels}) == 2
    assert_fit(kernels, capability)


def test_sizes_within_a_class_share_a_kernel():
    kernels = compile_in_subprocess(launches_of_one_class, 90)
    assert len(kernels) == 3 and len({kernel["hash"] for kernel in kernels}) == 1
