"""Saving, and loading the three kinds of checkpoint."""

import copy
import json
import os
from pathlib import Path

import pytest
import torch
from torch import nn

from sparsetile import load_sparse, save_sparse, sparsify
from sparsetile.checkpoints import native
from tests.pruning import oracle
from tests.pruning.models import (
    assert_same_state,
    edit_json,
    edit_tensors,
    language_model,
    mlp,
    save_as_bitmask,
    sparse_names,
    tokens,
)

safetensors = pytest.importorskip("safetensors.torch")


def pruned(model, **options):
    sparsify(model, "magnitude", progress=False, **options)
    return model


@pytest.mark.parametrize(
    ("kind", "quantize"),
    [("llama", None), ("gpt2", None), ("mixtral", None), ("qwen2", torch.int8), ("llama", torch.float8_e4m3fn)],
)
def test_a_language_model_comes_back_exactly(tmp_path, device, monkeypatch, kind, quantize):
    monkeypatch.setattr(native, "SHARD_BYTES", 4000)
    model, ids = pruned(language_model(kind).to(device), quantize=quantize), tokens(1, device)[0]
    model.generation_config.max_new_tokens = 7
    save_sparse(model, tmp_path / "out")
    loaded = load_sparse(str(tmp_path / "out"), device=device)
    assert len(list(tmp_path.glob("out/*.safetensors"))) > 1
    assert_same_state(loaded, model)
    assert torch.equal(loaded(ids).logits, model(ids).logits)
    assert (loaded.lm_head.weight is loaded.get_input_embeddings().weight) == model.config.tie_word_embeddings
    assert loaded.generation_config.max_new_tokens == 7 and not loaded.training


@pytest.mark.parametrize(("dtype", "quantize"), [(torch.float16, None), (torch.float32, torch.int8)])
def test_a_plain_module_is_filled_in_place(tmp_path, dtype, quantize):
    model, fresh, x = pruned(mlp(dtype), quantize=quantize), mlp(torch.float32), torch.randn(5, 12).to(dtype)
    save_sparse(model, tmp_path / "out")
    for _ in range(2):  # The second time, its layers are already sparse.
        assert load_sparse(tmp_path / "out", model=fresh) is fresh
        assert_same_state(fresh, model)
        assert torch.equal(fresh(x), model(x))
    with pytest.raises(ValueError, match="pass it as model="):
        load_sparse(tmp_path / "out")


def test_each_tensor_keeps_its_type_unless_one_is_asked_for(tmp_path):
    model = pruned(mlp())
    model[3].float()
    save_sparse(model, tmp_path / "out")
    assert_same_state(load_sparse(tmp_path / "out", model=mlp(torch.float16)), model)
    assert_same_state(load_sparse(tmp_path / "out", model=mlp(), dtype=torch.float16), model.half())


def test_a_compiled_model_is_saved_as_the_model_itself(tmp_path):
    model = pruned(language_model())
    save_sparse(torch.compile(model, backend="eager"), tmp_path / "out")
    assert_same_state(load_sparse(tmp_path / "out"), model)


def test_a_layer_in_two_places_stays_one(tmp_path):
    def build():
        return nn.Sequential(*[nn.Linear(8, 8)] * 2).bfloat16()

    model = pruned(build())
    save_sparse(model, tmp_path / "out")
    loaded = load_sparse(tmp_path / "out", model=build())
    assert loaded[0] is loaded[1]
    assert_same_state(loaded, model)


def test_version_1_still_opens():
    model = nn.Sequential(nn.Embedding(2, 8), nn.Linear(8, 2), nn.Linear(2, 8), nn.Linear(8, 2, bias=False))
    model[3].weight = model[0].weight
    load_sparse(Path(__file__).parent / "version1", model=model)
    assert model[1].weight.to_dense().tolist() == [[0, 1.5, 0, -2, 3, 4, 0, 0], [1, 0, 0, 1, 0, 0, 0, -1]]
    assert model[1].bias.tolist() == [0.5, -0.5] and model[1].weight.dtype == torch.bfloat16
    assert model[2].weight.to_dense().tolist() == [[127, -127]] * 8 and model[2].weight.dtype == torch.int8
    assert model[2].weight_scale.tolist() == [1, 2, 3, 4, 5, 6, 7, 8]
    assert model[3].weight is model[0].weight and model[3].weight.flatten().tolist() == list(range(16))


