"""The oracle is diffusers' own processor, given the same mask for every pair of tokens."""

import copy
from unittest import mock

import pytest
import torch

import sparsetile
from sparsetile.integrations.diffusers import dense_attention, sparse_attention
from sparsetile.integrations.diffusers.tiles import tile_order, window_blocks

diffusers = pytest.importorskip("diffusers")

GRID, REACH, BLOCK = (5, 9, 11), (1, 1, 2), 64
CONFIG = {"num_attention_heads": 2, "attention_head_dim": 24, "in_channels": 4, "out_channels": 4, "text_dim": 16}
CONFIG |= {"freq_dim": 16, "ffn_dim": 32, "num_layers": 2, "rope_max_seq_len": 32}
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(autouse=True)
def _exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # It would round the patch embedding to tf32.


def build(device, kind="text", grid=GRID):
    """A transformer and its inputs."""
    inputs = {
        "hidden_states": torch.randn(2, 4, grid[0], 2 * grid[1], 2 * grid[2]),
        "timestep": torch.tensor([500, 500]),
        "encoder_hidden_states": torch.randn(2, 512 if kind == "image" else 7, 16),
    }
    if kind == "vace":
        model = diffusers.WanVACETransformer3DModel(**CONFIG, vace_layers=[0], vace_in_channels=4)
        inputs["control_hidden_states"] = torch.randn_like(inputs["hidden_states"])
    elif kind == "image":
        model = diffusers.WanTransformer3DModel(**CONFIG, image_dim=8, added_kv_proj_dim=48)
        inputs["encoder_hidden_states_image"] = torch.randn(2, 5, 8)
    else:
        model = diffusers.WanTransformer3DModel(**CONFIG)
    for name, parameter in model.named_parameters():
        if "attn1.norm" in name:  # Peaked attention, so that a token in the wrong place shows.
            parameter.data.uniform_(1, 3)
    if kind == "fused":
        model.fuse_qkv_projections()
    if kind == "token timesteps":
        inputs["timestep"] = torch.randint(1000, (2, grid[0] * grid[1] * grid[2]))
    return model.to(device).eval(), {name: x.to(device) for name, x in inputs.items()}


