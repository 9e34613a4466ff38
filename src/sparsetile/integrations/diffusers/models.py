"""The adapters: all that this integration knows about particular models."""

from typing import Any

import torch
from torch import Tensor, nn

from sparsetile.integrations.diffusers.adapter import Adapter, Arguments, Tokens
from sparsetile.ops.rotary.api import rotary


def _text(given: Arguments) -> int:
    return given["encoder_hidden_states"].shape[1]


def _both_streams(model: Any) -> list[list[nn.Module]]:
    return [[block.attn] for block in (*model.transformer_blocks, *model.single_transformer_blocks)]


class _RotatingNorms:
    """Stands for a Wan attention module whose norms of q and k also apply the rotary embedding, in one kernel."""

    def __init__(self, module: Any, cos: Tensor, sin: Tensor) -> None:
        self._module, self._tables = module, (cos[0, :, 0, 0::2].contiguous(), sin[0, :, 0, 1::2].contiguous())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def norm_q(self, q: Tensor) -> Tensor:
        return self._rotated(self._module.norm_q(q))

    def norm_k(self, k: Tensor) -> Tensor:
        return self._rotated(self._module.norm_k(k))

    def _rotated(self, x: Tensor) -> Tensor:
        return rotary(x.unflatten(2, (self.heads, -1)), *self._tables, interleaved=True).flatten(2)


class Wan(Adapter):
    models = ("WanTransformer3DModel", "WanVACETransformer3DModel")
    processors = ("WanAttnProcessor",)
    rotary = "rotary_emb"
    rotary_position = 3

    def layers(self, model: Any) -> list[list[nn.Module]]:
        layers = [[block.attn1] for block in model.blocks]
        if hasattr(model, "vace_blocks"):  # A control block goes with the layer that it feeds.
            for index, block in zip(model.config.vace_layers, model.vace_blocks, strict=True):
                layers[index].append(block.attn1)
        return layers

    def tokens(self, model: Any, given: Arguments) -> Tokens:
        sizes, patch = given["hidden_states"].shape[2:], model.config.patch_size
        return Tokens((sizes[0] // patch[0], sizes[1] // patch[1], sizes[2] // patch[2]))

    def fused(self, module: Any, given: Arguments) -> tuple[Any, Arguments]:
        tables, shape = given.get(self.rotary), (1, given["hidden_states"].shape[1], 1)
        if tables is None or any(table.shape[:-1] != shape or table.requires_grad for table in tables):
            return module, given
        return _RotatingNorms(module, *tables), {**given, self.rotary: None}

    def reordered(self, given: Arguments, order: Tensor) -> Arguments | None:
        if given.get("encoder_hidden_states") is not None or given.get("attention_mask") is not None:
            return None
        states, cos, sin = (x.index_select(1, order) for x in (given["hidden_states"], *given[self.rotary]))
        return {**given, "hidden_states": states, self.rotary: (cos, sin)}


class HunyuanVideo(Adapter):
    models = ("HunyuanVideoTransformer3DModel",)
    processors = ("HunyuanVideoAttnProcessor2_0",)
    text_first = False
    masks_only_text = True

    def layers(self, model: Any) -> list[list[nn.Module]]:
        return _both_streams(model)

    def tokens(self, model: Any, given: Arguments) -> Tokens:
        (frames, height, width), patch = given["hidden_states"].shape[2:], model.config.patch_size
        return Tokens((frames // model.config.patch_size_t, height // patch, width // patch), _text(given))


class CogVideoX(Adapter):
    models = ("CogVideoXTransformer3DModel",)
    processors = ("CogVideoXAttnProcessor2_0", "FusedCogVideoXAttnProcessor2_0")
    rope = None

    def layers(self, model: Any) -> list[list[nn.Module]]:
        return [[block.attn1] for block in model.transformer_blocks]

    def tokens(self, model: Any, given: Arguments) -> Tokens:
        (_, frames, _, height, width), patch = given["hidden_states"].shape, model.config.patch_size
        return Tokens((frames // (model.config.patch_size_t or 1), height // patch, width // patch), _text(given))


class LTXVideo(Adapter):
    models = ("LTXVideoTransformer3DModel",)
    processors = ("LTXVideoAttnProcessor",)

    def layers(self, model: Any) -> list[list[nn.Module]]:
        return [[block.attn1] for block in model.transformer_blocks]

    def tokens(self, model: Any, given: Arguments) -> Tokens:
        if given.get("video_coords") is not None:
            return Tokens(given["video_coords"].transpose(0, 1))
        return Tokens((given["num_frames"], given["height"], given["width"]))


class Flux(Adapter):
    models = ("FluxTransformer2DModel",)
    processors = ("FluxAttnProcessor", "FluxIPAdapterAttnProcessor")
    rope = "pos_embed"
    timestep_unit = 1000

    def layers(self, model: Any) -> list[list[nn.Module]]:
        return _both_streams(model)

    def tokens(self, model: Any, given: Arguments) -> Tokens:
        ids = given["img_ids"]
        return Tokens((ids[0] if ids.ndim == 3 else ids).T[:, None], _text(given))


class QwenImage(Adapter):
    models = ("QwenImageTransformer2DModel",)
    processors = ("QwenDoubleStreamAttnProcessor2_0",)
    rope = "pos_embed"
    masks_only_text = True
    timestep_unit = 1000

    def layers(self, model: Any) -> list[list[nn.Module]]:
        return [[block.attn] for block in model.transformer_blocks]

    def tokens(self, model: Any, given: Arguments) -> Tokens:
        shapes = given["img_shapes"]
        sample = shapes[0] if isinstance(shapes, list) else shapes  # The first one stands for the batch.
        images = sample if isinstance(sample, list) else [sample]
        if len(images) == 1:
            return Tokens((images[0][0], images[0][1], images[0][2]), _text(given))
        coordinates, start = [], 0
        for frames, rows, columns in images:  # They follow each other like frames, with their centres aligned.
            spans = (start, start + frames), (-rows // 2, rows // 2), (-columns // 2, columns // 2)
            axes = [torch.arange(*span, device=given["hidden_states"].device) for span in spans]
            coordinates.append(torch.stack(torch.meshgrid(*axes, indexing="ij")).flatten(1))
            start += frames
        return Tokens(torch.cat(coordinates, 1)[:, None], _text(given))


ADAPTERS = (Wan(), HunyuanVideo(), CogVideoX(), LTXVideo(), Flux(), QwenImage())


def adapter_for(model: nn.Module) -> Adapter | None:
    names = {base.__name__ for base in type(model).__mro__ if base.__module__.startswith("diffusers.")}
    return next((adapter for adapter in ADAPTERS if names.intersection(adapter.models)), None)
