"""A tiny random model of any of transformers' architectures, from its default configuration."""

import contextlib
import copy
import importlib
import math
import re
import sys

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

VOCABULARY, TOKENS, WINDOW, IMAGE = 160, 20, 8, 101
MOST_WEIGHTS = 50_000_000

_HEADS = re.compile(r"((num|n)_(attention_)?heads?|.*(en|de)coder_(num_)?(attention_)?heads|attention_heads)$")
_KEY_HEADS = re.compile(r".*(key_value_heads|kv_heads)$")
_LAYERS = re.compile(r"((num|n)_(hidden_|encoder_|decoder_)?layers?|.*coder_(num_)?(hidden_)?layers|depth|num_blocks)$")
WIDTHS = ("hidden_size", "d_model", "n_embd", "embed_dim", "dim", "hidden_dim")
_SMALL = [
    (
        r".*(intermediate|ffn|mlp|feedforward|ff)_?(hidden_)?(size|dim|dimension)?(_mlp|_moe)?|n_inner|dff|share_expert_dim",
        32,
    ),
    (r"(?!type_).*vocab_size.*", VOCABULARY),
    (r".*(experts_per_tok|experts_per_token|top_k_experts|moe_k|moe_topk)", 2),
    (r"(num|n|moe_num)_(local_|routed_)?experts|zero_expert_num", 4),
    (r"n_group|topk_group|first_k_dense_replace|num_dense_layers", 1),
    (r"sliding_window(_size)?|attention_chunk_size|local_attention|index_topk", WINDOW),
    (r"[qko]v?_lora_rank", 32),
    (r"index_n_heads|linear_num_(key|value)_heads|o_groups", 2),
    (r"(mamba_)?chunk_size|mamba_d_state|ssm_state_size", 16),
    (r"max_position_embeddings|n_positions", 1024),
    (r"max_source_positions|max_length", 40),
    (r"num_frames|frames_per_clip|num_code_groups|num_filters", 4),
    (r"(mamba|linear)_(n|num)_heads", 4),
    (r"linear_head_dim|mamba_head_dim", 16),
    (r"n_groups", 1),
    (r"attention_window_size", WINDOW),
    (r"num_conv_pos_embeddings|num_queries|subsampling_conv_channels", 16),
    (r"num_nextn_predict_layers|num_mtp_layers|num_kv_shared_layers", 0),
]
_GENERATIVE = ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SPEECH_SEQ_2_SEQ", "MULTIMODAL_LM")

_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1}
_HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_HALF_ROTATED = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}}
_SERIES = {"prediction_length": 4, "context_length": 20, "lags_sequence": [1], "num_time_features": 1}
_RESNET = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4}
_ON_RESNET = {"backbone_config": {**_RESNET, "out_indices": [2, 3, 4]}}
_WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "num_hidden_layers": 2, "sliding_window": WINDOW}
_DRAFTING = {**_WINDOWED, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
_SMALL_VQ = {"base_channels": 32, "codebook_size": 16}

NEEDED = {
    **dict.fromkeys(["informer", "time_series_transformer"], _SERIES),
    **dict.fromkeys(["detr", "conditional_detr", "deformable_detr"], _ON_RESNET),
    **dict.fromkeys(["chameleon", "emu3"], {"vocabulary_map": {"<image>": 101, "<|extra_200|>": 102}}),  # noqa: RUF024
    **dict.fromkeys(["gemma4_assistant", "gemma4_unified_assistant"], {"text_config": _DRAFTING}),  # noqa: RUF024
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "4/8", "spatial_target_layers": []},
    "sam2": {
        "vision_config": {"backbone_feature_sizes": [[32, 32], [16, 16], [8, 8]]},
        "prompt_encoder_config": {"image_size": 128},
    },
    "lw_detr": {"projector_scale_factors": [1.0]},
    "maskformer": {"backbone_config": {**_RESNET, "out_indices": [1, 2, 3, 4]}},
    "vitmatte": {"fusion_hidden_sizes": [32, 16, 8, 8], "convstream_hidden_sizes": [8, 8, 8]},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "xmod": {"default_language": "en_XX"},
    "patchtsmixer": {"self_attn": True},
}
"""What a default configuration lacks, for each type of model."""