@pytest.mark.parametrize("shard", ["1GB", "3KB"])
@pytest.mark.parametrize("form", ["dense", "bitmask", "save_pretrained"])
def test_other_checkpoints_load_with_their_tied_weights(tmp_path, device, form, shard):
    model = language_model(attention_bias=True)
    dense, sparse = pruned(copy.deepcopy(model), compress=False, skip="1.mlp"), pruned(model, skip="1.mlp")
    if form == "bitmask":
        save_as_bitmask(dense, tmp_path, max_shard_size=shard)
    else:
        (dense if form == "dense" else sparse).save_pretrained(tmp_path, max_shard_size=shard)
    assert (tmp_path / "model.safetensors.index.json").exists() == (shard == "3KB")
    for options in ({"device": device}, {"model": language_model(attention_bias=True).to(device)}):
        loaded = load_sparse(tmp_path, **options)
        assert {tensor.device for tensor in (*loaded.parameters(), *loaded.buffers())} == {device}
        assert len(sparse_names(loaded)) == 11
        assert_same_state(loaded, sparse)
        assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


def test_bitmask_experts_reach_the_weights_that_transformers_fuses(tmp_path):
    model = pruned(language_model("mixtral"), compress=False)
    for name, weight in model.named_parameters():
        if "experts" in name:
            weight.data[..., ::2] = 0
    save_as_bitmask(model, tmp_path)
    assert_same_state(load_sparse(tmp_path), pruned(model))


def one_layer(tmp_path, entries, columns=8, rows=1):
    safetensors.save_file(entries, tmp_path / "layer.safetensors")
    return load_sparse(tmp_path / "layer.safetensors", model=nn.Sequential(nn.Linear(columns, rows, bias=False)))[0]


def test_the_bitmask_has_its_lowest_bit_first(tmp_path):
    entries = {"0.compressed": torch.tensor([[1.5, -2, 3, 4]]).half(), "0.shape": torch.tensor([[1], [8]])}
    layer = one_layer(tmp_path, entries | {"0.bitmask": torch.tensor([[0x3A]], dtype=torch.uint8)})
    assert layer.weight.to_dense().tolist() == [[0, 1.5, 0, -2, 3, 4, 0, 0]]
    with pytest.raises(ValueError, match=r"exactly two bits.*row 0, columns 4 to 7"):
        one_layer(tmp_path, entries | {"0.bitmask": torch.tensor([[0x7A]], dtype=torch.uint8)})


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
@pytest.mark.parametrize("scale", [torch.tensor([0.5]), torch.tensor([[1.0], [2.0], [0.25]])])
@pytest.mark.parametrize("as_bitmask", [True, False])
def test_quantised_checkpoints_keep_their_scales(tmp_path, dtype, scale, as_bitmask):
    weight = oracle.magnitude(torch.randint(-8, 8, (3, 12)).float(), None)
    entries = oracle.to_bitmask("0", weight.to(dtype)) if as_bitmask else {"0.weight": weight.to(dtype)}
    layer = one_layer(tmp_path, entries | {"0.weight_scale": scale.bfloat16(), "0.input_scale": torch.ones(1)}, 12, 3)
    torch.testing.assert_close(layer(torch.eye(12)).T, weight * scale)
    for extra, message in [
        ({}, "weight_scale is missing|0.weight is"),
        ({"0.weight_scale": torch.ones(3, 2)}, "one for each row"),
        ({"0.weight_scale": scale, "0.weight_zero_point": torch.ones(1)}, "symmetric"),
    ]:
        with pytest.raises(ValueError, match=message):
            one_layer(tmp_path, entries | extra, 12, 3)


@pytest.mark.parametrize("save", [save_as_bitmask, lambda model, folder: model.save_pretrained(folder)])
def test_a_float32_checkpoint_needs_a_dtype(tmp_path, save):
    save(pruned(language_model(dtype=torch.float32), compress=False), tmp_path)
    with pytest.raises(ValueError, match=r"pass dtype=torch\.bfloat16"):
        load_sparse(tmp_path)
    loaded = load_sparse(tmp_path, dtype=torch.float16, attn_implementation="eager")
    assert loaded(tokens()[0]).logits.dtype == torch.float16 and len(sparse_names(loaded)) == 14
    assert loaded.config._attn_implementation == "eager"


def test_nothing_is_pruned_or_made_up_on_loading(tmp_path):
    model = language_model()
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"none of its linear layers is 2:4 \(model.layers.0.self_attn.q_proj"):
        load_sparse(tmp_path)
    for change, message in [
        (lambda tensors: tensors.pop("model.norm.weight"), r"lacks .*model\.norm\.weight"),
        (lambda tensors: tensors.update(extra=torch.ones(1)), "no place for extra"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}), r"norm.weight is \(3,\)"),
    ]:
        pruned(model, compress=False).save_pretrained(tmp_path)
        edit_tensors(tmp_path / "model.safetensors", change)
        with pytest.raises(ValueError, match=message):
            load_sparse(tmp_path)


