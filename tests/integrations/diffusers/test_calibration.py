"""`calibrate` for diffusers, on tiny models in which it is known what matters."""

import copy
from unittest import mock

import pytest
import torch

import sparsetile
from sparsetile.integrations.diffusers import calibrate, calibration, sensitivity, sparse_attention, steps
from sparsetile.integrations.diffusers.layout import Pattern
from tests.integrations.diffusers.test_wan import _exact_convolutions  # noqa: F401
from tests.integrations.diffusers.tiny import BLOCK, FAMILIES, VIDEO, build, diffusers, wan_pipeline

QUICK = {"method": "pooled", "block_size": BLOCK}
PATTERN = Pattern(None, BLOCK, None, QUICK)
SIZE = {"num_frames": 4 * VIDEO[0] - 3, "height": 16 * VIDEO[1], "width": 16 * VIDEO[2]}


@pytest.fixture(autouse=True)
def _scaled_down(monkeypatch):
    for module in (sensitivity, calibration):
        monkeypatch.setattr(module, "LEVELS", (0.1, 0.6, 1.0))
    monkeypatch.setattr("sparsetile.integrations._allocation._SEARCHED", 8)


def calls(case, *timesteps):
    latents, timestep = case.inputs["hidden_states"], case.inputs["timestep"]
    return [
        case.inputs | {"hidden_states": torch.randn_like(latents), "timestep": timestep * t / 500} for t in timesteps
    ]


def error_of(case, call, **setting):
    exact = case.run(**call)
    with sparse_attention(case.model, **setting) as sparse:
        return float((case.run(**call) - exact).norm() / exact.norm()), sparse.density


def figures_of(model, inputs):
    return sensitivity.sensitivities(steps.step_of(model, inputs), PATTERN, torch.Generator().manual_seed(0), print)


@pytest.mark.parametrize("kind", [*FAMILIES, "vace"])
def test_the_figures_are_those_of_the_held_out_input_and_the_model_is_as_it_was(device, kind):
    case = build(kind, device)
    inputs, before, processors = calls(case, 500, 500), case.run(), case.model.attn_processors
    settings = calibrate(case.model.train(), inputs, 0.8, **QUICK, window=(0, 0, 0) if kind == "wan" else None)
    assert case.model.training and not case.model.gradient_checkpointing and case.model.attn_processors == processors
    assert all(weight.grad is None for weight in case.model.parameters())
    assert torch.equal(case.run(case.model.eval()), before)
    assert error_of(case, inputs[1], settings=settings) == pytest.approx((settings.error, settings.density), rel=0.01)
    assert 0.5 < settings.density < 0.85 and settings.error > 0


def test_the_estimate_is_the_error_that_one_head_causes(device):
    case = build("wan", device)
    case.model.blocks[0].attn1.to_out[0].weight.data[:, :16] *= 0.2
    blocks, errors = figures_of(case.model, case.inputs)[:, 0]
    for head, top_p in enumerate(([0.1, 1], [1, 0.1])):
        error, density = error_of(case, {}, top_p=top_p, **QUICK)
        assert float(errors[head, 0].sqrt()) == pytest.approx(error, rel=0.25)
        assert density == (blocks[head, 0] + blocks[1 - head, -1]) / blocks[:, -1].sum()


def test_blocks_go_to_the_head_and_the_range_that_matter(device):
    case = build("wan", device)
    attention, now = case.model.blocks[0].attn1, {}
    case.model.register_forward_pre_hook(lambda _, __, given: now.update(given), with_kwargs=True)
    early = torch.arange(32, device=device) < 16  # The first head matters early, and the second one late.
    attention.to_out[0].register_forward_pre_hook(lambda _, x: x[0] * (early == (now["timestep"][0] > 500)))
    settings = calibrate(case.model, calls(case, 900, 100, 800, 200, 900, 100), 0.6, ranges=2, **QUICK)
    assert settings.boundaries == ((pytest.approx(500),),) and settings.top_p == ((((1, 0.1), (0.1, 1)),),)
    assert settings.error < 1e-5


def test_a_bound_on_the_error_is_met_with_fewer_blocks_the_looser_it_is():
    case = build("wan")
    inputs = calls(case, 500, 500)
    default, _ = error_of(case, inputs[1], **QUICK)
    found = {bound: calibrate(case.model, inputs, max_error=bound, **QUICK) for bound in (0, None, 0.03, 1)}
    assert found[0].density == 1 >= found[None].density >= found[0.03].density > found[1].density == 1 / 6
    assert all(settings.error <= (default if bound is None else bound) for bound, settings in found.items())