OWN = {
    **dict.fromkeys(["hunyuan_v1_dense", "hunyuan_v1_moe", "ministral"], {"head_dim": 32}),  # noqa: RUF024
    **dict.fromkeys(["deepseek_v2", "dots1"], _EXPERTS),
    **dict.fromkeys(["glm4v_text", "glm_image_text"], _HALF_ROTATED),
    **dict.fromkeys(["owlvit_text_model", "owlv2_text_model"], {"max_position_embeddings": 32}),  # noqa: RUF024
    **dict.fromkeys(["musicgen_decoder", "musicgen_melody_decoder"], {"num_codebooks": 1}),  # noqa: RUF024
    **dict.fromkeys(["molmo2_adapter", "molmo3_adapter"], {"vision_feature_layer": [1, 0]}),  # noqa: RUF024
    **dict.fromkeys(["t5gemma2_text", "t5gemma2_decoder"], {"dropout_rate": 0.0}),  # noqa: RUF024
    "align_vision_model": {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 32, "image_size": 64},
    "align": {"projection_dim": 32},
    "clap_audio_model": {"patch_embeds_hidden_size": 16, "hidden_size": 128, "depths": [2, 1, 1, 1]},
    "gemma3n_audio": {"hidden_size": 64, "conf_num_hidden_layers": 1},
    **dict.fromkeys(["neucodec", "xcodec2"], {"quantization_dim": 256}),  # noqa: RUF024
    "apertus1p5": {"image_token_offset": 128, "audio_token_offset": 144},
    "apertus1p5_vision_tokenizer": _SMALL_VQ,
    "wavtokenizer_encoder": {"codebook_size": 16},
    "blip-2": {"image_token_index": IMAGE, "num_query_tokens": 4},
    "instructblip": {"image_token_index": IMAGE, "num_query_tokens": 4},
    "instructblipvideo": {"video_token_index": IMAGE, "num_query_tokens": 4},
    "kosmos-2": {"latent_query_num": 4},
    "cohere_asr_v2_alignment_head": {"word_timestamp_layer": 0, "word_boundary_layer": 1},
    "deepseek_ocr2_sam_vision_model": {"downsample_channels": [64, 256], "global_attn_indexes": [1]},
    "depth_pro": {"patch_size": 32, "intermediate_hook_ids": [1, 0], "use_fov_model": False},
    "efficientloftr": {"hidden_size": 64, "out_features": [16, 16, 32, 64], "stage_num_blocks": [1] * 4},
    "emu3_vqgan": {**_SMALL_VQ, "hidden_size": 128},
    "gemma4_audio": {"subsampling_conv_channels": [128, 32], "hidden_size": 256},
    "hunyuan_vl_text": {
        "head_dim": 32,
        "rope_parameters": {**_HALF_ROTATED["rope_parameters"], "partial_rotary_factor": 1.0, "mrope_section": [4] * 4},
    },
    "janus_vision_model": {"projection_dim": 256},
    "janus_vqgan": {"base_channels": 32, "num_embeddings": 16, "projection_dim": 256, "image_token_embed_dim": 256},
    "llama4_vision_model": {"intermediate_size": 384, "projector_input_dim": 64, "projector_output_dim": 64},
    "mllama_vision_model": {"intermediate_layers_indices": [0], "num_global_layers": 1},
    "muse_spark": {"projector_hidden_size": 64},
    "muse_spark_audio": {"hidden_sizes": [16] * 4},
    "muse_glimmer_assistant": {"target_layer_ids": [0]},
    "qwen2_5_omni_audio_encoder": {"n_window": 40},
    "qwen2_5_omni_bigvgan": {"upsample_initial_channel": 64},
    "qwen2_5_omni_dit": {"look_ahead_layers": [1], "block_size": 8},
    "bailing_hybrid": {"n_group": 1, "num_group": 1},
    "bamba": {"attn_layer_indices": [1], "mamba_d_head": "auto"},
    "blt": {"encoder_hash_byte_group_vocab": 50, "num_hidden_layers": 2, "use_cache": False},
    "dbrx": {"ffn_config": {"ffn_hidden_size": 256, "hidden_size": 256}},
    "dory": {
        "num_hidden_layers": 4,
        "n_input_layers": 1,
        "n_recurrent_layers": 2,
        "n_output_layers": 1,
        "layer_types": None,
    },
    "moonshine_streaming": {"num_key_value_heads": 2},
    "moshi_depth": {"num_codebooks": TOKENS + 2},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "deepseek_ocr2_text": {**_EXPERTS, "mlp_layer_types": ["dense", "sparse"]},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1},
    "esmc": {"vocab_size": VOCABULARY},
    "gemma3n_text": {
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "activation_sparsity_pattern": [0.0] * 2,
        **_WINDOWED,
    },
    "glm4v_moe_text": {"hidden_size": 256},
    "glm5_next_text": {"index_kpool": 4},
    "granitemoehybrid": _HYBRID,
    "idefics2_perceiver": {"hidden_size": 64},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"kv_source_layers": None, "index_layers": None, "index_num_heads": 1},
    "layoutlmv3": {"coordinate_size": 24, "shape_size": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "minimax_m3_vl_text": {
        "layer_types": None,
        "sparse_attention_config": {"sparse_attention_freq": [0, 1], "sparse_num_index_heads": 1},
    },
    "mistral_large4_text": {"kv_source_layers": None},
    "nemotron": {"num_key_value_heads": 1},
    "pix2struct_text_model": {"initializer_range": 0.02},
    "qwen2_vl_vision": {"embed_dim": 160},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 32},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "recurrent_gemma": {"num_hidden_layers": 3},
    "shieldgemma2": {"yes_token_index": 1, "no_token_index": 2},
    "step3p5": {"sliding_window": WINDOW},
    "xclip_vision_model": {"num_frames": 1},
    "zamba": {
        "attention_hidden_size": None,
        "attention_head_dim": None,
        "num_hidden_layers": 4,
        "layers_block_type": ["linear_attention", "hybrid"] * 2,
    },
}
"""What the rules get wrong, for each type of configuration."""

