"""Saving, and loading the three kinds of checkpoint."""

import copy
import json
import os
import shutil
from fnmatch import fnmatch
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


@pytest.mark.parametrize("save", [save_sparse, lambda model, folder: model.save_pretrained(folder)])
def test_a_layer_that_was_left_dense_stays_dense_even_if_it_is_2_4(tmp_path, save):
    model = pruned(pruned(language_model(), compress=False), skip="mlp")
    save(model, tmp_path / "out")
    assert_same_state(load_sparse(tmp_path / "out"), model)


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
        (
            "config.json",
            {"quantization_config": {"quant_method": "sparsetile-2:4", "version": 2}},
            "upgrade sparsetile",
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


@pytest.mark.parametrize("form", ["saved", "dense", "bitmask"])
def test_a_loaded_model_does_not_depend_on_its_files(tmp_path, form):
    model = pruned(language_model(), compress=False)
    if form != "saved":
        save_as_bitmask(model, tmp_path / "out") if form == "bitmask" else model.save_pretrained(tmp_path / "out")
    pruned(model)
    if form == "saved":
        save_sparse(model, tmp_path / "out")
    loaded = load_sparse(tmp_path / "out"), load_sparse(tmp_path / "out", model=language_model())
    for path in tmp_path.glob("out/*.safetensors"):
        path.write_bytes(bytes(path.stat().st_size))
    for each in loaded:
        assert_same_state(each, model)


def test_a_folder_with_two_different_checkpoints_is_refused(tmp_path):
    save_sparse(pruned(language_model()), out := tmp_path / "out")
    model = load_sparse(out)
    model.save_pretrained(out)
    assert_same_state(load_sparse(out), model)
    model.model.norm.weight.data += 1
    model.save_pretrained(out)
    with pytest.raises(ValueError, match=r"two different checkpoints, sparsetile\.json and model\.safetensors"):
        load_sparse(out)
    (out / "sparsetile.json").unlink()
    assert_same_state(load_sparse(out), model)


def test_shards_and_a_single_file_do_not_hide_each_other(tmp_path):
    models = [pruned(language_model(), compress=False) for _ in range(3)]
    models[0].save_pretrained(tmp_path, max_shard_size="3KB")
    models[1].save_pretrained(tmp_path)
    assert_same_state(load_sparse(tmp_path), pruned(models[1]))
    models[2].save_pretrained(tmp_path / "shards", max_shard_size="3KB")
    shutil.copytree(tmp_path / "shards", tmp_path, dirs_exist_ok=True)
    with pytest.raises(ValueError, match=r"model\.safetensors and model\.safetensors\.index\.json"):
        load_sparse(tmp_path)


def doubling_subclass(name):
    def change(model):
        def forward(self, ids):
            return 2 * super(kind, self).forward(ids).logits

        model.__class__ = kind = type(name, (type(model),), {"forward": forward})

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (doubling_subclass("Doubling"), "saved from a Doubling"),
        (doubling_subclass("LlamaForCausalLM"), "the model was a .*LlamaForCausalLM"),
        (lambda model: model.set_submodule("model.layers.1.mlp.act_fn", nn.Tanh()), "1.mlp.act_fn was a .*Tanh"),
        (lambda model: setattr(model.model.norm, "forward", torch.tanh), "model.norm had a forward of its own"),
    ],
)
def test_a_model_with_code_of_its_own_is_not_rebuilt_without_it(tmp_path, change, message):
    model, fresh, ids = pruned(language_model()), language_model(), tokens(1)[0]
    change(model), change(fresh)
    save_sparse(model, tmp_path / "out")
    with pytest.raises(ValueError, match=f"{message}.*pass it as model="):
        load_sparse(tmp_path / "out")
    assert torch.equal(load_sparse(tmp_path / "out", model=fresh)(ids)[0], model(ids)[0])


def test_a_wrapped_forward_and_an_old_spelling_are_still_the_same_model(tmp_path):
    model = pruned(language_model())
    model.forward = torch.compile(model.forward, backend="eager")
    model.model.forward = model.model.forward  # As accelerate leaves it when its hook is removed.
    save_sparse(model, tmp_path / "out")
    for name in ("LlamaForCausalLM", "LLaMAForCausalLM", "FSDPLlamaForCausalLM"):
        edit_json(tmp_path / "out" / "config.json", architectures=[name])
        assert_same_state(load_sparse(tmp_path / "out"), model)


def test_untied_weights_stay_untied(tmp_path):
    model, tied = pruned(language_model()), language_model()
    model.lm_head.weight = nn.Parameter(-model.lm_head.weight.detach())
    save_sparse(model, tmp_path / "out")
    assert_same_state(load_sparse(tmp_path / "out"), model)
    assert_same_state(load_sparse(tmp_path / "out", dtype=torch.bfloat16), model)
    before = copy.deepcopy(tied)
    with pytest.raises(ValueError, match=r"lm_head\.weight and model\.embed_tokens\.weight differ"):
        load_sparse(tmp_path / "out", model=tied)
    assert_same_state(tied, before)


def test_two_layers_do_not_load_into_one(tmp_path):
    save_sparse(pruned(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).bfloat16()), tmp_path / "out")
    with pytest.raises(ValueError, match="0 and 1 differ, and the model ties them"):
        load_sparse(tmp_path / "out", model=nn.Sequential(*[nn.Linear(8, 8)] * 2))


@pytest.mark.parametrize("save", [save_sparse, lambda model, folder: model.save_pretrained(folder)])
def test_float32_parts_of_a_16_bit_model_come_back_in_float32(tmp_path, save):
    model, ids = pruned(language_model("qwen2")), tokens(1)[0]
    model.lm_head.float(), model.model.norm.float().weight.data.normal_()
    save(model, tmp_path / "out")
    loaded = load_sparse(tmp_path / "out")
    assert_same_state(loaded, model)
    assert torch.equal(loaded(ids).logits, model(ids).logits)


