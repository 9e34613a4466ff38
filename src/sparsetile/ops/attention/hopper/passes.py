"""The forward and backward passes: their outputs, and the kernels that fill them."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsetile.ops.attention.call import Call, Gradients
from sparsetile.ops.attention.hopper.configuration import configuration_of, forward_configuration, fusing_keys, may_fuse
from sparsetile.ops.attention.hopper.kernels import (
    STORE_ROWS,
    Configuration,
    choose_backward_kernel,
    dq_sums_kernel,
    forward_kernel,
    key_gradients_kernel,
    query_gradients_kernel,
)
from sparsetile.ops.attention.hopper.launch import Launcher, count_tiles, fixed_values, signature
from sparsetile.runtime import driver
from sparsetile.runtime.kernel import Kernel
from sparsetile.runtime.parameters import address
from sparsetile.runtime.repeats import remember

SMALLEST_SCALE = 1e-20


def _positive_scale(call: Call) -> tuple[Call, float]:
    """The kernels take maxima and hide scores before they scale. So q takes the scale's sign, or all of a tiny one."""
    if call.scale >= SMALLEST_SCALE:
        return call, 1.0
    factor = -1.0 if call.scale <= -SMALLEST_SCALE else call.scale
    return call._replace(q=call.q * factor, scale=-call.scale if factor == -1 else 1.0), factor


class Forward(NamedTuple):
    """What a forward call shares with all others of its signature. Working it out takes longer than the launch."""

    kernel: Kernel
    fixed: dict[str, Any]
    query_rows: int
    key_rows: int
    tiles: int
    out_shape: tuple[int, ...]
    lse_shape: tuple[int, ...]

    def run(self, call: Call) -> tuple[Tensor, Tensor]:
        """Use it inside `driver.on_device`."""
        q = call.q
        out, lse = q.new_empty(self.out_shape), q.new_empty(self.lse_shape, dtype=torch.float32)
        launcher = Launcher(call, q.get_device(), self.fixed, lse)
        launcher.map("q_map", q, self.query_rows)
        launcher.map("k_map", call.k, self.key_rows)
        launcher.map("v_map", call.v, self.key_rows)
        launcher.map("out_map", out, STORE_ROWS)
        launcher.run_persistent(self.kernel, self.tiles)
        return out, lse


_forwards: dict[Hashable, Forward] = {}


def plan_forward(call: Call) -> Forward:
    """For a scale of at least `SMALLEST_SCALE`."""
    key = signature(call)
    if plan := _forwards.get(key):
        return plan
    variant = forward_configuration(call)
    sizes = (
        variant.tile_rows,
        variant.key_step,
        count_tiles(call, call.q, variant.tile_rows),
        call.out_shape,
        call.lse_shape,
    )
    return remember(_forwards, key, Forward(forward_kernel(variant), fixed_values(call), *sizes))


def forward(call: Call) -> tuple[Tensor, Tensor]:
    call, _ = _positive_scale(call)
    with driver.on_device(call.q.get_device()):
        return plan_forward(call).run(call)


def backward(
    call: Call, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None, bias_grad: bool
) -> Gradients:
    call, q_factor = _positive_scale(call)
    variant = configuration_of(call)
    grads = Gradients(*(tensor.new_empty(tensor.shape) for tensor in (call.q, call.k, call.v, lse)))
    with driver.on_device(out.get_device()):
        launcher = Launcher(call, out.get_device(), fixed_values(call), lse)
        launcher.values.update(delta=grads.delta.data_ptr(), grad_lse=address(grad_lse))
        launcher.map("k_map", call.k, variant.tile_rows)
        launcher.map("v_map", call.v, variant.tile_rows)
        for field, grad in (("dq_map", grads.q), ("dk_map", grads.k), ("dv_map", grads.v)):
            launcher.map(field, grad, STORE_ROWS)
        out = launcher.map("out_map", out, variant.tile_rows)
        grad_out = launcher.map("grad_out_map", grad_out, variant.tile_rows)
        q = launcher.map("q_map", call.q, variant.tile_rows)
        _differentiate(launcher, variant, q, out, grad_out)
    if q_factor != 1:
        grads.q.mul_(q_factor)
    return grads


def _differentiate(launcher: Launcher, variant: Configuration, q: Tensor, out: Tensor, grad_out: Tensor) -> None:
    """Launches the fused kernel, the two separate ones, or both kinds for the GPU to choose between."""
    call = launcher.call
    fused = may_fuse(call, variant)
    separate = not fused or call.keep is not None
    if fused and separate:
        choice = q.new_empty(1, dtype=torch.int32)
        launcher.values.update(fuse=choice.data_ptr(), fusing_keys=fusing_keys(variant))
        launcher.run(choose_backward_kernel(), 1)
    if separate:
        launcher.run_persistent(query_gradients_kernel(variant), count_tiles(call, q, variant.tile_rows))
    launcher.map("q_map", q, variant.query_step)
    launcher.map("grad_out_map", grad_out, variant.query_step)
    if separate:
        launcher.run_persistent(key_gradients_kernel(variant, False), count_tiles(call, call.k, variant.tile_rows))
    if fused:
        _run_fused(launcher, variant, out, grad_out)


def _run_fused(launcher: Launcher, variant: Configuration, out: Tensor, grad_out: Tensor) -> None:
    call = launcher.call
    shares = count_tiles(call, call.q, variant.query_step)
    sums = out.new_empty((shares, variant.query_step, variant.qk_dim), dtype=torch.float32)
    launcher.values.update(
        dq_sums=sums.data_ptr(),
        out=out.data_ptr(),
        grad_out=grad_out.data_ptr(),
        grad_batch_stride=grad_out.stride(0),
        grad_token_stride=grad_out.stride(-3),
        grad_head_stride=grad_out.stride(-2),
    )
    # Enough blocks to even out their ends, and few enough to return quickly when they are not needed.
    blocks = min(shares, 32 * driver.card(launcher.device).multiprocessors)
    launcher.run(dq_sums_kernel(variant, "clear_dq"), blocks)
    launcher.run_persistent(key_gradients_kernel(variant, True), count_tiles(call, call.k, variant.tile_rows))
    launcher.run(dq_sums_kernel(variant, "round_dq"), blocks)