def test_a_pipeline_with_two_transformers_from_its_prompts(device, capsys):
    pipeline, embeddings = wan_pipeline(build("wan", device), build("wan", device)), torch.randn(1, 6, 8, device=device)
    pipeline.encode_prompt = lambda prompt, **_: (embeddings * len(prompt), -embeddings)
    options, state = SIZE | {"num_inference_steps": 6}, torch.get_rng_state()
    settings = calibrate(pipeline, ["a cat", "a tall ship"], 0.7, ranges=2, **QUICK, **options)
    assert torch.equal(torch.get_rng_state(), state) and "generating input 1" in capsys.readouterr().err
    t = pipeline.scheduler.timesteps.tolist()  # The first transformer takes two steps, and the second one four.
    assert [*settings.boundaries[0], *settings.boundaries[1]] == pytest.approx([sum(t[:2]) / 2, sum(t[3:5]) / 2])
    with sparse_attention(pipeline, settings=settings) as sparse:
        pipeline("a tall ship", **options, output_type="latent", generator=torch.Generator().manual_seed(1))
    assert sparse.sparse_calls == 12 and sparse.density == pytest.approx(settings.density, abs=0.02)

    settings = calibrate(pipeline, ["a", "b"], 0.7, **QUICK, **SIZE, num_inference_steps=1)
    assert settings.top_p[1] == (((1, 1),),) != settings.top_p[0]


def test_a_range_has_steps_to_fit_and_steps_to_check():
    def at(*timesteps):
        return [steps.Step(None, timestep, {}, (timestep,)) for timestep in timesteps]

    assert steps.boundaries_of(None, at(900, 700, 300, 100), at(900, 700, 300, 100), 4) == (800, 500, 200)
    assert steps.boundaries_of(None, at(900, 700, 300, 100), at(700, 100), 4) == (500,)
    assert steps.boundaries_of(None, at(900, 700, 300), at(100), 4) == ()


def test_only_one_blocks_activations_are_alive():
    case, alive, most = build("qwen"), torch.utils.weak.WeakIdKeyDictionary(), []
    for block in case.model.transformer_blocks:  # The activation's input is saved for its gradient.
        block.img_mlp.net[0].proj.register_forward_hook(lambda _, __, x: alive.update({x.untyped_storage(): 1}))
        block.img_mlp.register_forward_hook(lambda *_: most.append(len(alive)))
    figures_of(case.model, case.inputs)
    assert most == [0, 0, 1, 1]  # in the forward pass, and then in the backward one


def test_nothing_is_saved_for_the_weights_gradients_and_each_trains_as_before():
    case, saved = build("wan"), []
    case.model.proj_out.requires_grad_(False)
    trains, last = [weight.requires_grad for weight in case.model.parameters()], case.model.blocks[0].ffn.net[2]
    last.register_forward_pre_hook(lambda *_: saved.append(last.weight.requires_grad))
    figures_of(case.model, case.inputs)
    assert saved == [False, False] and [weight.requires_grad for weight in case.model.parameters()] == trains


def test_blocks_are_shared_out_on_the_cpu_whatever_the_default_device():
    case = build("wan")
    given = [case.model], [()], [steps.step_of(case.model, case.inputs)], PATTERN, print
    with mock.patch.object(calibration, "sensitivities", return_value=figures_of(case.model, case.inputs)):
        expected = calibration._Budget(*given).top_p(0.7)
        with torch.device("meta"):
            assert calibration._Budget(*given).top_p(0.7) == expected


def test_the_scale_of_a_lora_holds_in_the_backward_pass():
    case = build("wan")
    config = pytest.importorskip("peft").LoraConfig(target_modules=["to_v"], init_lora_weights=False)
    case.model.add_adapter(config)
    scaled = figures_of(case.model, case.inputs | {"attention_kwargs": {"scale": 3.0}})
    case.model.set_adapters("default", 3.0)
    torch.testing.assert_close(scaled, figures_of(case.model, case.inputs), rtol=1e-3, atol=0)


