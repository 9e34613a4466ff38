"""Inputs for a tiny model of any of transformers' architectures."""

import inspect

import torch

from tests.integrations.transformers.shrinking import IMAGE, TOKENS, WIDTHS, is_int, parts


def _field(config, *names, default=None):
    for part in (config, *parts(config).values()):
        for name in names:
            if (value := getattr(part, name, None)) is not None:
                return value
    return default


def _pair(size):
    return (size, size) if is_int(size) else tuple(size.values() if isinstance(size, dict) else size)[-2:]


def pictures(config, batch):
    """The forms in which vision towers take their input."""
    config = getattr(config, "vision_config", None) or config
    channels = _field(config, "num_channels", "in_channels", default=3)
    size, patch = _pair(_field(config, "image_size", default=64)), _pair(_field(config, "patch_size", default=16))
    image, area = (
        torch.randn(batch, channels, *(side if side < 400 else 128 for side in size)),
        channels * patch[0] * patch[1],
    )
    grid = torch.tensor([[1, 4, 4]] * batch)
    yield {"pixel_values": image}
    yield {"pixel_values": image[:, None].repeat(1, _field(config, "num_frames", default=1), 1, 1, 1)}
    yield {"pixel_values_videos": image[:, None].repeat(1, _field(config, "num_frames", default=2), 1, 1, 1)}
    yield {"pixel_values": torch.randn(batch, (size[0] // patch[0]) * (size[1] // patch[1]) % 1000, area)}
    yield {"flattened_patches": torch.rand(batch, 12, 2 + _field(config, "patch_embed_hidden_size", default=768))}
    ones = torch.ones(batch, 1, _field(config, "max_num_tiles", default=1), dtype=torch.long)
    tiles = image[:, None, None].repeat(1, 1, ones.shape[2], 1, 1, 1)
    yield {"pixel_values": tiles, "aspect_ratio_ids": ones[..., 0], "aspect_ratio_mask": ones}
    places = torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(batch, -1, -1)
    yield {"pixel_values": torch.rand(batch, 36, area), "pixel_position_ids": places}
    yield {"pixel_values": image, "image_sizes": torch.tensor([image.shape[2:]] * batch)}
    for patches in (
        torch.randn(16 * batch, area * _field(config, "temporal_patch_size", default=1)),
        torch.randn(16 * batch, channels, *patch),
        torch.randn(16 * batch, area * _field(config, "patch_temporal", "temporal_patch_size", default=2)),
        torch.randn(1, 16 * batch, channels, *patch),
    ):
        yield {"pixel_values": patches, "image_grid_thw": grid}
        yield {"pixel_values": patches, "grid_thw": grid}
        yield {"pixel_values": patches, "grid_thw": grid, "merge_sizes": grid[:, 0] * 2}
        yield {"hidden_states": patches, "grid_thw": grid}
    yield {
        "pixel_values": torch.randn(batch, 20, area),
        "pixel_attention_mask": (torch.arange(20) < 16).expand(batch, -1).long(),
        "spatial_shapes": grid[:, 1:],
    }


def _sounds(config, batch):
    bins = _field(
        config,
        "num_mel_bins",
        "feature_projection_input_dim",
        "input_feat_per_channel",
        "input_dim",
        "feature_size",
        default=80,
    )
    frames = 2 * _field(config, "max_source_positions", default=50)
    yield {"input_features": torch.randn(batch, 96, bins)}
    yield {"input_features": torch.randn(batch, bins, frames)}
    yield {"input_features": torch.randn(batch, 96, 4 * bins)}
    for features in (torch.randn(batch, frames, bins), torch.randn(batch, bins, frames)):
        yield {"input_features": features, "input_features_mask": torch.ones(batch, frames, dtype=torch.long)}
    yield {"input_features": torch.randn(bins, 300), "feature_lens": torch.tensor([230, 70])}
    yield {"hidden_states": torch.randn(batch, 96, bins), "mask": torch.ones(batch, 96, dtype=torch.bool)}
    yield {"input_values": torch.randn(batch, 7680)}
    yield {"input_values": torch.randn(batch, _field(config, "audio_channels", default=1), 7680)}
    yield {"input_values": torch.randn(batch, _field(config, "max_length", default=64), bins)}


def _own_inputs(config, ids):
    """For the models whose inputs cannot be guessed."""
    batch, text = len(ids), {"input_ids": ids}
    width = _field(config, *WIDTHS, default=8)
    ones, places = torch.ones_like(ids), torch.arange(TOKENS).expand_as(ids)
    real = places < TOKENS - 3 * torch.arange(batch)[:, None]
    pictured = {"input_ids": torch.where((places >= 8) & (places < 12), IMAGE, ids)}

    def normal(*sizes):
        return torch.randn(batch, *sizes)

    def image(*more):
        return {"pixel_values": normal(*more, 3, *_pair(config.vision_config.image_size))}

    match config.model_type:
        case "blip-2":
            return pictured | image()
        case "instructblip":
            return pictured | image() | {"qformer_input_ids": ids}
        case "instructblipvideo":
            return pictured | image(1) | {"qformer_input_ids": ids}
        case "kosmos-2":
            return text | image() | {"image_embeds_position_mask": pictured["input_ids"] == IMAGE}
        case "git":
            return text | image()
        case "idefics":
            return text | image(1) | {"image_attention_mask": ones[..., None]}
        case "blt_local_encoder":
            return text | {"patch_ids": places // 4, "num_patches": TOKENS // 4}
        case "blt_local_decoder":
            return {"inputs_embeds": normal(TOKENS, width), "patch_embeds": normal(5, config.hidden_size_global)}
        case "gemma3n_audio":
            return {"audio_mel": normal(TOKENS, 128), "audio_mel_mask": ~real}
        case "unlimited_ocr_vision_encoder":
            return {"patch_embeds": normal(width, 4, 4)}
        case "jev":
            return {
                "input_ids": ids[:1],
                "marks": ones[:1, :1] * 9,
                "num_options": ones[:1, :1] * 2,
                "question_type_ids": ones[:1, :1],
            }
        case "clap":
            return text | {"input_features": normal(1, 64, 64)}
        case "clap_audio_model":
            return {"input_features": normal(1, 64, 64)}
        case "decision_transformer":
            steps = {"rewards": normal(TOKENS, 1), "returns_to_go": normal(TOKENS, 1), "timesteps": places}
            return {"states": normal(TOKENS, config.state_dim), "actions": normal(TOKENS, config.act_dim), **steps}
        case "deepseek_ocr2_encoder":
            return {"inputs_embeds": normal(TOKENS, width), "num_patches": 8}
        case "deepseek_ocr2_vision":
            return {"pixel_values": normal(3, 768, 768)[:1]}
        case "dia":
            return text | {"decoder_input_ids": ids[..., None].repeat(1, 1, config.decoder_config.num_channels)}
        case "dia_decoder":
            codes = ids[..., None].repeat(1, 1, config.num_channels)
            return {"input_ids": codes, "encoder_hidden_states": normal(9, config.cross_hidden_size)}
        case "dots3_note_audio_encoder":
            return {"input_features": normal(128, 96), "chunk_sample_lengths": real.sum(1) * 700}
        case "depth_pro":
            return {"pixel_values": normal(3, 128, 128)}
        case "efficientloftr" | "lightglue":
            return {"pixel_values": torch.rand(1, 2, 3, 64, 64)}
        case "fun_asr_nano_encoder":
            return {"input_features": normal(TOKENS, 560), "input_features_mask": real}
        case "gemma4_audio":
            return {"input_features": normal(96, 128)}
        case "gemma4_assistant" | "gemma4_unified_assistant":
            sizes = {"sliding_attention": 256, "full_attention": 512}
            shared = {name: tuple(normal(1, TOKENS, size) for _ in "kv") for name, size in sizes.items()}
            return {
                "inputs_embeds": normal(1, 2 * config.backbone_hidden_size),
                "shared_kv_states": shared,
                "attention_mask": real,
                "position_ids": ones[:, :1] * TOKENS,
            }
        case "idefics2_perceiver":
            return {"context": normal(TOKENS, width), "attention_mask": real}
        case "inkling2_vision":
            return {"pixel_values": torch.randn(16, 40, 40, 3), "image_grid_thw": torch.tensor([[1, 4, 4]])}
        case "liquid_codec" | "liquid_codec_encoder":
            return {"input_features": normal(1923, 120)}
        case "liquid_codec_decoder":
            return {"latents": normal(config.num_codebooks * config.codebook_dim, TOKENS)}
        case "mimi_decoder" | "pocket_tts_audio_tokenizer_decoder":
            return {"latents": normal(width, 6)}
        case "minicpm_ocr_vision" | "minicpmv4_6_vision" | "minicpmv4_7_vision":
            patch = config.patch_size
            return {
                "pixel_values": torch.randn(1, 3, patch, 48 * patch),
                "target_sizes": torch.tensor([[4, 4], [4, 8]]),
            }
        case "molmo2_adapter" | "molmo3_adapter":
            return {"image_features": normal(TOKENS, 2 * width), "pooled_patches_idx": places.where(real, -1)[:, -9:]}
        case "moshi_depth":
            return text | {"last_hidden_state": normal(TOKENS, config.input_size)}
        case "muse_glimmer_assistant":
            return {"noise_embeds": normal(4, width), "context_hidden_states": normal(TOKENS, width)}
        case "neucodec" | "xcodec2":
            return {"input_values": normal(1, 3200), "input_features": normal(10, 160)}
        case "pi0" | "pi05":
            tower = config.vlm_config.vision_config
            count = (tower.image_size // tower.patch_size) ** 2
            tokens = torch.cat((ones[:, :1].repeat(1, count) * config.vlm_config.image_token_id, ids), 1)
            inputs = {"input_ids": tokens, "pixel_values": normal(1, 3, *_pair(tower.image_size))}
            inputs |= {"pixel_attention_mask": ones[:, :1].bool()}
            return inputs | ({"state": normal(config.max_state_dim)} if config.model_type == "pi0" else {})
        case "qwen2_5_omni_dit":
            sound = {name: normal(2 * TOKENS, config.mel_dim) for name in ("hidden_states", "condition_vector")}
            voice = {"speaker_embedding": normal(2 * TOKENS, config.enc_emb_dim), "time_step": torch.tensor(0.5)}
            return {**sound, **voice, "quantized_code": ids}
        case "qwen3_omni_moe_talker_code_predictor":
            return text | {"generation_steps": 1}
        case "sam3_detr_encoder" | "sam3_lite_text_detr_encoder":
            maps = {name: [normal(width, 4, 4)] for name in ("vision_features", "vision_pos_embeds")}
            return {**maps, "text_features": normal(TOKENS, width), "text_mask": real}
        case "sam3_detr_decoder" | "sam3_lite_text_detr_decoder":
            maps = {name: normal(16, width) for name in ("vision_features", "vision_pos_encoding")}
            return {
                **maps,
                "text_features": normal(TOKENS, width),
                "text_mask": real,
                "spatial_shapes": torch.tensor([[4, 4]]),
            }
        case "sam3_mask_decoder" | "sam3_lite_text_mask_decoder":
            states = {name: normal(16, width) for name in ("decoder_queries", "encoder_hidden_states")}
            maps = [normal(width, side, side) for side in (8, 4)]
            return {**states, "backbone_features": maps, "prompt_features": normal(TOKENS, width), "prompt_mask": real}
        case "voxtral_realtime":
            return text | {"input_features": normal(128, 8 * TOKENS)}
        case "voxtral_realtime_text":
            return text | {"t_cond": normal(1, width)}
    return None


def candidate_inputs(model, batch):
    """Guesses at a batch without padding. The first that eager attention runs on is used."""
    config, taken = model.config, inspect.signature(model.forward).parameters
    text = {"input_ids": torch.randint(20, 100, (batch, TOKENS))}
    if own := _own_inputs(config, text["input_ids"]):
        return [own]
    width = _pair(_field(config, *WIDTHS, default=8))[-1]
    steps = _field(config, "context_length", default=64)
    others = [
        *pictures(config, batch),
        *_sounds(config, batch),
        {"past_values": torch.randn(batch, steps, _field(config, "num_input_channels", default=1))},
        {"past_values": (series := torch.randn(batch, 256))},
        {"past_values": series, "past_values_padding": torch.zeros_like(series), "freq": text["input_ids"][:, :1] * 0},
        {
            "past_values": series[:, :21],
            "past_time_features": series[:, :21, None],
            "past_observed_mask": torch.ones(batch, 21),
            "future_values": series[:, :4],
            "future_time_features": series[:, :4, None],
        },
        {
            "query_embeds": (states := torch.randn(batch, TOKENS, width)),
            "encoder_hidden_states": torch.randn(batch, 9, _field(config, "encoder_hidden_size", default=8)),
        },
        {"encoder_hidden_states": states},
        {"t_cond": states[:, :1]},
        {"bbox": torch.rand(batch, TOKENS, 4).sort().values},
        {"inputs_embeds": states},
        {"hidden_states": states},
    ]
    targets = {"decoder_input_ids": torch.randint(20, 100, (batch, TOKENS - 2))} if "decoder_input_ids" in taken else {}
    guesses = [text, *others, *({**text, **other} for other in others)]
    if "qformer_input_ids" in taken:
        targets["qformer_input_ids"] = text["input_ids"]
    if model.main_input_name != "input_ids":
        guesses.sort(key=lambda guess: model.main_input_name not in guess)
    return [{**guess, **targets} for guess in guesses if all(name in taken for name in guess)]