@pytest.mark.parametrize("activations", [None, {"num_bits": 8, "type": "int", "dynamic": True}])
def test_activations_are_quantised_only_if_the_checkpoint_says_so(tmp_path, activations):
    weight, bias = torch.tensor([[0, 100, 0, 2], [3, 0, -4, 0]]), torch.tensor([1, -1]).half()
    entries = oracle.to_bitmask("0", weight.to(torch.int8)) | {"0.weight_scale": torch.tensor([[0.5], [2]])}
    safetensors.save_file(entries | {"0.bias": bias}, tmp_path / "model.safetensors")
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 8}, "input_activations": activations}}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"config_groups": groups}}))
    x = torch.tensor([[508, 1, 0, 0]]).half()  # In 8 bits, the 1 rounds to 0.
    for source in (tmp_path, tmp_path / "model.safetensors"):
        loaded = load_sparse(source, model=nn.Sequential(nn.Linear(4, 2)), dtype=torch.float16)
        assert loaded(x).tolist() == [[1 if activations else 51, torch.tensor(3047).half().item()]]


def test_scales_for_an_8_bit_kv_cache_are_left_out(tmp_path):
    model = pruned(language_model(), compress=False)
    save_as_bitmask(model, tmp_path)
    scales = {
        f"model.layers.0.self_attn.{name}": torch.ones(1) for name in ("k_scale", "v_scale", "k_proj.output_scale")
    }
    edit_tensors(tmp_path / "model.safetensors", lambda tensors: tensors.update(scales))
    pruned(model)
    assert_same_state(load_sparse(tmp_path), model)
    assert_same_state(load_sparse(tmp_path, model=language_model()), model)


def test_the_shards_that_an_index_on_the_hub_names_are_downloaded(tmp_path, monkeypatch):
    def download(name, allow_patterns, ignore_patterns):
        for path in hub.iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, cache)
        return cache

    model, hub, cache = pruned(language_model(), compress=False), tmp_path / "hub", tmp_path / "cache"
    model.save_pretrained(hub)
    shard = (hub / "model.safetensors").rename(hub / "model.safetensors-00001-of-00001.safetensors")
    places = dict.fromkeys(safetensors.load_file(shard), shard.name)
    (hub / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (hub / "consolidated.safetensors").touch(), cache.mkdir()
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert_same_state(load_sparse("someone/model"), pruned(model))
    assert not (cache / "consolidated.safetensors").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_files_that_an_editor_saved_load(tmp_path, encoding):
    model = pruned(language_model())
    model.generation_config.max_new_tokens = 7
    save_sparse(model, tmp_path / "out")
    for path in tmp_path.glob("out/*.json"):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    loaded = load_sparse(tmp_path / "out")
    assert_same_state(loaded, model)
    assert loaded.generation_config.max_new_tokens == 7 and loaded.name_or_path == str(tmp_path / "out")


class TokenizerWithTemplates:
    def save_pretrained(self, folder):
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates" / "tools.jinja").write_text("theirs")


def test_a_users_file_in_an_inner_folder_is_never_deleted(tmp_path):
    model, out = pruned(mlp()), tmp_path / "out"
    for _ in range(2):
        save_sparse(model, out, tokenizer=TokenizerWithTemplates(), overwrite=True)
    (mine := out / "additional_chat_templates" / "mine.jinja").write_text("mine")
    with pytest.raises(FileExistsError, match=r"holds additional_chat_templates/mine\.jinja"):
        save_sparse(model, out, overwrite=True)
    assert mine.read_text() == "mine"


def test_what_a_file_manager_left_does_not_stop_overwriting(tmp_path):
    model, out = pruned(mlp()), tmp_path / "out"
    save_sparse(pruned(mlp()), out, tokenizer=TokenizerWithTemplates())
    for name in (".DS_Store", "._sparsetile.json", "Thumbs.db", "additional_chat_templates/.DS_Store"):
        (out / name).write_bytes(b"\0\5")
    save_sparse(model, out, overwrite=True)
    assert_same_state(load_sparse(out, model=mlp()), model)


def test_a_private_checkpoint_stays_private(tmp_path, monkeypatch):
    (out := tmp_path / "out").mkdir(mode=0o700)
    save_sparse(pruned(mlp()), out)
    for path in out.iterdir():
        path.chmod(0o600)
    monkeypatch.setattr(native, "SHARD_BYTES", 100)
    save_sparse(pruned(mlp()), out, overwrite=True)
    assert out.stat().st_mode & 0o777 == 0o700 and {path.stat().st_mode & 0o777 for path in out.iterdir()} == {0o600}


def test_a_disk_that_fills_is_an_os_error_with_the_path(tmp_path):
    resource, first, out = pytest.importorskip("resource"), pruned(mlp()), tmp_path / "out"
    save_sparse(first, out)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="File too large") as raised:
        resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
        try:
            save_sparse(pruned(mlp()), out, overwrite=True)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.filename == str(out) and os.listdir(tmp_path) == ["out"]
    assert_same_state(load_sparse(out, model=mlp()), first)


def test_a_checkpoint_that_a_killed_save_set_aside_is_named(tmp_path):
    save_sparse(pruned(mlp()), tmp_path / "out.replaced-0123abcd")
    with pytest.raises(FileNotFoundError, match=r"the earlier checkpoint is .*out\.replaced-0123abcd"):
        load_sparse(tmp_path / "out")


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