@pytest.mark.parametrize("how", ["compiled", "offloaded", "inference mode", "sparse"])
def test_what_surrounds_the_model_changes_nothing(device, how):
    case = build("wan", device)
    inputs, model = calls(case, 500, 500), copy.deepcopy(case.model)
    if how == "compiled":
        model = torch.compile(model, backend=mock.Mock(side_effect=AssertionError))
    elif how == "offloaded":
        pytest.importorskip("accelerate").cpu_offload(model, device)
    elif how == "sparse":
        sparse_attention(model, top_k=1, precision="int8")
    with torch.inference_mode(how == "inference mode"):
        assert calibrate(model, inputs, 0.7, **QUICK) == calibrate(case.model, inputs, 0.7, **QUICK)
    assert all(weight.requires_grad for weight in model.parameters())
    assert how != "offloaded" or all(weight.is_meta for weight in model.parameters())


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["enable_model_cpu_offload", "enable_sequential_cpu_offload"])
def test_an_offloaded_pipeline_ends_off_the_gpu(device, how, monkeypatch):
    pytest.importorskip("accelerate")
    monkeypatch.setenv("SPARSETILE_BACKEND", "torch")  # which compiles nothing
    pipeline = wan_pipeline(build("wan", device), build("wan", device))
    inputs = [{"prompt_embeds": torch.randn(1, 6, 8, device=device)} for _ in range(2)]
    options = SIZE | QUICK | {"num_inference_steps": 4, "guidance_scale": 1}
    expected = calibrate(pipeline, inputs, 0.8, **options)
    getattr(pipeline, how)()
    assert calibrate(pipeline, inputs, 0.8, **options).error == pytest.approx(expected.error, rel=0.05)
    assert not any(x.is_cuda for model in (pipeline.transformer, pipeline.transformer_2) for x in model.parameters())


@pytest.mark.gpu
def test_bf16_on_the_kernels(device):
    case = build("cogvideox", device)
    case.model.bfloat16()
    case.inputs["hidden_states"] = torch.randn(2, 3, 4, 32, 32, device=device).bfloat16()
    case.inputs["encoder_hidden_states"] = case.inputs["encoder_hidden_states"].bfloat16()
    with sparsetile.trace() as traced:
        settings = calibrate(case.model, [case.inputs] * 2, 0.7, method="pooled", block_size=64)
    assert 0.4 < settings.density <= 0.7 and 0 < settings.error < 0.1
    assert "torch" not in {call.backend for call in traced if call.operation.startswith("attention")}


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        (lambda ok: {"inputs": ok[:1]}, ValueError, "at least two"),
        (lambda ok: {"inputs": ok[0]}, TypeError, "must be a list"),
        (lambda ok: {"inputs": ["a cat", "a dog"]}, TypeError, "prompts need its pipeline"),
        (lambda ok: {"hieght": 480}, TypeError, "input 0.*hieght"),
        (lambda ok: {"max_error": 0.1, "density": 0.5}, ValueError, "not both"),
        (lambda ok: {"ranges": 0}, ValueError, "ranges must be at least 1"),
        (lambda ok: {"method": "window"}, ValueError, "method must be"),
        (lambda ok: {"density": 0.01}, ValueError, "density must be at least 0.167"),
        (lambda ok: {"inputs": [ok[0] | {"timestep": ok[0]["timestep"] / 0}, ok[1]]}, ValueError, "not finite"),
        (lambda ok: {"inputs": [ok[0], ok[1] | {"timestep": ok[0]["timestep"] / 0}]}, ValueError, "not finite"),
    ],
)
def test_bad_input_is_named_and_leaves_no_setting(change, error, cause):
    case = build("wan")
    inputs, processors = calls(case, 500, 500), case.model.attn_processors
    with pytest.raises(error, match=cause):
        calibrate(case.model, **QUICK | {"inputs": inputs} | change(inputs))
    assert case.model.attn_processors == processors and not case.model.gradient_checkpointing


def test_the_least_density_that_a_refusal_names_is_accepted(monkeypatch):
    def figures(*arguments):
        blocks, errors = sensitivity.sensitivities(*arguments)
        blocks = torch.full_like(blocks, 10000)
        blocks[..., 0] = 4914
        return torch.stack((blocks, errors))

    monkeypatch.setattr("sparsetile.integrations.diffusers.calibration.sensitivities", figures)
    case = build("wan")
    with pytest.raises(ValueError, match=r"density must be at least 0\.492 "):
        calibrate(case.model, calls(case, 500, 500), 0.01, **QUICK)
    assert calibrate(case.model, calls(case, 500, 500), 0.492, **QUICK).density < 1


def test_a_model_whose_calls_cannot_be_repeated_is_refused():
    case = build("qwen")
    case.model.enable_cache(diffusers.FirstBlockCacheConfig())
    with pytest.raises(ValueError, match="disable_cache"):
        calibrate(case.model, calls(case, 500, 500))
    case.model.disable_cache()
    case.model.enable_group_offload(torch.device("cpu"), num_blocks_per_group=1)
    with pytest.raises(ValueError, match="has group offloading"):
        calibrate(case.model, calls(case, 500, 500))
    with torch.inference_mode(), pytest.raises(ValueError, match=r"loaded or moved under torch\.inference_mode"):
        calibrate(build("qwen").model, calls(case, 500, 500))
