"""`calibrate` spends blocks where they matter, reports what it measured, and leaves the model as it was."""

import itertools
import json

import pytest
import torch
import torch.nn.functional as F

from sparsetile.integrations._allocation import Frontier
from sparsetile.integrations.transformers import (
    PrefillSettings,
    calibrate,
    calibration,
    sensitivity,
    set_precision,
    sparse,
    sparse_prefill,
)
from tests.integrations.transformers.models import VOCABULARY, padded, tiny

TOKENS, SMALL = 160, {"block_size": 16, "min_tokens": 32}


@pytest.fixture(autouse=True)
def _scaled_down(monkeypatch):
    for module in (sensitivity, calibration):
        monkeypatch.setattr(module, "LEVELS", (0.3, 0.8, 1.0))
    for module in (sparse, calibration):
        monkeypatch.setattr(module, "LOCAL_TOKENS", 1)
    monkeypatch.setattr("sparsetile.integrations._allocation._SEARCHED", 8)


def texts(count=2):
    return torch.randint(1, VOCABULARY, (count, TOKENS)).unbind()


@torch.no_grad()
def measured(model, ids, **setting):
    """The density and the divergence, as a user would measure them."""
    ids = ids[None].to(model.device)
    exact = model(ids).logits[0].log_softmax(1)
    with sparse_prefill(model, **SMALL, **setting) as prefill:
        logits = model(ids, labels=ids).logits[0].log_softmax(1)
    return prefill.density, F.kl_div(logits, exact, log_target=True, reduction="batchmean").item()


def test_the_frontier_holds_the_least_error_for_its_blocks():
    blocks, errors = torch.rand(3, 4).double().cumsum(1), torch.rand(3, 4).double().cumsum(1).flip(1)
    totals = [
        [figure[range(3), choice].sum() for figure in (blocks, errors)]
        for choice in itertools.product(range(4), repeat=3)
    ]
    frontier = Frontier(blocks, errors)
    choices = [frontier.levels(density) for density in torch.linspace(frontier.lowest, 1.001, 50).tolist()]
    assert choices[0].tolist() == [0] * 3 and choices[-1].tolist() == [3] * 3
    for choice in choices:
        budget, error = (figure[range(3), choice].sum() for figure in (blocks, errors))
        assert error == min(other for kept, other in totals if kept <= budget)


def test_the_frontier_of_126_layers_of_128_heads_meets_a_density():
    blocks, errors = torch.rand(2, 126 * 128, 10).double().cumsum(2)
    with torch.device("meta"):  # A program may have set any default device.
        levels = Frontier(blocks, errors.flip(1)).levels(0.5)
    assert 0.4999 < blocks.gather(1, levels[:, None]).sum() / blocks[:, -1].sum() <= 0.5


def test_a_head_that_reaches_no_logit_gets_the_fewest_blocks(device):
    model, batches = tiny("llama", device), texts()
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight[:, :32] = 0
    settings = calibrate(model, batches, density=0.8, method="antidiagonal", **SMALL)
    assert [layer[2:] for layer in settings.top_p] == [(1.0, 1.0)] * 2
    assert settings.error < 1e-6 and settings.density == pytest.approx(0.78, abs=0.03)
    assert measured(model, batches[1], top_p=0.8)[1] > 1e-4


@pytest.mark.parametrize("kind", ["granitemoe", "gemma2", "gpt2"])
def test_its_figures_are_those_of_the_held_out_batch_and_within_the_bound(device, kind):
    model, batches = tiny(kind, device), texts()
    bound = measured(model, batches[1], top_p=0.5)[1] / 2
    settings = calibrate(model, batches, max_error=bound, **SMALL)
    assert measured(model, batches[1], settings=settings) == pytest.approx((settings.density, settings.error), rel=0.02)
    assert 0 < settings.error <= bound and settings.density < 1
    assert [layer is None for layer in settings.top_p] == [kind == "gemma2", False]  # Its first layer has a window.


def test_the_default_bound_is_the_error_of_sparse_prefills_default_whatever_the_method(device):
    model, batches = tiny("llama", device, initializer_range=0.5), texts()
    settings, bound = calibrate(model, batches, **SMALL), measured(model, batches[1])[1]
    assert settings.method == "pooled" and settings.error <= bound * 1.02
    assert settings == calibrate(model, batches, max_error=bound, **SMALL)


def test_the_estimate_is_near_the_divergence(device):
    model, ids = tiny("llama", device, num_hidden_layers=1), texts(1)[0]
    batches = calibration.as_batches(model, [ids] * 4)
    _, _, errors = calibration._probe(model, batches, "antidiagonal", (16, 16), 32, lambda *_, **__: None)
    assert errors[:, 1].sum() / (4 * TOKENS) == pytest.approx(measured(model, ids, top_p=0.8)[1], rel=0.35)


