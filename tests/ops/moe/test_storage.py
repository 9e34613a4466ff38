"""Saving and loading `QuantizedExperts`. Every later version must open the files in `saved`, so they never change."""

import sys
from pathlib import Path

import pytest
import torch

from sparsetile import QuantizedExperts
from tests.ops.moe import oracle
from tests.ops.moe.oracle import FP8, INT8, same_bytes

safetensors = pytest.importorskip("safetensors.torch")
SafetensorError = pytest.importorskip("safetensors").SafetensorError

SAVED = Path(__file__).with_name("saved")
both_types = pytest.mark.parametrize("dtype", [INT8, FP8], ids=["int8", "fp8"])


def waves(*shape):
    """Values that depend on no random generator."""
    return (torch.arange(torch.Size(shape).numel(), dtype=torch.float64) ** 2).sin().view(shape).float()


def fixture_weights():
    return waves(2, 24, 16) / 2, waves(2, 16, 12) / 2


def fixture_inputs():
    return waves(6, 16), torch.tensor([[0, 1]] * 6), torch.tensor([[0.75, 0.25]] * 6)


def build(dtype=INT8, activation="relu"):
    return QuantizedExperts.from_float(*fixture_weights(), [fixture_inputs()[:2]], dtype=dtype, activation=activation)


@pytest.mark.parametrize(("name", "activation", "bound"), [("int8", "relu", 0.03), ("fp8", "gelu", 0.12)])
def test_files_of_version_1_open_and_compute_their_layer(name, activation, bound):
    layer = QuantizedExperts.load(SAVED / f"version-1-{name}.safetensors")
    want = oracle.float_experts(*fixture_inputs(), *fixture_weights(), activation)
    assert layer.activation == activation and oracle.row_errors(layer(*fixture_inputs()), want).max() < bound


@both_types
def test_a_file_and_a_state_dict_restore_every_byte(tmp_path, device, dtype):
    layer = build(dtype).to(device)
    layer.save(tmp_path / "layer")
    loaded = QuantizedExperts.load(str(tmp_path / "layer"), device=device)
    assert repr(loaded) == repr(layer) and same_bytes(loaded.state_dict().values(), layer.state_dict().values())
    model = torch.nn.Sequential(QuantizedExperts(2, 16, 12, dtype=dtype, activation="relu", device="meta"))
    model.to_empty(device=device).load_state_dict(torch.nn.Sequential(layer).state_dict())
    assert same_bytes(model.state_dict().values(), layer.state_dict().values())


def test_saving_overwrites_only_when_asked(tmp_path):
    path = tmp_path / "layer"
    path.write_text("precious")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        build().save(path)
    with pytest.raises(IsADirectoryError):
        build().save(tmp_path, overwrite=True)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        build().save(tmp_path / "absent" / "layer")
    assert path.read_text() == "precious"
    for mode in (0o600, 0o664):
        path.chmod(mode)
        build().save(path, overwrite=True)
        assert path.stat().st_mode & 0o777 == mode
    assert QuantizedExperts.load(path).experts == 2 and list(tmp_path.iterdir()) == [path]


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(tensors, draft, metadata):
        draft.write_text("half")
        raise SafetensorError("Error while serializing: I/O error: No space left on device (os error 28)")

    path = tmp_path / "layer"
    path.write_text("precious")
    monkeypatch.setattr(safetensors, "save_file", fill_the_disk)
    with pytest.raises(OSError, match=r"No space left on device: .*layer"):
        build().save(path, overwrite=True)
    assert path.read_text() == "precious" and list(tmp_path.iterdir()) == [path]


@both_types
def test_any_changed_value_is_refused(tmp_path, dtype):
    path = tmp_path / "layer"
    build(dtype).save(path)
    whole = path.read_bytes()
    places = range(8 + int.from_bytes(whole[:8], "little"), len(whole), 7)
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in places]
    for damaged in (whole[:-1024] + bytes(1024), *flipped):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"cannot load .*layer: it is damaged.*checksum"):
            QuantizedExperts.load(path)


def test_a_loaded_layer_does_not_depend_on_its_file(tmp_path):
    build().save(path := tmp_path / "layer")
    loaded = QuantizedExperts.load(path)
    path.write_bytes(bytes(path.stat().st_size))
    assert same_bytes(loaded.buffers(), build().buffers())


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_file_cut_short_is_refused(tmp_path, kept):
    path = tmp_path / "layer"
    path.write_bytes((SAVED / "version-1-int8.safetensors").read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"cannot load .*layer: it is damaged"):
        QuantizedExperts.load(path)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("header", lambda old: old.new_tensor([3, 0, 0]), "format version 3.*upgrade sparsetile"),
        ("header", lambda old: old.new_tensor([2, 0, -1]), "names no first expert"),
        ("header", lambda old: old.new_tensor([1, 99]), "names no activation"),
        ("header", None, "no saved QuantizedExperts"),
        ("down_smooth", None, "it lacks down_smooth"),
        ("down_weight", torch.Tensor.half, "its down_weight must be"),
        ("gate_up_weight", lambda old: old.to(FP8), r"its gate_up_weight must be \(2, 24, 16\) in torch.int8"),
        ("gate_up_scale", lambda old: old[:1], r"its gate_up_scale must be \(2, 24\)"),
        ("down_scale", lambda old: old / 0, "its down_scale holds values that are negative or not finite"),
    ],
)
def test_an_inconsistent_or_newer_file_is_refused(tmp_path, name, change, message):
    state = build().state_dict()
    old = state.pop(name)
    safetensors.save_file(state | ({name: change(old)} if change else {}), tmp_path / "layer")
    with pytest.raises(ValueError, match=message):
        QuantizedExperts.load(tmp_path / "layer")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"dtype": FP8}, "in torch.int8, got .* in torch.float8_e4m3fn"), ({"activation": "silu"}, "activation 'silu'")],
)
def test_the_state_of_another_kind_of_layer_changes_nothing(options, message):
    layer = build()
    with pytest.raises(ValueError, match=message):
        layer.load_state_dict(build(**options).state_dict())
    assert same_bytes(layer.state_dict().values(), build().state_dict().values())


def test_without_safetensors_the_error_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors.torch", None)
    with pytest.raises(ImportError, match="pip install safetensors"):
        build().save(tmp_path / "layer")