def token_mask(keep, order):
    block_of = (order.argsort() // BLOCK).to(keep.device)
    return keep[..., block_of[:, None], block_of]


def window_mask(device, grid=GRID):
    order = tile_order(grid, REACH, BLOCK, device)
    return token_mask(window_blocks(order, grid, REACH, BLOCK), order)


def masked(model, *masks):
    """A copy whose layers give diffusers' processor one token mask each."""
    model = copy.deepcopy(model)
    for block, mask in zip([*model.blocks, *getattr(model, "vace_blocks", [])], masks, strict=False):
        block.attn1.register_forward_pre_hook(lambda _, given, mask=mask: (*given[:2], mask, given[3]))
    return model


def run(model, inputs):
    with torch.no_grad():
        return model(**inputs).sample


def window(model, **options):
    return sparse_attention(model, "window", window=REACH, block_size=BLOCK, **options)


@pytest.mark.parametrize("kind", ["text", "image", "vace", "fused", "token timesteps"])
def test_window_matches_masked_attention(device, kind):
    model, inputs = build(device, kind)
    dense, expected = run(model, inputs), run(masked(model, *[window_mask(device)] * 3), inputs)
    sparse = window(model)
    torch.testing.assert_close(run(model, inputs), expected, **CLOSE)
    assert (expected - dense).abs().max() > 0.01
    assert sparse.density == pytest.approx(window_mask(device).float().mean().item(), abs=0.03)


@pytest.mark.parametrize("options", [{"method": "window", "window": (None,) * 3}, {"top_k": 99}, {"layers": []}])
def test_keeping_everything_is_exact(device, options):
    model, inputs = build(device)
    expected = run(model, inputs)
    sparse_attention(model, **options)
    torch.testing.assert_close(run(model, inputs), expected, **CLOSE)


@pytest.mark.parametrize("reach", [None, (0, 1, 1)])
@pytest.mark.parametrize(
    "selection", [{"method": "antidiagonal", "top_p": [0.3, 0.6], "stride": 8}, {"method": "pooled", "top_k": 2}]
)
def test_selection_matches_masked_attention(device, selection, reach):
    model, inputs = build(device)
    with (
        sparse_attention(model, window=reach, block_size=BLOCK, **selection) as sparse,
        mock.patch.object(sparsetile, "attention", wraps=sparsetile.attention) as attention,
    ):
        out = run(model, inputs)
    order = tile_order(GRID, reach, BLOCK, device)
    keeps = [
        sparsetile.select_blocks(*c.args[:2], block_size=BLOCK, **selection).to_dense()
        for c in attention.call_args_list
    ]
    keeps = [keep | window_blocks(order, GRID, reach, BLOCK) if reach else keep for keep in keeps]
    torch.testing.assert_close(out, run(masked(model, *(token_mask(keep, order) for keep in keeps)), inputs), **CLOSE)
    assert sparse.layer_densities == pytest.approx({n: keep.float().mean().item() for n, keep in enumerate(keeps)})
    assert 0 < sparse.density < 0.9


def test_bf16_is_as_close_as_diffusers_own(backend, device):
    if backend == "portable" and device.type == "cpu":
        pytest.skip("Triton's interpreter has no bf16")
    model, inputs = build(device)
    stock = masked(model, *[window_mask(device)] * 2)
    exact = run(stock, inputs)
    window(model)
    with torch.autocast(device.type, torch.bfloat16):
        errors = [(run(m, inputs) - exact).abs().mean() for m in (model, stock)]
    assert errors[0] < 1.5 * errors[1]
    inputs = {name: x.bfloat16() if x.is_floating_point() else x for name, x in inputs.items()}
    errors = [(run(torch.nn.Module.bfloat16(m), inputs) - exact).abs().mean() for m in (model, stock)]
    assert errors[0] < 1.5 * errors[1]


def test_the_rotary_embedding_is_one_kernel_unless_its_tables_learn(device):
    model, inputs = build(device)
    expected = run(model, inputs)
    with dense_attention(model), sparsetile.trace() as calls:
        torch.testing.assert_close(run(model, inputs), expected, **CLOSE)
    assert [call.operation for call in calls] == ["rotary", "rotary", "attention"] * 2
    table = model.rope.freqs_cos.requires_grad_()
    expected = torch.autograd.grad(model(**inputs).sample.sum(), table)
    with dense_attention(model):
        torch.testing.assert_close(
            torch.autograd.grad(model(**inputs).sample.sum(), table), expected, rtol=0, atol=0.01
        )


def test_other_layers_and_early_steps_stay_dense(device):
    model, inputs = build(device)
    late = inputs | {"timestep": torch.tensor([400, 400], device=device)}
    expected = run(model, inputs), run(masked(model, None, window_mask(device)), late)
    sparse = window(model, layers=[-1], dense_above=400)
    torch.testing.assert_close(run(model, inputs), expected[0], **CLOSE)
    assert sparse.layer_densities == {1: 1.0}
    assert (sparse.sparse_calls, sparse.exact_reasons) == (0, {"the timestep is above dense_above": 1})
    sparse.reset()
    assert sparse.density is None
    torch.testing.assert_close(model(*late.values()).sample, expected[1], **CLOSE)
    assert repr(sparse) == f"SparseAttention(1 layers; 1 sparse calls; {sparse.density:.1%} of the blocks kept)"


def test_a_transformer_with_adapters(device):
    peft = pytest.importorskip("peft")
    model, inputs = build(device)
    late = inputs | {"timestep": torch.tensor([400, 400], device=device)}
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["to_q", "to_v"], init_lora_weights=False))
    expected = run(model, inputs), run(masked(model, *[window_mask(device)] * 2), late)
    with window(adapted, dense_above=400) as sparse:
        torch.testing.assert_close((run(adapted, inputs), run(adapted, late)), expected, **CLOSE)
    assert (sparse.sparse_calls, sparse.exact_calls) == (2, 2)


def test_the_end_of_an_inner_setting_brings_the_outer_one_back(device):
    model, inputs = build(device)
    processors = model.attn_processors
    with window(model):
        outer = run(model, inputs)
        with sparse_attention(model, "pooled", top_k=1, block_size=BLOCK):
            assert not torch.equal(run(model, inputs), outer)
        assert torch.equal(run(model, inputs), outer)
    assert model.attn_processors == processors


def test_checkpointed_training_on_two_video_sizes_at_once(device):
    grids = GRID, (11, 5, 9)  # as many tokens, so that the wrong layout would fit
    model, batches = build(device)[0], [build(device, grid=grid)[1] for grid in grids]
    expected = []
    for grid, inputs in zip(grids, batches, strict=True):
        stock = masked(model, *[window_mask(device, grid)] * 2)
        expected.append(torch.autograd.grad(stock(**inputs).sample.square().mean(), list(stock.parameters())))
    window(model)
    model.enable_gradient_checkpointing()
    sum(model(**inputs).sample.square().mean() for inputs in batches).backward()
    summed = [a + b for a, b in zip(*expected, strict=True)]
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], summed, rtol=1e-3, atol=1e-5)


def test_remove_restores_everything_and_a_new_setting_replaces_the_old(device):
    model, inputs = build(device)
    processors, names, dense = model.attn_processors, list(model.state_dict()), run(model, inputs)
    first, second = sparse_attention(model, top_k=1, dense_above=900), window(model)
    assert list(model.state_dict()) == names
    assert all(model.attn_processors[name] is own for name, own in processors.items() if "attn2" in name)
    first.remove()
    twin, sparse = copy.deepcopy(model), run(model, inputs)
    assert first.density is None and second.density < 1
    second.remove()
    assert model.attn_processors == processors
    assert torch.equal(run(model, inputs), dense)
    assert torch.equal(run(twin, inputs), sparse)