def test_a_model_that_does_not_fit_is_left_as_it_was(tmp_path):
    save_sparse(pruned(mlp()), tmp_path / "out")
    for index, other in [
        (2, nn.Linear(20, 9)),
        (2, nn.Linear(20, 8, bias=False)),
        (2, nn.ReLU()),
        (3, nn.LayerNorm(9)),
    ]:
        model = mlp(torch.float32)
        model[index] = other
        before = copy.deepcopy(model)
        with pytest.raises(ValueError, match=f"cannot load .*: .*{index}"):
            load_sparse(tmp_path / "out", model=model)
        assert_same_state(model, before)


def test_from_pretrained_does_not_mistake_the_format_for_its_own(tmp_path):
    model = pruned(language_model())
    save_sparse(model, tmp_path / "out")
    with pytest.raises(OSError, match=r"model\.safetensors"):
        type(model).from_pretrained(tmp_path / "out")


def test_pickles_and_code_are_not_loaded(tmp_path):
    model = pruned(language_model(), compress=False)
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="pickles are never loaded"):
        load_sparse(tmp_path)
    with pytest.raises(ValueError, match="no safetensors file"):
        load_sparse(tmp_path / "pytorch_model.bin", model=model)
    model.save_pretrained(tmp_path)
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(tmp_path / "config.json", model_type="custom", auto_map={"AutoConfig": "custom.Config"})
    with pytest.raises(ValueError, match="no model that transformers has"):
        load_sparse(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("sparsetile.json", {"version": 2}, "upgrade sparsetile"),
        ("sparsetile.json", {"weights": {"../other.safetensors": "0"}}, "not the name of a file in its folder"),
        ("config.json", {"quantization_config": {"quant_method": "gptq"}}, "quantised by 'gptq'"),
        (
            "config.json",
            {"quantization_config": {"sparsity_config": {"format": "sparse-bitmask"}}},
            "supported formats",
        ),
        ("config.json", {"num_hidden_layers": 10**9}, "too many"),
        ("config.json", {"vocab_size": 10**12}, "the model's is"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, file, changes, message):
    save_sparse(pruned(language_model()), tmp_path / "out")
    edit_json(tmp_path / "out" / file, **changes)
    with pytest.raises(ValueError, match=message):
        load_sparse(tmp_path / "out")


def test_a_loaded_model_does_not_depend_on_its_files(tmp_path):
    model = pruned(language_model())
    save_sparse(model, tmp_path / "out")
    loaded = load_sparse(tmp_path / "out")
    save_sparse(pruned(language_model()), tmp_path / "out", overwrite=True)
    assert_same_state(loaded, model)


def test_only_a_checkpoint_is_replaced_and_only_when_asked(tmp_path):
    first, second, out = pruned(mlp()), pruned(mlp()), tmp_path / "out"
    out.mkdir()
    save_sparse(first, out)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        save_sparse(second, out)
    (out / "notes.txt").write_text("mine")
    for path, message in [(out, "holds notes.txt"), (out / "notes.txt", "is a file"), (tmp_path, "holds out")]:
        with pytest.raises(FileExistsError, match=message):
            save_sparse(second, path, overwrite=True)
    assert_same_state(load_sparse(out, model=mlp()), first)
    (out / "notes.txt").unlink()
    save_sparse(second, out, overwrite=True)
    assert_same_state(load_sparse(out, model=mlp()), second)
    assert os.listdir(tmp_path) == ["out"]
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1


@pytest.mark.parametrize("failure", [OSError("No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_what_was_there(tmp_path, monkeypatch, failure):
    def fail(tensors, path):
        path.write_bytes(b"half")
        raise failure

    first = pruned(mlp())
    save_sparse(first, tmp_path / "old")
    monkeypatch.setattr(safetensors, "save_file", fail)
    for name in ("old", "new"):
        with pytest.raises(type(failure)):
            save_sparse(pruned(mlp()), tmp_path / name, overwrite=True)
    assert os.listdir(tmp_path) == ["old"]
    assert_same_state(load_sparse(tmp_path / "old", model=mlp()), first)


def test_a_folder_that_appears_meanwhile_costs_neither_side_its_work(tmp_path):
    class Tokenizer:
        def save_pretrained(self, folder):
            (tmp_path / "out").mkdir()
            (tmp_path / "out" / "theirs.json").write_text("1")

    model = pruned(mlp())
    with pytest.raises(FileExistsError, match="the result is in") as raised:
        save_sparse(model, tmp_path / "out", tokenizer=Tokenizer())
    assert json.loads((tmp_path / "out" / "theirs.json").read_text()) == 1
    assert_same_state(load_sparse(str(raised.value).rpartition(" is in ")[2], model=mlp()), model)
