"""A tiny random model of each family with its inputs, and the oracle: its own processors under a mask of tokens."""

import contextlib
import itertools
from typing import Any, NamedTuple
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from sparsetile.integrations.diffusers import DiffusionSettings, sparse_attention
from sparsetile.integrations.diffusers.attention import Layer
from sparsetile.integrations.diffusers.settings import shape_of

diffusers = pytest.importorskip("diffusers")

FAMILIES = ("wan", "hunyuan", "cogvideox", "ltx", "flux", "qwen")
VARIANTS = ("vace", "hunyuan i2v", "cogvideox 1.5", "cogvideox fused", "ltx coordinates", "flux kontext", "qwen edit")
BLOCK, REACH, TEXT = 16, (1, 1, 1), 6
VIDEO, IMAGE = (3, 5, 6), (1, 9, 10)
HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
CLOSE = {"rtol": 1e-4, "atol": 1e-4}
WINDOW = {"method": "window", "window": REACH, "block_size": BLOCK}
SELECTION = {"method": "pooled", "top_p": [0.2, 0.5], "block_size": BLOCK}
ROWS = [[0.3, 1.0], [0.7, 0.1], [0.1, 0.5]]


class Case(NamedTuple):
    model: Any
    inputs: dict
    places: torch.Tensor  # (tokens, 3), as attention gets them. Text has NaN.

    def run(self, model=None, **changes):
        with torch.no_grad():
            return (self.model if model is None else model)(**self.inputs | changes, return_dict=False)[0]


def places(grid, start=(0, 0, 0)):
    return torch.tensor(list(itertools.product(*map(range, grid)))).float() + torch.tensor(start)


def text_places():
    return torch.full((TEXT, 3), torch.nan)


