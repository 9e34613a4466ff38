"""Whole models: which layers are pruned, on which inputs, and what is left."""

import copy
import weakref

import pytest
import torch
from torch import nn

from sparsetile import QuantizedExperts, SparseLinear, sparsify
from sparsetile.pruning import schedule
from tests.processes import run_python
from tests.pruning import oracle
from tests.pruning.models import assert_same_state, language_model, mlp, sparse_names, tokens


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x, other=None, notes=None):
        if notes is not None:
            notes.append(x)
            other = sum(notes)
        return x.add_(self.down(self.up(x if other is None else x + other).relu()))


class Pair(Block):
    def forward(self, x, other):
        return super().forward(x, other), x.sin()


class Stack(nn.Module):
    """Four blocks, wired in the ways that running them by themselves could get wrong."""

    def __init__(self, wiring):
        super().__init__()
        self.wiring, self.calls = wiring, 0
        self.blocks = nn.ModuleList((Pair if wiring == "two streams" else Block)() for _ in range(4))

    def forward(self, x):
        self.calls += 1
        blocks, other, notes, first = list(self.blocks), None, [], x[0, 0].item()
        x = x.clone()
        if self.wiring == "reversed":
            blocks.reverse()
        if self.wiring == "twice":
            blocks *= 2
        if self.wiring == "depends on the batch" and first < 0:
            del blocks[1]
        for block in blocks:
            if self.wiring == "two streams":
                x, other = block(x, other)
            elif self.wiring == "mutable argument":
                x = block(x, notes=notes)
            elif self.wiring == "keywords":
                x = block(x=x, other=torch.full((8,), first))
            elif self.wiring == "state":
                block.up.bias.data.fill_(first)
                x = block(x)
            else:
                x = block(x).tanh() if self.wiring == "work between" else block(x)
        return x


@pytest.mark.parametrize(
    "wiring",
    [
        *("plain", "reversed", "keywords", "twice", "work between"),
        *("two streams", "mutable argument", "depends on the batch", "state"),
    ],
)
def test_each_block_is_calibrated_on_what_the_pruned_ones_give(wiring):
    model, batches = Stack(wiring), torch.randn(3, 20, 8)
    batches[:, 0, 0] = torch.tensor([1.0, 2.0, -1.0])
    order = range(4)[::-1] if wiring == "reversed" else range(4)
    stages = [[f"blocks.{n}.up", f"blocks.{n}.down"] for n in order]
    expected = oracle.prune_in_stages(model, stages, batches, oracle.sparsegpt)
    report = sparsify(model, "sparsegpt", calibration=iter(batches), compress=False, progress=False)
    assert report.pruned == [name for stage in stages for name in stage]
    for name in report.pruned:
        torch.testing.assert_close(
            model.get_submodule(name).weight, expected.get_submodule(name).weight, atol=1e-3, rtol=0
        )
    if wiring in ("plain", "reversed", "keywords"):
        assert model.calls == 1 + len(batches)  # However deep it is.


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2"])
def test_language_models_match_whole_passes_without_making_them(kind):
    model, batches, calls = language_model(kind, torch.float32), tokens(), []
    names = [name for name, module in model.named_modules() if type(module).__name__ in ("Linear", "Conv1D")]
    stages = [[name for name in names if f".{n}." in name] for n in range(2)]
    expected = oracle.prune_in_stages(model, stages, batches, oracle.sparsegpt)
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    report = sparsify(model, "sparsegpt", calibration=batches, compress=False, progress=False)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=1e-3, rtol=0)
    assert len(calls) == 1 + len(batches)
    assert report.dense == {"lm_head": "the output layer"}


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gpt2", "mixtral"])
def test_the_swapped_model_computes_what_the_pruned_one_does(device, kind):
    model, batches = language_model(kind, torch.float16).to(device), tokens()
    dense, ids = copy.deepcopy(model), batches[0].to(device)
    sparsify(dense, "wanda", calibration=batches, compress=False, progress=False)
    report = sparsify(model, "wanda", calibration=batches, progress=False)
    assert sorted(sparse_names(model)) == sorted(report.pruned) != []
    torch.testing.assert_close(model(ids).logits, dense(ids).logits, atol=2e-2, rtol=0)
    assert model.generate(ids[:1], min_new_tokens=3, max_new_tokens=3).shape == (1, 15)