def test_compiles_to_one_graph_that_counts_its_calls(device):
    model, inputs = build(device)
    model.blocks = model.blocks[:1]
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    sparse = sparse_attention(compiled, "pooled", top_k=2, window=(0, 1, 1), block_size=BLOCK, dense_above=900)
    expected, density = run(model, inputs), sparse.density
    sparse.reset()
    torch.testing.assert_close(run(compiled, inputs), expected, **CLOSE)
    assert sparse.density == density
    run(compiled, inputs | {"timestep": inputs["timestep"] + 450})
    assert (sparse.sparse_calls, sparse.exact_calls) == (1, 1)


@pytest.mark.exhaustive
def test_checkpointed_training_compiles_to_one_graph(device):
    model, inputs = build(device)
    model.blocks = model.blocks[:1]
    model.enable_gradient_checkpointing()
    sparse, results = window(model, dense_above=900), []
    for each in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        sparse.reset()
        results.append(torch.autograd.grad(each(**inputs).sample.square().mean(), list(model.blocks.parameters())))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)
    assert sparse.sparse_calls >= 1


@pytest.mark.gpu
@torch.no_grad()
def test_selection_never_waits_and_each_replay_of_a_cuda_graph_is_counted(device):
    model, inputs = build(device)
    sparse = sparse_attention(model, top_p=[0.3, 0.6], window=(0, 1, 1), block_size=BLOCK)
    layer = torch.nn.Module.bfloat16(model.blocks[0].attn1)
    x = torch.randn(2, GRID[0] * GRID[1] * GRID[2], 48, device=device, dtype=torch.bfloat16)

    def attend():
        return layer(x, None, None, model.rope(inputs["hidden_states"]))

    try:
        for mode in ("default", "error"):  # The first call compiles the kernels.
            torch.cuda.set_sync_debug_mode(mode)
            attend()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    sparse.reset()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = attend()
    x.normal_()
    graph.replay()
    graph.replay()
    assert sparse.sparse_calls == 2
    torch.testing.assert_close(replayed, attend())
    assert 0 < sparse.density < 1


def test_in_a_pipeline(device):
    model, inputs = build(device)
    vae = diffusers.AutoencoderKLWan(base_dim=4, z_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.WanPipeline(tokenizer=None, text_encoder=None, vae=vae, scheduler=scheduler, transformer=model)
    pipeline.to(device).set_progress_bar_config(disable=True)

    def generate():
        size = {"num_frames": 4 * GRID[0] - 3, "height": 16 * GRID[1], "width": 16 * GRID[2]}
        given = {"prompt_embeds": inputs["encoder_hidden_states"], "latents": inputs["hidden_states"]}
        return pipeline(**size, **given, guidance_scale=1, num_inference_steps=2, output_type="latent").frames

    with window(pipeline.transformer):
        out = generate()
    pipeline.transformer = masked(model, *[window_mask(device)] * 2)
    torch.testing.assert_close(out, generate(), **CLOSE)


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (ValueError, "method must be one of", {"method": "sliding"}),
        (ValueError, "needs window=", {"method": "window"}),
        (ValueError, "top_p would have no effect", {"method": "window", "window": REACH, "top_p": 0.5}),
        (TypeError, r"window must be \(frames, rows, columns\)", {"window": (3, 3)}),
        (ValueError, "window must be at least 0", {"window": (1, -1, 1)}),
        (ValueError, "top_p must be above 0", {"top_p": 90}),
        (ValueError, "each of the 2 heads", {"top_p": torch.ones(3)}),
        (ValueError, "layers must be from -2 to 1, got 2", {"layers": [0, 2]}),
        (TypeError, "layers must be a list", {"layers": 1}),
        (ValueError, "block_size must be 16, 32 or", {"block_size": 100}),
        (TypeError, "dense_above must be a number", {"dense_above": "900"}),
        (ValueError, "timesteps fall from 1000 to 0.*got 0.9", {"dense_above": 0.9}),
        (ValueError, "timesteps fall from 1000 to 0.*got 9000", {"dense_above": 9000}),
    ],
)
def test_a_refused_setting_leaves_the_earlier_one(error, message, options):
    model, _ = build("cpu")
    window(model)
    processors = model.attn_processors
    with pytest.raises(error, match=message):
        sparse_attention(model, **options)
    assert model.attn_processors == processors


def test_a_row_that_selection_marks_as_bad_gives_nan(device):
    model, inputs = build(device)

    def spoiling(*tensors, select=sparsetile.select_blocks, **options):
        mask = select(*tensors, **options)
        mask.keep[0, 0, 1] = 2
        return mask

    sparse_attention(model, block_size=BLOCK, top_k=2)
    with mock.patch.object(sparsetile, "select_blocks", spoiling):
        out = run(model, inputs)
    assert out[0].isnan().any() and out[1].isfinite().all()
