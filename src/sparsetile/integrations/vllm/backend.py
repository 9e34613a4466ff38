"""The classes that vLLM asks for, and what they tell it that the back end can run."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    MultipleOf,
    max_decode_query_len,
)
from vllm.v1.kv_cache_interface import KVCacheLayout

from sparsetile.integrations.vllm import NAME
from sparsetile.integrations.vllm.batch import Batch, plan_batch
from sparsetile.integrations.vllm.layer import LayerAttention
from sparsetile.integrations.vllm.pages import summarized_row
from sparsetile.integrations.vllm.settings import Settings
from sparsetile.ops.attention.arguments import MAX_HEAD_DIM
from sparsetile.ops.attention.call import PAGE_MULTIPLE

logger = init_logger("vllm.sparsetile")  # vLLM shows only the loggers under its own name.


def _settings_of(config: Any) -> Settings:
    settings = Settings.read(config.additional_config)
    others = {"speculative decoding": config.speculative_config, "a KV connector": config.kv_transfer_config}
    refused = [name for name, part in others.items() if part is not None]
    if refused and settings.sparse_decoding is not None:
        raise ValueError(f"{NAME} does not support sparse_decoding with {' or '.join(refused)}")
    return settings


class SparsetileImpl(LayerAttention, AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        # A model that picks its layers' back end by itself goes around vLLM's validation.
        refused = [name for name, value in others.items() if value is not None]
        refused += [] if SparsetileBackend.supports_attn_type(attn_type) else [f"attention type {attn_type}"]
        refused += [] if SparsetileBackend.supports_kv_cache_dtype(kv_cache_dtype) else [f"a {kv_cache_dtype} cache"]
        if refused:
            raise ValueError(f"{NAME} does not support {', '.join(refused)}; choose another --attention-backend")
        config = get_current_vllm_config()
        settings = _settings_of(config)
        if settings.rotate_keys and kv_cache_dtype.startswith("fp8") and config.kv_transfer_config is not None:
            raise ValueError(
                f"{NAME} does not support rotate_keys with a KV connector, whose other side may not rotate them; "
                """pass --additional-config '{"sparsetile": {"rotate_keys": false}}'"""
            )
        SparsetileBackend.summarized = settings.sparse_decoding is not None
        writer = config.compilation_config.static_forward_context.get(kv_sharing_target_layer_name)
        super().__init__(settings, scale, alibi_slopes, sliding_window, logits_soft_cap, sinks, writer)
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.kv_cache_dtype = head_size, kv_cache_dtype
        logger.info_once("Attention runs on sparsetile. Approximations: %s.", str(settings))


class SparsetileBuilder(AttentionMetadataBuilder):
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._settings, self._step = _settings_of(vllm_config), max_decode_query_len(vllm_config)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        """With settings, the host decides how each chunk of a prompt runs."""
        exact = _settings_of(vllm_config).exact
        return AttentionCGSupport.ALWAYS if exact else AttentionCGSupport.UNIFORM_BATCH

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Batch:
        return plan_batch(common_attn_metadata, self._settings, self.kv_cache_spec.block_size, self._step)

    def update_draft_decode_metadata(self, metadata: Batch) -> None:
        """A batch of steps holds only vLLM's own buffers, which are already up to date."""


class SparsetileBackend(AttentionBackend):
    """vLLM refuses, by name, whatever is not claimed here."""

    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]
    forward_includes_kv_cache_update = False
    summarized = False  # The layers set it, because vLLM asks about their pages without its configuration.

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[SparsetileImpl]:
        return SparsetileImpl

    @staticmethod
    def get_builder_cls() -> type[SparsetileBuilder]:
        return SparsetileBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(PAGE_MULTIPLE)]

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        if not cls.summarized:
            return spec
        return replace(spec, state_content_bytes=summarized_row(spec.head_size, spec.head_size_v) * spec.dtype.itemsize)

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...] | None:
        return tuple(layout for layout in KVCacheLayout if layout.is_block_contiguous) if cls.summarized else None

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_HEAD_DIM

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return cls.supports_head_size(head_size_v)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        """An older GPU has only our torch back end, which waits for the GPU and so cannot be captured."""
        return capability.major >= 8