def test_padding_counts_for_nothing_and_logits_are_sampled(device, monkeypatch):
    monkeypatch.setattr(sensitivity, "_MOST_LOGITS", 3 * 100 * VOCABULARY)
    model, batch = tiny("llama", device), padded("both", TOKENS, device)
    other = batch | {"input_ids": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, 5)}
    first, second = (calibrate(model, [inputs] * 2, density=0.9, **SMALL) for inputs in (batch, other))
    assert first == second and first.error > 0


def test_a_wrapped_model_in_training_is_left_as_it_was(device):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny("llama", device), peft.LoraConfig(target_modules=["q_proj"])).train()
    model.get_output_embeddings().eval()

    def state():
        return [(m.training, set(vars(m)), len(m._forward_hooks)) for m in model.modules()]

    before = state()
    with torch.inference_mode():
        calibrate(model, texts(), density=0.9, **SMALL)
    assert state() == before and model.config._attn_implementation == "eager"
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("tuning", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_a_learned_prompt_is_not_left_out_silently(tuning):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(
        tiny("llama", "cpu"), getattr(peft, tuning)(task_type="CAUSAL_LM", num_virtual_tokens=4)
    )
    with pytest.raises(ValueError, match="learned prompt"):
        calibrate(model, texts(), density=0.9, **SMALL)
    assert calibrate(model.get_base_model(), texts(), density=0.9, **SMALL).density < 1


@pytest.mark.parametrize("kinds", [["mamba", "hybrid"], ["hybrid", "hybrid"]])
def test_shared_attention_modules_are_refused(kinds):
    model = tiny("zamba2", "cpu", layers_block_type=kinds, n_mamba_heads=4, mamba_d_state=8)
    with pytest.raises(ValueError, match="shares its attention modules"):
        calibrate(model, texts(), density=0.9, **SMALL)


def test_a_value_for_each_head_must_fit_every_layer_that_can_be_sparse():
    sizes = {"num_attention_heads_per_layer": [4, 6], "mlp_layer_types": ["dense"] * 2, "sliding_window": 16}
    with pytest.raises(ValueError, match="6 heads"):
        sparse_prefill(tiny("laguna", "cpu", layer_types=["full_attention"] * 2, **sizes), top_p=[0.9] * 4)
    model = tiny("laguna", "cpu", layer_types=["sliding_attention", "full_attention"], **sizes)
    ids = texts()[0]
    each, same = (measured(model, ids, top_p=top_p)[0] for top_p in ([0.5] * 6, 0.5))
    assert each == same < 1


def test_each_layer_may_have_its_own_number_of_heads():
    layers = {"layer_types": ["full_attention"] * 2, "mlp_layer_types": ["dense"] * 2}
    model, other = (tiny("laguna", "cpu", num_attention_heads_per_layer=n, **layers) for n in ([4, 6], [6, 4]))
    batches = texts()
    settings = calibrate(model, batches, density=0.8, **SMALL)
    assert list(map(len, settings.top_p)) == [4, 6]
    assert measured(model, batches[1], settings=settings) == pytest.approx((settings.density, settings.error), rel=1e-3)
    with pytest.raises(ValueError, match="layer 0 of the model has 6 causal heads, and not 4"):
        sparse_prefill(other, settings=settings)
    window = {"method": "streaming", "local_tokens": 16, "sink_tokens": 16}
    every, last = (1 - measured(model, batches[0], heads=heads, **window)[0] for heads in (None, iter([-1])))
    assert last == pytest.approx(every * 2 / 10) and every > 0


def test_a_compiled_model_with_settings_of_its_own_gives_the_plain_result_and_keeps_them(device):
    model, batches = tiny("llama", device), texts()
    plain = calibrate(model, batches, density=0.9, **SMALL)
    compiled = torch.compile(model, backend="eager")
    with sparse_prefill(compiled, top_k=2, **SMALL) as outer, set_precision(compiled, "int8") as precision:
        assert calibrate(compiled, batches, density=0.9, **SMALL) == plain
        assert outer.sparse_calls == precision.precision_calls == 0
        with torch.no_grad():
            model(batches[0][None].to(device))
        assert outer.sparse_calls == precision.precision_calls == 2


def test_a_model_that_was_compiled_in_place_gives_the_plain_result():
    model, batches = tiny("llama", "cpu"), texts()
    plain = calibrate(model, batches, density=0.9, **SMALL)
    model.forward = torch.compile(model.forward, backend="eager", fullgraph=True)
    model.model.layers[0].compile(backend="eager", fullgraph=True)
    assert calibrate(model, batches, density=0.9, **SMALL) == plain


def test_a_dispatched_model_gives_the_plain_result_and_its_weights_stay_offloaded():
    accelerate = pytest.importorskip("accelerate")
    model, batches, loaded = tiny("llama", "cpu"), texts(), []
    plain, layers = calibrate(model, batches, density=0.9, **SMALL), model.model.layers
    for layer in layers:
        accelerate.cpu_offload(layer, "cpu")
    # "meta" stands for the first GPU, which gets the arguments, while the last layer is on another.
    accelerate.hooks.add_hook_to_module(model, accelerate.hooks.AlignDevicesHook("meta", skip_keys="input_ids"))
    layers[0].mlp.register_forward_pre_hook(lambda *_: loaded.extend(not w.is_meta for w in layers.parameters()))
    assert calibrate(model, batches, density=0.9, **SMALL) == plain and not any(loaded)


def test_a_model_may_be_offloaded_whole():
    model, batches = tiny("llama", "cpu"), texts()
    plain = calibrate(model, batches, density=0.9, **SMALL)
    pytest.importorskip("accelerate").cpu_offload(model, "cpu")
    assert calibrate(model, batches, density=0.9, **SMALL) == plain


def test_batches_may_come_from_inference_mode_and_a_model_may_not():
    model, batches = tiny("llama", "cpu"), texts()
    plain = calibrate(model, batches, density=0.9, **SMALL)
    with torch.inference_mode():
        assert calibrate(model, [ids.clone() for ids in batches], density=0.9, **SMALL) == plain
        with pytest.raises(ValueError, match=r"loaded outside torch\.inference_mode"):
            calibrate(tiny("llama", "cpu"), batches, **SMALL)


def test_the_least_density_that_a_refusal_names_is_accepted(monkeypatch):
    blocks = torch.tensor([[4914.0, 8000, 10000]] * 8).double()
    monkeypatch.setattr(calibration, "_probe", lambda *_: ({0: 4, 1: 4}, blocks, blocks.flip(1)))
    with pytest.raises(ValueError, match=r"density must be at least 0\.492 "):
        calibrate(tiny("llama", "cpu"), texts(), density=0.01, **SMALL)
    assert calibrate(tiny("llama", "cpu"), texts(), density=0.492, **SMALL).top_p == ((0.3,) * 4,) * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"density": 0.5, "max_error": 0.1}, "not both"),
        ({"density": 45}, "at most 1"),
        ({"max_error": -1}, "negative"),
        ({"method": "streaming"}, "method must be"),
        ({"min_tokens": 300}, "batch 0 has 160 tokens"),
        ({"batches": texts(1)}, "at least two"),
        ({"batches": ["some", "text"]}, "tokenise text first"),
        ({"batches": [torch.rand(TOKENS)] * 2}, "must be token ids"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        calibrate(tiny("llama", "cpu"), **{"batches": texts(), **SMALL, **options})


def test_models_that_cannot_gain_are_refused_with_the_cause():
    with pytest.raises(ValueError, match="because the layer has a sliding window"):
        calibrate(tiny("mistral", "cpu"), texts(), **SMALL)
    with pytest.raises(ValueError, match="with its head, and LlamaModel"):
        calibrate(tiny("llama", "cpu").model, texts(), **SMALL)


SETTINGS = PrefillSettings("llama", "pooled", (16, 16), (None, (0.3, 0.5, 1.0, 0.9)), 0.5, 0.01)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_saved_settings_act_as_their_values(tmp_path, encoding):
    model, ids, path = tiny("llama", "cpu"), texts(1)[0], tmp_path / "settings.json"
    SETTINGS.save(path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        SETTINGS.save(path)
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert PrefillSettings.load(path) == SETTINGS
    by_hand = measured(model, ids, method="pooled", top_p=SETTINGS.top_p[1], layers=[1])
    assert measured(model, ids, settings=path) == by_hand


def test_version_1_opens(tmp_path):
    (path := tmp_path / "settings.json").write_text(
        '{"format": "sparsetile-prefill-settings", "version": 1, "model_type": "llama", "method": "pooled",'
        ' "block_size": [16, 16], "top_p": [null, [0.3, 0.5, 1.0, 0.9]], "density": 0.5, "error": 0.01}'
    )
    assert PrefillSettings.load(path) == SETTINGS


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": None}, 'no "format"'),
        ({"version": 2}, "its version is 2"),
        ({"topp": 1}, "missing or unknown: topp"),
        ({"top_p": [None, [0.5, 2, 0.5, 0.5]]}, "top_p of layer 1 must be above 0"),
        ({"top_p": [0.5, 0.5]}, "a number for each head"),
        ({"top_p": [[0.5] * 4]}, "for llama with 1 layers of 4 heads, but the model is llama with 2 layers"),
        ({"top_p": [[0.5] * 4, [0.5]]}, "of 1 or 4 heads"),
        ({"model_type": "qwen2"}, "calibrated for qwen2"),
        ('{"version": 1, "version": 1}', "appears twice"),
        ('{"format": "sparsetile-pre', "cannot read .*settings.json"),
    ],
)
def test_a_bad_or_foreign_file_is_refused(tmp_path, change, message):
    model, path = tiny("llama", "cpu"), tmp_path / "settings.json"
    SETTINGS.save(path)
    path.write_text(change if isinstance(change, str) else json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        sparse_prefill(model, settings=path)
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize("given", [{"top_p": 0.9}, {"method": "streaming"}, {"block_size": 64}, {"local_tokens": 1}])
def test_settings_overrule_no_argument_silently(given):
    with pytest.raises(ValueError, match=f"{next(iter(given))} cannot be given with settings"):
        sparse_prefill(tiny("llama", "cpu"), settings=SETTINGS, **given)