def wan(kind):
    config = HEADS | {"in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 8, "ffn_dim": 8, "num_layers": 1}
    inputs = {"hidden_states": torch.randn(2, 4, VIDEO[0], 2 * VIDEO[1], 2 * VIDEO[2])}
    if kind == "wan":
        return diffusers.WanTransformer3DModel(**config, rope_max_seq_len=16), inputs, places(VIDEO)
    inputs["control_hidden_states"] = torch.randn_like(inputs["hidden_states"])
    return diffusers.WanVACETransformer3DModel(**config, vace_layers=[0], vace_in_channels=4), inputs, places(VIDEO)


def hunyuan(kind):
    config = {"in_channels": 4, "out_channels": 4, "num_layers": 1, "num_single_layers": 1, "num_refiner_layers": 1}
    config |= {"text_embed_dim": 8, "pooled_projection_dim": 8, "rope_axes_dim": (4, 6, 6), "guidance_embeds": False}
    config["image_condition_type"] = "token_replace" if "i2v" in kind else None
    inputs = {
        "hidden_states": torch.randn(2, 4, VIDEO[0], 2 * VIDEO[1], 2 * VIDEO[2]),
        "encoder_attention_mask": torch.arange(TEXT) < torch.tensor([[2], [TEXT]]),
        "pooled_projections": torch.randn(2, 8),
    }
    model = diffusers.HunyuanVideoTransformer3DModel(**HEADS, **config)
    return model, inputs, torch.cat((places(VIDEO), text_places()))


def cogvideox(kind):
    depth = 2 if "1.5" in kind else None
    config = {"in_channels": 4, "out_channels": 4, "time_embed_dim": 8, "text_embed_dim": 8, "num_layers": 1}
    config |= {"sample_width": 4, "sample_height": 4, "sample_frames": 1, "max_text_seq_length": TEXT}
    model = diffusers.CogVideoXTransformer3DModel(
        **HEADS, **config, patch_size_t=depth, use_rotary_positional_embeddings=bool(depth)
    )
    inputs = {"hidden_states": torch.randn(2, VIDEO[0] * (depth or 1), 4, 2 * VIDEO[1], 2 * VIDEO[2])}
    if depth:
        angles = (places(VIDEO) @ torch.randn(3, 8)).repeat_interleave(2, 1)
        inputs["image_rotary_emb"] = angles.cos(), angles.sin()
    if "fused" in kind:
        model.fuse_qkv_projections()
    return model, inputs, torch.cat((text_places(), places(VIDEO)))


def ltx(kind):
    config = {"in_channels": 4, "out_channels": 4, "cross_attention_dim": 32, "caption_channels": 8, "num_layers": 1}
    where, inputs = places(VIDEO), dict(zip(("num_frames", "height", "width"), VIDEO, strict=True))
    if "coordinates" in kind:  # A conditioning frame comes first, and the units are seconds and pixels.
        where = torch.cat((places((1, *VIDEO[1:]), (2, 0, 0)), where))
        inputs = {"video_coords": (where * torch.tensor([0.32, 32, 32])).T.expand(2, -1, -1)}
    inputs["hidden_states"] = torch.randn(2, len(where), 4)
    inputs["encoder_attention_mask"] = torch.arange(TEXT) < torch.tensor([[2], [TEXT]])
    return diffusers.LTXVideoTransformer3DModel(**HEADS, **config), inputs, where


def flux(kind):
    config = {"in_channels": 4, "num_layers": 1, "num_single_layers": 1, "joint_attention_dim": 8}
    model = diffusers.FluxTransformer2DModel(**HEADS, **config, pooled_projection_dim=8, axes_dims_rope=(4, 6, 6))
    where = torch.cat((places(IMAGE), places((1, 4, 7), (1, 0, 0)))) if "kontext" in kind else places(IMAGE)
    inputs = {"hidden_states": torch.randn(2, len(where), 4), "pooled_projections": torch.randn(2, 8)}
    inputs |= {"img_ids": where, "txt_ids": torch.zeros(TEXT, 3), "timestep": torch.tensor([0.5, 0.5])}
    return model, inputs, torch.cat((text_places(), where))


def qwen(kind):
    config = {"in_channels": 4, "out_channels": 1, "num_layers": 2, "joint_attention_dim": 8}
    model = diffusers.QwenImageTransformer2DModel(**HEADS, **config, axes_dims_rope=(4, 6, 6))
    shapes, where = [IMAGE], places(IMAGE)
    if "edit" in kind:
        shapes, where = [IMAGE, (1, 5, 4)], torch.cat((where, places((1, 5, 4), (1, 2, 3))))
    inputs = {"hidden_states": torch.randn(2, len(where), 4), "img_shapes": [shapes] * 2}
    inputs["encoder_hidden_states_mask"] = torch.tensor([[0, 1, 0, 1, 0, 0], [1] * TEXT]).bool()
    return model, inputs | {"timestep": torch.tensor([0.5, 0.5])}, torch.cat((text_places(), where))


def build(kind, device="cpu"):
    makers = {"wan": wan, "vace": wan, "hunyuan": hunyuan, "cogvideox": cogvideox, "ltx": ltx, "flux": flux}
    model, inputs, where = (makers | {"qwen": qwen})[kind.split()[0]](kind)
    for name, parameter in model.named_parameters():
        if name.endswith(("norm_q.weight", "norm_k.weight")):  # Peaked attention shows a token in the wrong place.
            parameter.data.uniform_(1, 3)
    inputs = {"timestep": torch.tensor([500, 500]), "encoder_hidden_states": torch.randn(2, TEXT, 8)} | inputs
    if "image_rotary_emb" in inputs:
        inputs["image_rotary_emb"] = tuple(x.to(device) for x in inputs["image_rotary_emb"])
    inputs = {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in inputs.items()}
    return Case(model.to(device).eval(), inputs, where.to(device))


def wan_pipeline(first, second):
    """Wan 2.2's, with no text encoder."""
    vae = diffusers.AutoencoderKLWan(base_dim=4, z_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    parts = {"tokenizer": None, "text_encoder": None, "vae": vae, "transformer": first.model}
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.WanPipeline(**parts, scheduler=scheduler, transformer_2=second.model, boundary_ratio=0.7)
    pipeline.to(first.places.device).set_progress_bar_config(disable=True)
    return pipeline


def settings_for(model):
    name, modules, _ = shape_of(model)
    return DiffusionSettings([name], "pooled", BLOCK, None, [[750, 250]], [[ROWS] * modules], 0.5, 0.01)


def sparse_run(case, **options):
    """The output, the handle, and the pairs of tokens that each sparse call kept, in the model's order."""
    masks, blocks = [], Layer.blocks

    def recording(layer, module, q, k, layout):
        mask, block_of = blocks(layer, module, q, k, layout), layout.inverse // BLOCK
        masks.append(mask.to_dense()[..., block_of[:, None], block_of])
        return mask

    with sparse_attention(case.model, **options) as setting, mock.patch.object(Layer, "blocks", recording):
        return case.run(), setting, masks


@contextlib.contextmanager
def masked(masks):
    """Adds the masks in turn to the calls of SDPA that have their size."""
    sdpa, turns = F.scaled_dot_product_attention, itertools.cycle(masks)

    def attend(query, key, value, attn_mask=None, **options):
        if query.shape[2] == key.shape[2] == masks[0].shape[-1]:
            attn_mask = next(turns) if attn_mask is None else next(turns) & attn_mask
        return sdpa(query, key, value, attn_mask=attn_mask, **options)

    with mock.patch.object(F, "scaled_dot_product_attention", attend):
        yield
