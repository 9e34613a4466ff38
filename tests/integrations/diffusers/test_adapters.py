"""Each family of models against its own processors."""

import copy
import functools
import io
from unittest import mock

import pytest
import torch

import sparsetile
from sparsetile.integrations.diffusers import dense_attention, sparse_attention
from tests.integrations.diffusers.test_wan import _exact_convolutions  # noqa: F401
from tests.integrations.diffusers.tiny import (
    BLOCK,
    CLOSE,
    FAMILIES,
    REACH,
    SELECTION,
    TEXT,
    VARIANTS,
    WINDOW,
    build,
    diffusers,
    masked,
    sparse_run,
)


@pytest.mark.parametrize("kind", FAMILIES + VARIANTS)
def test_keeping_every_block_gives_the_stock_output(device, kind):
    case = build(kind, device)
    expected, processors = case.run(), case.model.attn_processors
    with dense_attention(case.model) as dense:
        torch.testing.assert_close(case.run(), expected, **CLOSE)
    with sparse_attention(case.model, top_p=1, block_size=BLOCK) as sparse:
        torch.testing.assert_close(case.run(), expected, **CLOSE)
    assert dense.exact_reasons == {"no precision was given": sparse.sparse_calls} and sparse.density == 1
    assert case.model.attn_processors == processors and torch.equal(case.run(), expected)


@pytest.mark.parametrize("options", [WINDOW, SELECTION], ids=["window", "selection"])
@pytest.mark.parametrize("kind", FAMILIES + VARIANTS)
def test_it_matches_masked_attention_and_keeps_the_text_and_the_window(device, kind, options):
    case = build(kind, device)
    out, _, masks = sparse_run(case, **options)
    with masked(masks):
        torch.testing.assert_close(out, case.run(), **CLOSE)
    assert (out - case.run()).abs().max() > 0.005
    gaps = (case.places[:, None] - case.places).abs()
    needed = gaps.isnan().any(-1)
    if options is WINDOW:
        needed |= (gaps <= torch.tensor(REACH, device=device)).all(-1)
    assert all(mask[..., needed].all() for mask in masks)


@pytest.mark.parametrize("precision", [None, "int8"])
@pytest.mark.parametrize("kind", ["hunyuan", "qwen"])
def test_padding_changes_no_bit_and_needs_no_bias(device, calls_run, kind, precision):
    case = build(kind, device)
    real = next(value for name, value in case.inputs.items() if name.endswith("mask"))
    text = case.inputs["encoder_hidden_states"]
    with dense_attention(case.model, precision):
        assert torch.equal(case.run(), case.run(encoder_hidden_states=text.where(real[..., None], 9)))
    with sparse_attention(case.model, **SELECTION, precision=precision):
        assert torch.equal(case.run(), case.run(encoder_hidden_states=text.where(real[..., None], 9)))
    assert calls_run and all(getattr(call, "bias", None) is None for _, call in calls_run)


def test_padded_text_stays_on_the_hopper_kernel(request):
    case = build("qwen")
    torch.nn.Module.bfloat16(case.model)
    inputs = {name: case.inputs[name].bfloat16() for name in ("hidden_states", "encoder_hidden_states")}
    sparse_attention(case.model, "window", window=REACH, block_size=64)
    request.getfixturevalue("launches")
    with mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=False), sparsetile.trace() as calls:
        case.run(**inputs)
    assert [call.backend for call in calls if call.precision] == ["hopper"] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["hunyuan", "flux"])
def test_a_pass_never_waits(device, kind):
    case = build(kind, device)
    sparse_attention(case.model, **SELECTION, window=REACH, dense_above=900)
    expected = case.run()
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = case.run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(out, expected)


@pytest.mark.parametrize("shape", [(2, 1, 1, 90 + TEXT), (90 + TEXT, 90 + TEXT)])
def test_a_users_mask_may_hide_any_token(device, shape):
    case = build("flux", device)
    case.inputs["joint_attention_kwargs"] = {"attention_mask": torch.rand(shape, device=device) < 0.8}
    out, _, masks = sparse_run(case, **WINDOW)
    with masked(masks):
        torch.testing.assert_close(out, case.run(), **CLOSE)


