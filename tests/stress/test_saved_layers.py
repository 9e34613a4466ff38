"""Randomly damaged saved layers. Each is refused with a clear error, or is a layer that runs and saves again."""

import json
import os
import random
from collections import Counter

import pytest
import torch

from sparsetile import QuantizedExperts, SparseLinear, SparseWeight, is_2_4
from tests.ops.moe.oracle import FP8, INT8, float_weights, same_bytes
from tests.ops.sparse24.oracle import DTYPES, draw_2_4

ROUNDS, SEED = int(os.environ.get("STRESS_CASES", "300")), os.environ.get("STRESS_SEED", "0")
KINDS = (torch.bool, torch.uint8, torch.int32, torch.int64, torch.float32, torch.float64, torch.complex64, *DTYPES)
NUMBERS = (-(2**31), -1, 0, 1, 2, 3, 2**30, 2**31 - 1)


def with_bytes_changed(rng, tensor):
    changed = tensor.clone()
    raw = changed.view(-1).view(torch.uint8)
    for _ in range(rng.choice([1, 1, 8])):
        raw[rng.randrange(len(raw))] = rng.choice([0, 0x7F, 0xFF, rng.randrange(256)])
    return changed


def with_a_number_changed(rng, tensor):
    changed = tensor.double().flatten().clone()
    changed[rng.randrange(len(changed))] = rng.choice(NUMBERS)
    return changed.view(tensor.shape).to(tensor.dtype)


DAMAGE = {
    "bytes": with_bytes_changed,
    "number": with_a_number_changed,
    "dtype": lambda rng, t: t.to(rng.choice(KINDS)),
    "shape": lambda rng, t: rng.choice([t[:0], t[:-1], t[..., 1:], t[None], t.flatten(), t.flatten()[0]]),
    "strides": lambda rng, t: rng.choice([t[:1].expand_as(t), torch.stack([t, t], -1)[..., 0]]),
    "no values": lambda rng, t: t.to("meta"),
    "sparse": lambda rng, t: t if t.dtype == FP8 else t.to_sparse(),
    "no tensor": lambda rng, t: rng.choice([None, 7, "text", t.tolist(), {}]),
}


def copy_of(layer):
    return {name: tensor.clone() for name, tensor in layer.state_dict().items()}


def unchanged(layer, before):
    return same_bytes(layer.state_dict().values(), before.values())


def fuzz_state_dicts(build, use):
    """`build` makes a layer with new random values."""
    rng, outcomes, good, layer = random.Random(SEED), Counter(), copy_of(build()), build()
    before = copy_of(layer)
    for _ in range(ROUNDS):
        name, kind = rng.choice(list(good)), rng.choice(list(DAMAGE))
        state = good | {name: DAMAGE[kind](rng, good[name])}
        try:
            layer.load_state_dict(state)
        except ValueError as error:
            assert name.split(".")[0] in str(error) or name == "header", (name, kind)
            assert unchanged(layer, before), (name, kind)
            outcomes["refused"] += 1
        except Exception as error:
            pytest.fail(f"{name}, {kind}: {error!r}")
        else:
            use(layer)
            loaded = copy_of(layer)
            layer.load_state_dict(loaded)
            assert unchanged(layer, loaded), (name, kind)
            layer.load_state_dict(before)
            outcomes["loaded"] += 1
    assert outcomes["refused"] and outcomes["loaded"]


@pytest.mark.parametrize("dtype", [torch.float16, INT8, FP8], ids=str)
def test_sparse_linear_state_dicts(device, dtype):
    def build():
        linear = torch.nn.Linear(21, 5)
        linear.weight.data = draw_2_4(5, 21, torch.float32)
        return SparseLinear.from_dense(linear, dtype=dtype).to(device)

    def use(layer):
        assert is_2_4(SparseWeight.from_state_dict(layer.state_dict(), "weight.").to_dense())
        assert layer(torch.ones(2, 21, dtype=torch.float16, device=device)).cpu().shape == (2, 5)
        assert layer.weight_scale is None or layer.weight_scale.isfinite().all()

    fuzz_state_dicts(build, use)


def build_experts(dtype=INT8):
    return QuantizedExperts.from_float(*float_weights(2, 16, 12), None, dtype=dtype)


def use_experts(layer):
    x, ids = torch.ones(2, layer.hidden), torch.tensor([[0], [1]])
    assert layer(*(t.to(layer.header.device) for t in (x, ids, x[:, :1]))).cpu().shape == x.shape


@pytest.mark.parametrize("dtype", [INT8, FP8], ids=str)
def test_quantized_experts_state_dicts(device, dtype):
    fuzz_state_dicts(lambda: build_experts(dtype).to(device), use_experts)


def damaged_file(rng, content):
    """A safetensors file is the length of a JSON index, the index, and the tensors' bytes."""
    end = 8 + int.from_bytes(content[:8], "little")
    if rng.random() < 0.5:
        at = rng.randrange(rng.choice([8, end, len(content)]))
        return content[:at] + rng.randbytes(rng.choice([0, 1, 1, 4])) + content[at + rng.choice([1, 1, 4, 10**6]) :]
    index = json.loads(content[8:end])
    entry = index[rng.choice([name for name in index if name != "__metadata__"])]
    shape, kinds = entry["shape"], ["BOOL", "U8", "F8_E4M3", "F8_E5M2", "F8_E8M0", "F4", "U32", "I32", "F32", "C64", ""]
    changes = [{"dtype": rng.choice(kinds)}, {"shape": rng.choice([shape[::-1], [1, *shape], [], [2**62, 4], [-1]])}]
    entry |= rng.choice([*changes, {"data_offsets": rng.choices(NUMBERS, k=2)}])
    text = json.dumps(index).encode()
    return len(text).to_bytes(8, "little") + text + content[end:]


def test_quantized_experts_files(tmp_path, device):
    pytest.importorskip("safetensors")
    rng, outcomes, path = random.Random(SEED), Counter(), tmp_path / "layer"
    build_experts().save(path)
    content = path.read_bytes()
    for _ in range(ROUNDS):
        path.unlink()
        path.write_bytes(damaged_file(rng, content))
        try:
            layer = QuantizedExperts.load(path, device=device)
        except ValueError as error:
            assert str(error).startswith(f"cannot load {path}: it")
            outcomes["refused"] += 1
        else:
            use_experts(layer)
            outcomes["loaded"] += 1
    assert outcomes["refused"] and outcomes["loaded"]