@pytest.mark.parametrize("kind", [torch.int64, torch.float32])
def test_padding_is_not_calibrated_on(kind):
    model, ids = language_model(dtype=torch.float32), tokens()[0]
    other, mask = copy.deepcopy(model), torch.ones_like(ids, dtype=kind)
    mask[1, 4:] = 0
    sparsify(model, "sparsegpt", calibration={"input_ids": ids, "attention_mask": mask}, compress=False, progress=False)
    sparsify(other, "sparsegpt", calibration=[ids[:1], ids[1:, :4]], compress=False, progress=False)
    torch.testing.assert_close(model.state_dict(), other.state_dict(), atol=1e-3, rtol=0)


def test_token_ids_need_no_batch_dimension():
    model, ids = language_model(), tokens()[0]
    other = copy.deepcopy(model)
    with pytest.raises(TypeError, match="return_tensors"):
        sparsify(model, "wanda", calibration={"input_ids": ids.tolist()})
    rows = [ids[0], {"input_ids": ids[1], "attention_mask": torch.ones_like(ids[1])}]
    sparsify(model, "wanda", calibration=rows, progress=False)
    sparsify(other, "wanda", calibration=ids.split(1), progress=False)
    assert_same_state(model, other)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_pytorchs_own_encoder_still_runs(device):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).to(device, torch.float16).eval()
    x, padding = torch.randn(2, 5, 16).to(device, torch.float16), torch.arange(10, device=device).view(2, 5) > 7
    dense = copy.deepcopy(model)
    sparsify(dense, "wanda", calibration=[(x, None, padding)], compress=False, progress=False)
    report = sparsify(model, "wanda", calibration=[(x, None, padding)], progress=False)
    assert torch.backends.mha.get_fastpath_enabled()
    assert len(report.pruned) == 4 and list(report.dense) == [f"layers.{n}.self_attn.out_proj" for n in range(2)]
    with torch.no_grad():
        got, expected = (m(x, src_key_padding_mask=padding)[~padding] for m in (model, dense))
    torch.testing.assert_close(got, expected, atol=2e-2, rtol=0)


def test_layers_that_cannot_be_swapped_are_reported():
    class Custom(nn.Linear):
        pass

    layers = {name: nn.Linear(8, 8) for name in ("a", "tied", "hooked", "router", "b1", "b10", "twice")}
    model = nn.ModuleDict(layers | {"custom": Custom(8, 8), "embed": nn.Embedding(8, 8), "again": layers["twice"]})
    model.bfloat16()
    model.tied.weight = model.embed.weight
    model.hooked.register_forward_hook(lambda *_: None)
    before = copy.deepcopy(model)
    report = sparsify(model, "magnitude", skip="b1", progress=False)
    assert report.pruned == ["a", "b10", "twice"] and model.again is model.twice
    assert list(report.dense) == ["tied", "hooked", "router", "b1", "custom"]
    assert all(torch.equal(model[name].weight, before[name].weight) for name in report.dense)
    assert report.share == 3 * 64 / (8 * 72)
    assert "Left dense: b1 (skipped)." in str(report)


def test_the_report_names_every_matrix_that_stays_dense():
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    model = language_model("qwen3_moe", **sizes)
    report = sparsify(model, "magnitude", progress=False)
    matrices = {name.rpartition(".")[0] for name, weight in model.named_parameters() if weight.dim() > 1}
    assert matrices == {*report.pruned, *report.dense, *report.others}
    assert report.dense["model.layers.1.mlp.gate"] == "a router"
    assert "Left dense: model.layers.0.mlp.experts and 1 more (experts that are fused" in str(report)
    assert "Left dense: model.embed_tokens (an embedding)." in str(report)


@pytest.mark.parametrize(
    ("kind", "task", "heads"),
    [
        ("llama", "SequenceClassification", ["score"]),
        ("gpt2", "QuestionAnswering", ["qa_outputs"]),
        ("roberta", "SequenceClassification", ["classifier.dense", "classifier.out_proj"]),
    ],
)
def test_a_models_head_stays_dense(kind, task, heads):
    report = sparsify(language_model(kind, auto=f"AutoModelFor{task}"), "magnitude", progress=False)
    assert report.dense == dict.fromkeys(heads, "the model's head") and report.pruned