DERIVED = {"zamba2": ("attention_hidden_size", "attention_head_dim", "mamba_headdim", "kv_channels")}
"""Fields that a configuration must compute again."""


def model_class(kind):
    """One that generates, where there is one. None if transformers does not let it choose an implementation."""
    config_class = CONFIG_MAPPING[kind]
    tasks = (*_GENERATIVE[1:], _GENERATIVE[0]) if _is_seq2seq(config_class) else _GENERATIVE
    tables = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES", {}) for task in tasks]
    names = [table[kind] for table in (*tables, modeling_auto.MODEL_MAPPING_NAMES) if kind in table]
    classes = [getattr(transformers, name if isinstance(name, str) else name[0], None) for name in names]
    try:
        module = importlib.import_module(config_class.__module__.replace(".configuration_", ".modeling_"))
    except ImportError:
        return None
    classes += [c for c in reversed(vars(module).values()) if isinstance(c, type) and issubclass(c, PreTrainedModel)]
    for found in classes:
        if getattr(found, "config_class", None) is config_class and found.forward is not torch.nn.Module.forward:
            attends = "ALL_ATTENTION_FUNCTIONS" in vars(sys.modules[found.__module__]) or config_class.sub_configs
            return found if attends and found._can_set_attn_implementation() else None
    return None


def _is_seq2seq(config_class):
    return getattr(config_class, "is_encoder_decoder", False) is True


def is_int(value):
    return type(value) is int


def parts(config):
    return {name: part for name, part in vars(config).items() if isinstance(part, PreTrainedConfig)}