@pytest.mark.parametrize("kind", FAMILIES)
def test_early_steps_are_dense_on_the_schedulers_scale_and_all_take_the_precision(device, kind):
    case = build(kind, device)
    expected = case.run()
    with sparse_attention(case.model, **WINDOW, layers=[-1], dense_above=499, precision="int8") as setting:
        assert 1e-5 < (case.run() - expected).norm() / expected.norm() < 0.05
        assert (setting.sparse_calls, setting.exact_calls) == (0, 1)
        case.run(timestep=case.inputs["timestep"] * 0.99)
    assert (setting.sparse_calls, setting.exact_calls) == (1, 1) and setting.precision_calls >= 2


@pytest.mark.parametrize("kind", FAMILIES[1:])
def test_checkpointed_lora_training_with_another_pass_before_the_backward_one(device, kind):
    peft = pytest.importorskip("peft")
    case = build(kind, device)
    case.model.add_adapter(peft.LoraConfig(target_modules=["to_q", "to_v"], init_lora_weights=False))
    weights = [weight for weight in case.model.parameters() if weight.requires_grad]
    with masked(sparse_run(case, **WINDOW)[2]):
        expected = torch.autograd.grad(case.model(**case.inputs).sample.square().sum(), weights)
    case.model.enable_gradient_checkpointing()
    with sparse_attention(case.model, **WINDOW, dense_above=600):
        loss = case.model(**case.inputs).sample.square().sum()
        case.run(timestep=case.inputs["timestep"] * 1.5)
        torch.testing.assert_close(torch.autograd.grad(loss, weights), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("how", ["groups", "accelerate"])
@pytest.mark.parametrize("kind", FAMILIES)
def test_offloading_that_starts_after_the_setting(device, kind, how):
    case = build(kind, device)
    sparse_attention(case.model, **SELECTION)
    expected = case.run()
    if how == "groups":
        case.model.enable_group_offload(device, num_blocks_per_group=1)
    else:
        pytest.importorskip("accelerate").cpu_offload(case.model, device)
    torch.testing.assert_close(case.run(), expected, **CLOSE)


def test_an_ip_adapter_keeps_its_weights_and_its_own_attention(device):
    case = build("flux", device)
    processor = diffusers.models.transformers.transformer_flux.FluxIPAdapterAttnProcessor(32, 8, device=device)
    case.model.transformer_blocks[0].attn.set_processor(processor)
    case.inputs["joint_attention_kwargs"] = {"ip_hidden_states": [torch.randn(2, 4, 8, device=device)]}
    names = list(case.model.state_dict())
    out, _, masks = sparse_run(case, **WINDOW)
    with masked(masks):
        torch.testing.assert_close(out, case.run(), **CLOSE)
    with dense_attention(case.model):
        assert list(case.model.state_dict()) == names
        case.model.transformer_blocks[0].attn.processor.scale = [0.5]
    assert processor.scale == [0.5]


def test_a_back_end_chosen_in_diffusers_waits_for_the_settings_end(device):
    case = build("flux", device)
    with sparse_attention(case.model, **WINDOW):
        expected = case.run()
        for processor in case.model.attn_processors.values():
            processor._attention_backend = "flex"
        assert torch.equal(case.run(), expected)
    assert {processor._attention_backend for processor in case.model.attn_processors.values()} == {"flex"}


def test_a_copied_or_pickled_model_keeps_its_setting():
    case, file = build("cogvideox"), io.BytesIO()
    with sparse_attention(case.model, **WINDOW):
        expected, twin = case.run(), copy.deepcopy(case.model)
        torch.save(case.model, file)
    file.seek(0)
    assert torch.equal(case.run(twin), expected)
    assert torch.equal(case.run(torch.load(file, weights_only=False)), expected)


class Custom:
    def __call__(self, attn, hidden_states, *arguments, **keywords):
        return hidden_states


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_wan_processor_of_the_users_runs_and_its_attention_is_sparse(device, when):
    case = build("wan", device)
    masks, attention = sparse_run(case, **WINDOW)[2], case.model.blocks[0].attn1

    class Doubling(type(attention.processor)):
        def __call__(self, *arguments):
            return 2 * super().__call__(*arguments)

    own = Doubling()
    if when == "before":
        attention.set_processor(own)
    with sparse_attention(case.model, **WINDOW) as setting:
        if when == "after":
            attention.set_processor(own)
        out = case.run()
    assert attention.processor is own and (setting.sparse_calls, setting.exact_calls) == (1, 0)
    with masked(masks):
        torch.testing.assert_close(out, case.run(), **CLOSE)


class Causal:
    def __call__(self, attn, hidden_states, *_):
        x = hidden_states[:, None]
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)[:, 0]


