"""The steps of transformers' `generate` that `bench host` times, on a few layers of real models with random weights."""

import copy
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

import sparsetile
from sparsetile.bench.runner import check_norm
from sparsetile.bench.timing import Loop

_LOGIT_TOLERANCE = 0.1  # Two right bf16 models differ by about 0.01 for each layer.
_LAYER_TOLERANCES = {"pruned": 0.02, "experts": 0.06}

_LLAMA_3_8B = {
    "model_type": "llama",
    "num_hidden_layers": 4,
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500_000.0},
}
_QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 2,
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1_000_000.0},
}
_ON_A_CPU = {
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 32,
    "num_experts": 8,
}


def _run(model: Any, prompt: Tensor, mask: Tensor, steps: int, **options: Any) -> Any:
    return model.generate(prompt, attention_mask=mask, max_new_tokens=steps + 1, do_sample=False, **options)


def _check_layer(
    twin: nn.Module, tolerance: float, layer: nn.Module, arguments: tuple[Tensor, ...], result: Tensor
) -> None:
    check_norm(result, twin(*arguments).float(), tolerance)


class Models:
    """Each public method checks one contender's results, and returns the loop to time. Contenders share models."""

    def __init__(self, device: torch.device, wait: Callable[[], None]) -> None:
        self._device, self._on_gpu, self._wait = device, device.type == "cuda", wait
        self._llama, self._twins = cache(self._make_llama), cache(self._make_twins)

    def _build(self, sizes: dict[str, Any], dtype: torch.dtype = torch.bfloat16) -> Any:
        from transformers import AutoConfig, AutoModelForCausalLM

        sizes = sizes if self._on_gpu else {name: _ON_A_CPU.get(name, size) for name, size in sizes.items()}
        config = AutoConfig.for_model(**sizes, max_position_embeddings=8192, eos_token_id=None)
        with self._device:
            return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()

    def _make_llama(self) -> tuple[Any, str]:
        """The model, and the attention that transformers chose for it."""
        from sparsetile.integrations.transformers import register

        register()
        model = self._build(_LLAMA_3_8B, torch.bfloat16 if self._on_gpu else torch.float32)
        return model, model.config._attn_implementation

    def _make_twins(self, kind: str) -> tuple[Any, Any]:
        """A model with transformers' own layers, and the same with ours."""
        from sparsetile.integrations.transformers import quantize_experts

        default = self._build(_LLAMA_3_8B if kind == "pruned" else _QWEN3_30B_A3B)
        ours = copy.deepcopy(default)
        if kind == "pruned":
            sparsetile.sparsify(default, "magnitude", compress=False, progress=False)
            sparsetile.sparsify(ours, "magnitude", progress=False)
        else:
            with warnings.catch_warnings():  # Random routers leave some experts without a token.
                warnings.filterwarnings("ignore", "calibration sent no token")
                quantize_experts(ours, self._prompts(ours, 1, 2048)[0])
        return default, ours

    def _prompts(self, model: Any, batch: int, length: int) -> tuple[Tensor, Tensor]:
        """Tokens and their mask. Each prompt has a sixteenth of the length more padding on its left than the last."""
        length = length if self._on_gpu else length // 32
        generator = torch.Generator(self._device).manual_seed(0)
        padding = torch.arange(batch, device=self._device)[:, None] * (length // 16)
        mask = torch.arange(length, device=self._device) >= padding
        return torch.randint(model.config.vocab_size, mask.shape, device=self._device, generator=generator), mask.long()

    def _loop(self, run: Callable[..., Any], length: int) -> Loop:
        """The clock runs from the prefill's logits to the last step's. Every loop decodes at the same lengths."""
        from transformers import LogitsProcessorList

        def loop(steps: int) -> float:
            stamps = []

            def stamp(ids: Tensor, scores: Tensor) -> Tensor:
                if ids.shape[1] - length in (0, steps):
                    self._wait()
                    stamps.append(time.perf_counter())
                return scores

            run(steps, logits_processor=LogitsProcessorList([stamp]))
            return stamps[1] - stamps[0]

        return loop

    def with_attention(self, ours: bool, batch: int, length: int) -> Loop:
        model, default = self._llama()
        prompt, mask = self._prompts(model, batch, length)

        def run(steps: int, **options: Any) -> Any:
            model.set_attn_implementation("sparsetile" if ours else default)
            return _run(model, prompt, mask, steps, **options)

        found = run(2, return_dict_in_generate=True, output_logits=True)
        model.set_attn_implementation(default)
        for row in {0, batch - 1}:
            alone = found.sequences[row, None, int((mask[row] == 0).sum()) : -1]
            with torch.no_grad():
                want = model(alone, use_cache=False, logits_to_keep=3).logits[0].float()
            for logits, wanted in zip(found.logits, want, strict=True):
                check_norm(logits[row], wanted, _LOGIT_TOLERANCE)
        return self._loop(run, prompt.shape[1])

    def with_layers(self, kind: str, ours: bool) -> Loop:
        """`kind` is "pruned" or "experts". Both contenders have transformers' default attention.

        Each of our layers is checked on its own inputs, because rounding may send a token to another expert.
        """
        default, changed = self._twins(kind)
        prompt, mask = self._prompts(default, 1, 2048)
        run = partial(_run, changed if ours else default, prompt, mask)
        with ExitStack() as hooks:
            for name, layer in changed.named_modules():
                if isinstance(layer, (sparsetile.SparseLinear, sparsetile.QuantizedExperts)):
                    check = partial(_check_layer, default.get_submodule(name), _LAYER_TOLERANCES[kind])
                    hooks.enter_context(layer.register_forward_hook(check))
            run(2)
        return self._loop(run, prompt.shape[1])
