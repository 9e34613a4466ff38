"""Diffusion transformers with random weights, and the inputs that their pipelines would give them."""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

Size = tuple[int, int, int]
"""Frames, height and width."""

_Noise = Callable[..., Tensor]


class Family(NamedTuple):
    inputs: Callable[[Any, Size, _Noise], dict[str, Any]]
    """From the configuration and the grid of tokens."""

    token: Callable[[Any], Size]
    """The frames and pixels that the usual autoencoder and the patches put into one token."""

    is_video: bool = True


def _wan(config: Any, grid: Size, noise: _Noise) -> dict[str, Any]:
    latent = [count * patch for count, patch in zip(grid, config.patch_size, strict=True)]
    inputs = {
        "hidden_states": noise(1, config.in_channels, *latent),
        "encoder_hidden_states": noise(1, 512, config.text_dim),
    }
    if config.image_dim:
        inputs["encoder_hidden_states_image"] = noise(2 if config.pos_embed_seq_len else 1, 257, config.image_dim)
    if "vace_layers" in config:
        inputs["control_hidden_states"] = noise(1, config.vace_in_channels, *latent)
    return inputs


def _wan_token(config: Any) -> Size:
    pixels = 16 if config.out_channels == 48 else 8  # Wan 2.2's 5B model has an autoencoder of its own.
    return 4 * config.patch_size[0], pixels * config.patch_size[1], pixels * config.patch_size[2]


def _patches(config: Any) -> Size:
    return config.patch_size_t or 1, config.patch_size, config.patch_size


def _patched_token(config: Any) -> Size:
    frames, rows, columns = _patches(config)
    return 4 * frames, 8 * rows, 8 * columns


def _hunyuan(config: Any, grid: Size, noise: _Noise) -> dict[str, Any]:
    return {
        "hidden_states": noise(1, config.in_channels, *map(math.prod, zip(grid, _patches(config), strict=True))),
        "encoder_hidden_states": noise(1, 256, config.text_embed_dim),
        "encoder_attention_mask": torch.arange(256)[None] < 128,
        "pooled_projections": noise(1, config.pooled_projection_dim),
        "guidance": noise(1) if config.guidance_embeds else None,
    }


def _cogvideox(config: Any, grid: Size, noise: _Noise) -> dict[str, Any]:
    frames, height, width = map(math.prod, zip(grid, _patches(config), strict=True))
    angles = torch.randn(math.prod(grid), config.attention_head_dim // 2).repeat_interleave(2, 1)
    return {
        "hidden_states": noise(1, frames, config.in_channels, height, width),
        "encoder_hidden_states": noise(1, config.max_text_seq_length, config.text_embed_dim),
        "image_rotary_emb": (angles.cos(), angles.sin()) if config.use_rotary_positional_embeddings else None,
        "ofs": noise(1) if config.ofs_embed_dim else None,
    }


def _ltx(config: Any, grid: Size, noise: _Noise) -> dict[str, Any]:
    return {
        "hidden_states": noise(1, math.prod(grid), config.in_channels),
        "encoder_hidden_states": noise(1, 128, config.caption_channels),
        "encoder_attention_mask": torch.arange(128)[None] < 64,
        **dict(zip(("num_frames", "height", "width"), grid, strict=True)),
    }


def _flux(config: Any, grid: Size, noise: _Noise) -> dict[str, Any]:
    return {
        "hidden_states": noise(1, math.prod(grid), config.in_channels),
        "encoder_hidden_states": noise(1, 512, config.joint_attention_dim),
        "pooled_projections": noise(1, config.pooled_projection_dim),
        "img_ids": torch.cartesian_prod(*map(torch.arange, grid)).float(),
        "txt_ids": torch.zeros(512, 3),
        "guidance": noise(1) if config.guidance_embeds else None,
        "timestep": torch.tensor([0.5]),
    }


def _qwen(config: Any, grid: Size, noise: _Noise) -> dict[str, Any]:
    return {
        "hidden_states": noise(1, math.prod(grid), config.in_channels),
        "encoder_hidden_states": noise(1, 128, config.joint_attention_dim),
        "encoder_hidden_states_mask": None,
        "img_shapes": [[grid]],
        "timestep": torch.tensor([0.5]),
        "txt_seq_lens": [128],
        "additional_t_cond": torch.tensor([0]) if config.get("use_additional_t_cond") else None,
    }


FAMILIES = {
    "WanTransformer3DModel": Family(_wan, _wan_token),
    "WanVACETransformer3DModel": Family(_wan, _wan_token),
    "HunyuanVideoTransformer3DModel": Family(_hunyuan, _patched_token),
    "CogVideoXTransformer3DModel": Family(_cogvideox, _patched_token),
    "LTXVideoTransformer3DModel": Family(_ltx, lambda _: (8, 32, 32)),
    "FluxTransformer2DModel": Family(_flux, lambda _: (1, 16, 16), is_video=False),
    "QwenImageTransformer2DModel": Family(_qwen, lambda _: (1, 16, 16), is_video=False),
}


def grid_of(model: Any, size: Size) -> Size:
    token = FAMILIES[type(model).__name__].token(model.config)
    if size[1] % token[1] or size[2] % token[2]:
        raise ValueError(f"--size must have a height and a width that are multiples of {token[1]} and {token[2]}")
    return (size[0] - 1) // token[0] + 1, size[1] // token[1], size[2] // token[2]


def random_inputs(model: Any, grid: Size, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """One video or image, halfway through its denoising. Qwen-Image's arguments differ between diffusers' releases."""
    with device:
        inputs = FAMILIES[type(model).__name__].inputs(model.config, grid, lambda *n: torch.randn(n, dtype=dtype))
        inputs.setdefault("timestep", torch.tensor([500]))
    return {name: value for name, value in inputs.items() if name in inspect.signature(model.forward).parameters}


def first_layers(kind: Any, entries: dict[str, Any], layers: int | None) -> dict[str, Any]:
    """The class's whole configuration, with only so many layers. Single-stream blocks count after the others."""
    defaults = {name: parameter.default for name, parameter in inspect.signature(kind).parameters.items()}
    config = {name: entries.get(name, default) for name, default in defaults.items()}
    counts = {name: config[name] for name in ("num_layers", "num_single_layers") if name in config}
    if layers is None:
        return config
    if layers > sum(counts.values()):
        raise ValueError(f"--layers is {layers}, and the model has {sum(counts.values())}")
    if "vace_layers" in config:
        config["vace_layers"] = [index for index in config["vace_layers"] if index < layers]
    for name, count in counts.items():
        config[name], layers = min(count, layers), max(layers - count, 0)
    return config


def random_denoiser(kind: Any, config: dict[str, Any], dtype: torch.dtype, device: torch.device) -> Any:
    """Its dtypes are those that `from_pretrained` gives."""
    usual = torch.get_default_dtype()
    torch.manual_seed(0)
    torch.set_default_dtype(dtype)
    try:
        with device:
            model = kind(**config)
    finally:
        torch.set_default_dtype(usual)
    for name, parameter in model.named_parameters():
        if set(name.split(".")).intersection(model._keep_in_fp32_modules or ()):
            parameter.data = parameter.data.float()
    return model.requires_grad_(False).eval()