@pytest.mark.parametrize("kind", [Custom, Causal])
def test_a_wan_processor_with_other_attention_keeps_its_result_and_counts_as_exact(kind):
    case = build("wan")
    case.model.blocks[0].attn1.set_processor(kind())
    out, setting, _ = sparse_run(case, **WINDOW)
    assert torch.equal(out, case.run()) and setting.sparse_calls == 0
    assert setting.exact_reasons == {"the processor ran other attention than the dispatcher's": 1}


def test_another_processor_is_refused_in_joint_attention():
    case, cause = build("flux"), r"single_transformer_blocks\.0\.attn has the processor Custom"
    attention = case.model.single_transformer_blocks[0].attn
    with sparse_attention(case.model), pytest.raises(TypeError, match=cause):
        attention.set_processor(Custom())
        case.run()
    with pytest.raises(TypeError, match=cause):
        sparse_attention(case.model)
    attention.set_processor(lambda *arguments: None)
    with pytest.raises(TypeError, match="has a function as its processor"):
        dense_attention(case.model)


def load_ip_adapter(case):
    shapes = {"weight": (32, 8), "bias": (32,)}
    generator = torch.Generator().manual_seed(0)
    linear = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    projection = {f"proj.{name}": x for name, x in linear.items()}
    projection |= {"norm.weight": torch.ones(8), "norm.bias": torch.zeros(8)}
    layers = {f"0.to_{which}_ip.{name}": x for which in "kv" for name, x in linear.items()}
    case.model._load_ip_adapter_weights([{"image_proj": projection, "ip_adapter": layers}], low_cpu_mem_usage=False)
    case.inputs["joint_attention_kwargs"] = {"ip_adapter_image_embeds": [torch.ones(2, 1, 8)]}


@pytest.mark.parametrize("setting", [dense_attention, functools.partial(sparse_attention, **WINDOW)])
@pytest.mark.parametrize(
    ("kind", "change"), [("flux", load_ip_adapter), ("cogvideox", lambda case: case.model.fuse_qkv_projections())]
)
def test_a_setting_follows_processors_that_diffusers_sets_under_it(kind, change, setting):
    late = build(kind)
    early = copy.deepcopy(late)
    change(early)
    with setting(early.model, precision="int8") as first, setting(late.model, precision="int8") as second:
        change(late)
        assert torch.equal(late.run(), early.run())
    assert first.precision_calls == second.precision_calls > 0
    assert [*map(type, late.model.attn_processors.values())] == [*map(type, early.model.attn_processors.values())]
    assert torch.equal(late.run(), early.run())


def test_what_cannot_run_is_refused_with_its_cause():
    case = build("cogvideox")
    with sparse_attention(case.model, **WINDOW):
        with pytest.raises(ValueError, match=r"attn1 did not get the order.*transformer\.forward"):
            case.run(case.model.forward)
        case.model.transformer_blocks[0].attn1.processor = Custom()
        with pytest.raises(ValueError, match=r"processor of .*attn1 was replaced"):
            case.run()
    case = build("flux")
    with sparse_attention(case.model), pytest.raises(ValueError, match="needs the argument 'img_ids'"):
        case.run(case.model.forward)
    case = build("cogvideox")
    case.model.transformer_blocks[0].attn1.set_processor(diffusers.models.attention_processor.AttnProcessor2_0())
    skip = diffusers.LayerSkipConfig([0], "transformer_blocks", False, skip_attention_scores=True, skip_ff=False)
    diffusers.apply_layer_skip(case.model, skip)
    with pytest.raises(ValueError, match="skip_attention_scores"):
        dense_attention(case.model)
    case = build("ltx")
    case.model.proj_in.register_forward_hook(lambda _, __, x: x[:, :45])
    case.model.rope.register_forward_hook(lambda _, __, pair: tuple(x[:, :45] for x in pair))
    with sparse_attention(case.model), pytest.raises(ValueError, match="did not attend over the 90 tokens"):
        case.run()


@pytest.mark.parametrize("kind", FAMILIES[1:])
def test_bf16_is_as_close_as_diffusers_own(device, kind):
    case = build(kind, device)
    masks = sparse_run(case, **WINDOW)[2]
    with masked(masks):
        exact = case.run()
        with torch.autocast(device.type, torch.bfloat16):
            stock = case.run()
    with torch.autocast(device.type, torch.bfloat16):
        out = sparse_run(case, **WINDOW)[0]
    assert (out - exact).abs().mean() < 1.5 * (stock - exact).abs().mean()
