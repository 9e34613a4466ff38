import io
import pickle
from pathlib import Path

import pytest
import torch

from sparsetile import SparseLinear, SparseWeight, compress_2_4, sparse_linear
from tests.ops.sparse24.oracle import DTYPES, draw_2_4, same

FIXTURE = Path(__file__).with_name("version1.pt")
"""Written once. Every later release must open it, so never write it again."""
DENSE = [[0, 1, 0, -2, 3, 4, 0, 0, 0, 5], [0, 0, 6, 7, 0, 0, 0, 0, 8, 9], [0, 0, 0, 10, -11, 0, 12, 0, 0, 0]]


@pytest.mark.parametrize("dtype", DTYPES)
def test_version_1_opens(dtype):
    weight = SparseWeight.from_state_dict(torch.load(FIXTURE, weights_only=True), f"{dtype}.".removeprefix("torch."))
    assert weight.dtype == dtype and weight.to_dense().double().tolist() == DENSE


def test_the_format_is_the_documented_one():
    state = compress_2_4(torch.tensor([[0, 1.5, 0, -2, 3, 4, 0, 0, 0, 5]]).half()).state_dict()
    found = {key: tensor.tolist() for key, tensor in state.items()}
    assert found == {"header": [1, 1, 10], "values": [[1.5, -2, 3, 4, 0, 5]], "positions": [[0x4D, 0x44]]}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(70, 259), (3, 4), (0, 5), (5, 0)])
def test_round_trips(shape, dtype, device):
    dense = draw_2_4(*shape, dtype, device)
    weight, file = compress_2_4(dense), io.BytesIO()
    torch.save(weight.state_dict(), file)
    file.seek(0)
    assert same(SparseWeight.from_state_dict(torch.load(file, weights_only=True)).to_dense(), dense)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_layer_goes_through_safetensors(dtype, tmp_path):
    safetensors, linear = pytest.importorskip("safetensors.torch"), torch.nn.Linear(21, 70)
    linear.weight.data = draw_2_4(70, 21, torch.float32)
    layer, loaded = SparseLinear.from_dense(linear, dtype=dtype), SparseLinear(21, 70, dtype=dtype)
    safetensors.save_model(layer, tmp_path / "layer.safetensors")
    safetensors.load_model(loaded, tmp_path / "layer.safetensors")
    assert all(same(tensor, layer.state_dict()[key]) for key, tensor in loaded.state_dict().items())


def test_pickles_hold_the_saved_format():
    layer = SparseLinear(8, 4)
    assert b"positions" in pickle.dumps(layer.weight) and len(pickle.dumps(layer)) < layer.weight.nbytes
    assert same(pickle.loads(pickle.dumps(layer)).packed, layer.packed)


def with_entry(tensor, index, value):
    tensor[index] = value
    return tensor


@pytest.mark.parametrize(
    ("key", "damage", "message"),
    [
        ("header", lambda t: with_entry(t, 0, 2), "version 2.*upgrade"),
        ("header", lambda t: t.new_tensor([7]), "version 7.*upgrade"),
        ("header", lambda t: with_entry(t, 0, 0), "header must be"),
        ("header", lambda t: with_entry(t, 1, -1), "header must be"),
        ("header", lambda t: with_entry(t, 2, 2**60), "header must be"),
        ("header", lambda t: with_entry(t, 1, 2**30), "values must have shape"),
        ("header", lambda t: t[:2], "header must be"),
        ("header", lambda t: t.half(), "header must be int64"),
        ("values", lambda t: t[:, :-1], r"values must have shape \(3, 6\)"),
        ("values", lambda t: t.float(), "values must be float16"),
        ("values", lambda t: t.tolist(), "must be a tensor"),
        ("positions", lambda t: None, "positions is missing"),
        ("positions", lambda t: t[:-1], "positions must have shape"),
        ("positions", lambda t: t.int(), "must be uint8"),
        ("positions", lambda t: with_entry(t, (1, 0), 0x54), "row 1, group 1"),
        ("positions", lambda t: with_entry(t, (2, 0), 0x41), "row 2, group 0"),
        ("positions", lambda t: with_entry(t, (0, 1), 0x84), "spare last nibble"),
        ("positions", lambda t: with_entry(t, (0, 1), 0x48), "beyond the 10 columns"),
    ],
)
def test_damage_is_refused_and_changes_nothing(key, damage, message, device):
    dense = torch.tensor(DENSE, dtype=torch.float16, device=device)
    state = compress_2_4(dense).state_dict("weight.")
    layer = SparseLinear(10, 3, bias=False, device=device)
    layer.load_state_dict(state)
    state["weight." + key] = damage(state["weight." + key])
    with pytest.raises(ValueError, match=message):
        layer.load_state_dict({name: value for name, value in state.items() if value is not None})
    assert same(sparse_linear(torch.eye(10, device=device).half(), layer.weight), dense.T)