@pytest.mark.parametrize("options", [{}, {"compress": False}, {"quantize": torch.int8}])
def test_a_float32_layer_of_a_16_bit_model_stays_dense(options):
    model = mlp()
    weight = model[2].float().weight.clone()
    report = sparsify(model, "magnitude", progress=False, **options)
    assert (report.pruned, report.dense) == (["0"], {"2": "kept in float32"}) and torch.equal(model[2].weight, weight)


def test_the_layer_whose_weight_mamba_reads_stays_dense():
    model = language_model("mamba")
    expected = copy.deepcopy(model)
    report = sparsify(model, "magnitude", progress=False)
    assert report.dense["backbone.layers.0.mixer.dt_proj"] == "read directly by Mamba's mixer"
    for name in report.pruned:
        expected.get_submodule(name).weight.data = model.get_submodule(name).weight.to_dense()
    (ids,) = tokens(1)
    torch.testing.assert_close(model(ids).logits, expected(ids).logits, rtol=0.05, atol=0.05)


class Casting(Block):
    def forward(self, x):
        return self.down(self.up(x).to(self.down.weight.dtype))


@pytest.mark.parametrize(("quantize", "pruned"), [(None, ["up", "down"]), (torch.int8, ["up"])])
def test_no_layer_gets_an_input_that_was_cast_to_8_bits(quantize, pruned):
    model = Casting().bfloat16()
    assert sparsify(model, "magnitude", quantize=quantize, progress=False).pruned == pruned
    assert model(torch.randn(5, 8).bfloat16()).isfinite().all()


def test_t5_casts_only_for_a_tensor_and_so_is_quantised_whole():
    model = language_model("t5", auto="AutoModelForSeq2SeqLM")
    assert list(sparsify(model, "magnitude", quantize=torch.int8, progress=False).dense) == ["lm_head"]
    (ids,) = tokens(1)
    assert model(ids, decoder_input_ids=ids).logits.isfinite().all()


class Loose(nn.Module):
    """Layers outside any container, of which only every `step`-th is followed by other work."""

    def __init__(self, layers, step):
        super().__init__()
        self.step = step
        for number in range(layers):
            self.add_module(f"layer{number}", nn.Linear(8, 8))

    def forward(self, x):
        for number, layer in enumerate(self.children(), 1):
            x = layer(x) if number % self.step else layer(x).tanh()
        return x


@pytest.mark.parametrize("step", [1, 2, 1000])
def test_the_work_grows_in_proportion_to_the_layers(monkeypatch, step):
    linear, calls = nn.functional.linear, []
    monkeypatch.setattr(nn.functional, "linear", lambda *tensors: calls.append(1) or linear(*tensors))
    for layers in (20, 200):
        calls.clear()
        report = sparsify(Loose(layers, step), "wanda", calibration=torch.randn(9, 8), compress=False, progress=False)
        assert report.pruned == [f"layer{number}" for number in range(layers)] and len(calls) <= 21 * layers


@pytest.mark.parametrize(("layers", "most_values", "shared"), [(20, 2**28, 1), (50, 2**28, 3), (50, 128, 2)])
def test_layers_share_a_pass_only_when_they_are_many(monkeypatch, layers, most_values, shared):
    monkeypatch.setattr(schedule, "_MOST_SHARED_VALUES", most_values)
    model, x = Loose(layers, 1), torch.randn(9, 8)
    names = [name for name, _ in model.named_children()]
    stages = [names[first : first + shared] for first in range(0, layers, shared)]
    expected = oracle.prune_in_stages(model, stages, [x], oracle.wanda)
    sparsify(model, "wanda", calibration=x, compress=False, progress=False)
    assert_same_state(model, expected)


def test_the_share_counts_weights_that_are_already_compressed():
    layers = {"a": nn.Linear(8, 8, bias=False), "b": nn.Linear(8, 8, bias=False), "experts": QuantizedExperts(2, 8, 4)}
    model = nn.ModuleDict(layers).bfloat16()
    shares = [sparsify(model, "magnitude", skip=skip, progress=False).share for skip in ("b", ())]
    assert shares == [64 / (2 * 64 + 2 * 3 * 32)] * 2


@pytest.mark.parametrize("method", ["magnitude", "wanda"])
def test_a_layer_that_is_never_called_stays_dense(method):
    model = Block().bfloat16()
    model.spare = nn.Linear(8, 8).bfloat16()
    weight = model.spare.weight.clone()
    with pytest.warns(UserWarning, match="not reached by calibration.*spare"):
        report = sparsify(model, method, calibration=torch.randn(5, 8).bfloat16(), progress=False)
    assert report.pruned == ["up", "down"] and torch.equal(model.spare.weight, weight)