def _narrowed(config):
    """Two heads of the real size, so that whatever follows from the head dim stays valid."""
    fields = vars(config)
    heads = next((value for name, value in fields.items() if _HEADS.match(name) and is_int(value)), None)
    widths = [fields[name] for name in WIDTHS if is_int(fields.get(name))]
    width = next((width for width in widths if heads and width % heads == 0), None)
    found = {} if not heads or not widths else {widths[0]: 128} if width is None else {width: 2 * width // heads}
    for part in parts(config).values():
        found = {**_narrowed(part), **found}
    return found


def _layers_to_keep(lists, depth):
    """The first of each kind, and at least two."""
    kinds = [tuple(str(value[n]) for value in lists if len(set(map(str, value))) < 5) for n in range(depth)]
    firsts = sorted(set(map(kinds.index, kinds)))
    return firsts if len(firsts) > 1 else list(range(min(depth, 2)))


def _chosen_by_parent(config):
    with contextlib.suppress(Exception):
        defaults = vars(type(config)())
        return {name: x for name, x in vars(config).items() if x != defaults.get(name) and not name.startswith("_")}
    return {}


def _shrunk(config, widths):
    """One layer of each kind, short windows and few experts. With `widths` from old to new, also two heads."""
    fields, narrow = vars(config), widths is not None
    changes, widths = _chosen_by_parent(config), {**widths, **_narrowed(config)} if narrow else None
    depth = next((value for name, value in fields.items() if _LAYERS.match(name) and is_int(value)), 0)
    lists = {n: x for n, x in fields.items() if isinstance(x, (list, tuple)) and len(x) == depth > 3 and n[0] != "_"}
    layers = _layers_to_keep(lists.values(), depth)
    if outputs := fields.get("_out_indices"):  # A backbone feeds several of its layers to a neck.
        changes.pop("stage_names", None)
        layers = list(range(max(len(outputs), 2)))
        changes["out_indices"] = list(range(1, len(outputs) + 1)) if depth else list(outputs)
    for name, value in fields.items():
        if isinstance(value, PreTrainedConfig):
            changes[name] = _shrunk(value, widths).to_dict()
        elif name in lists:
            changes[name] = [value[n] for n in layers]
        elif name == "conv_dim" or (name == "depths" and isinstance(value, (list, tuple))):
            changes[name] = [min(size, 16 if name == "conv_dim" else 2) for size in value]
        elif not is_int(value) or name.startswith("_"):
            continue
        elif _HEADS.match(name) and narrow:
            changes[name] = 2
        elif _KEY_HEADS.match(name) and narrow:
            changes[name] = 2 if value in (v for n, v in fields.items() if _HEADS.match(n)) else 1
        elif _LAYERS.match(name):
            changes[name] = len(layers) if value == depth else min(value, 2)
        elif re.search(r"token_(id|index)$", name):
            changes[name] = value if value < 100 else 100 + value % 59
        elif small := [size for pattern, size in _SMALL if re.fullmatch(pattern, name)]:
            changes[name] = min(value, small[0])
        elif narrow and re.fullmatch(r"(?!.*(image|head)).*(size|dim|width|d_model|n_embd|channels|groups).*", name):
            changes[name] = widths.get(value, min(value, 128) if name == "out_hidden_size" else value)
    if is_int(fields.get("image_size")) and is_int(fields.get("patch_size")) and "depths" not in fields:
        changes["image_size"] = 8 * fields["patch_size"]
    for derived in DERIVED.get(config.model_type, ()):
        changes.pop(derived, None)
    return type(config)(**copy.deepcopy(changes | OWN.get(config.model_type, {})))


def tiny_config(kind, narrow):
    """Some models' widths are tied in ways that the rules miss, and are small enough without `narrow`."""
    return _shrunk(CONFIG_MAPPING[kind](**copy.deepcopy(NEEDED.get(kind, {}))), {} if narrow else None)


def build(found, config, implementation):
    """The same weights in every call. No gate stays at zero, and attention is far from uniform."""
    torch.manual_seed(0)
    model = found._from_config(
        copy.deepcopy(config), attn_implementation=implementation, experts_implementation="eager", dtype=torch.float32
    ).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.is_floating_point() and weight.ndim > 1 and not name.endswith(".alpha"):  # Codecs divide by it.
                stacked = weight.ndim == 3 and not name.endswith(("weight", "original1"))  # Experts, and no Conv1d.
                weight.normal_(0, max(weight.shape[2] if stacked else math.prod(weight.shape[1:]), 16) ** -0.5)
            elif weight.is_floating_point():
                weight.add_(torch.randn_like(weight), alpha=0.2)
    return model


def count_weights(found, config):
    with torch.device("meta"):
        model = found._from_config(copy.deepcopy(config), attn_implementation="eager")
    return sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers()))