@pytest.mark.parametrize("quantize", [torch.int8, torch.float8_e4m3fn])
def test_a_float32_model_can_be_quantised(device, quantize):
    model, x = mlp(torch.float32), torch.randn(50, 12)
    expected = oracle.prune_in_stages(model, [["0"], ["2"]], [x], oracle.wanda)(x)
    sparsify(model.to(device), "wanda", calibration=[(x,)], quantize=quantize, progress=False)
    assert model[0].weight.dtype == quantize
    assert (model(x.to(device)).cpu() - expected).norm() < 0.06 * expected.norm()


def test_autocast_does_not_keep_the_dense_weights(device):
    model, x = mlp(torch.float32).to(device), torch.randn(50, 12, device=device)
    results = []
    for cache, each in ((True, model), (False, copy.deepcopy(model))):
        with torch.autocast(device.type, torch.bfloat16, cache_enabled=cache):
            sparsify(each, "sparsegpt", calibration=x, compress=False, progress=False)
            results.append((each.state_dict(), each(x)))
    torch.testing.assert_close(*results)


def test_modes_are_restored_and_dense_weights_freed(capsys):
    model = nn.Sequential(*mlp(), nn.BatchNorm1d(8, dtype=torch.bfloat16))
    model[2].eval()
    weight = weakref.ref(model[0].weight)
    sparsify(model, "wanda", calibration=torch.randn(9, 12).bfloat16())
    assert [module.training for module in model] == [True, True, False, True, True]
    assert model[4].num_batches_tracked == 0 and weight() is None
    assert "/2]" in capsys.readouterr().err


def test_an_interrupted_call_can_be_repeated():
    def interrupt(*_):
        if isinstance(model.blocks[1].up, SparseLinear):
            raise KeyboardInterrupt

    model, x = Stack("plain").bfloat16(), torch.randn(20, 8).bfloat16()
    with model.blocks[2].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        sparsify(model, "wanda", calibration=x, progress=False)
    assert model.training and not any(module._forward_pre_hooks for module in model.modules())
    assert len(sparsify(model, "wanda", calibration=x, progress=False).pruned) == 4
    assert len(sparse_names(model)) == 8


X = torch.ones(3, 12, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"method": "random"}, ValueError, "magnitude, wanda, sparsegpt"),
        ({}, ValueError, "needs calibration"),
        ({"calibration": []}, ValueError, "no batches"),
        ({"calibration": "text.txt"}, TypeError, "batches of the model's inputs"),
        ({"calibration": ["some text"]}, TypeError, "tokenise"),
        ({"calibration": [X, X * torch.nan]}, ValueError, "NaN"),
        ({"calibration": X, "skip": ["7"]}, ValueError, "matches no linear layer"),
        ({"calibration": X, "skip": ["*"]}, ValueError, "no dense linear layer"),
        ({"calibration": X, "quantize": torch.int32}, TypeError, "quantize must be"),
        ({"calibration": X, "quantize": torch.int8, "compress": False}, ValueError, "compress=True"),
    ],
)
def test_bad_arguments_change_nothing(options, error, message):
    model = mlp()
    before = copy.deepcopy(model)
    with pytest.raises(error, match=message):
        sparsify(model, **{"method": "sparsegpt", "progress": False} | options)
    assert_same_state(model, before)


def test_unsuitable_models_are_refused():
    broken = mlp()
    broken[2].weight.data[0, 0] = torch.inf
    for model, message in [
        (mlp(torch.float32), r"model\.to\(torch\.bfloat16\)"),
        (mlp().to("meta"), "meta device"),
        (nn.Linear(4, 4), "nn.Sequential"),
        (broken, "weight of 2 holds NaN or infinity"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            sparsify(model, "magnitude")
        assert not sparse_names(model)


def test_pruning_imports_no_optional_package():
    code = """
import sys, torch, sparsetile
sparsetile.sparsify(torch.nn.Sequential(torch.nn.Linear(4, 4)).half(), "magnitude", progress=False)
print([name for name in ("transformers", "safetensors", "huggingface_hub") if name in sys.modules])
"""
    assert run_python(code) == "[]\n"
