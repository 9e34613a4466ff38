"""One layer of a transformers model with random weights, on our attention and on the default one."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsetile.bench.limits import Work, dtype_name
from sparsetile.bench.runner import Job, Trial, check_norm
from sparsetile.bench.timing import Call

FAMILIES = ("default",)
DISTRIBUTIONS = ("transformers",)

_TOLERANCE = 0.05  # of a result's norm. Both sides are rounded to bf16 after every operation.
_CPU_LENGTH = 256
_CPU_SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}


class Model(NamedTuple):
    name: str
    kind: str  # transformers' model type
    sizes: dict[str, int]
    key_dim: int
    value_dim: int


def _sizes(hidden: int, intermediate: int, heads: int, **others: int) -> dict[str, int]:
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": heads} | others


_GEMMA = Model("Gemma-7B", "gemma", _sizes(3072, 24576, 16, head_dim=256), 256, 256)
_LATENTS = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
_DEEPSEEK = Model("DeepSeek-V3", "deepseek_v3", _sizes(7168, 18432, 128, v_head_dim=128, **_LATENTS), 192, 128)


class Case(NamedTuple):
    model: Model
    length: int
    training: bool = False


CASES = {
    "gemma-prefill": Case(_GEMMA, 32768),
    "gemma-training": Case(_GEMMA, 16384, training=True),
    "deepseek-prefill": Case(_DEEPSEEK, 32768),
}


class _Layer:
    """Two copies of a model that share their weights, and their input. Neither has an embedding or a head to run."""

    def __init__(self, case: Case, device: torch.device, dtype: torch.dtype) -> None:
        from transformers import AutoConfig, AutoModel

        from sparsetile.bench.model.twins import twin
        from sparsetile.integrations.transformers import register

        sizes = case.model.sizes | ({} if device.type == "cuda" else _CPU_SIZES)
        config = AutoConfig.for_model(
            case.model.kind, **sizes, num_hidden_layers=1, vocab_size=8, max_position_embeddings=case.length
        )
        with device:
            self._default = AutoModel.from_config(config, dtype=dtype).train(case.training)
        register()
        self._case, self._ours = case, twin(self._default)
        self._ours.set_attn_implementation("sparsetile")
        shape, generator = (2, 1, case.length, config.hidden_size), torch.Generator(device).manual_seed(0)
        x, self._grad = torch.randn(shape, dtype=dtype, device=device, generator=generator)
        self._x = x.detach().requires_grad_(case.training)
        self._weights = dict(self._default.layers[0].named_parameters())
        self._expected = cache(partial(self._results, self._default))

    def _run(self, model: Any) -> Sequence[Tensor]:
        """In training, the gradients of the layer's weights and then of its input."""
        training = self._case.training
        with torch.set_grad_enabled(training):
            out = model(inputs_embeds=self._x, use_cache=not training).last_hidden_state
        return torch.autograd.grad(out, [*self._weights.values(), self._x], self._grad) if training else ()

    def _results(self, model: Any) -> list[Tensor]:
        """The attention's result and its weights' gradients. In the layer's result, the rest would hide an error."""
        results = []
        with model.layers[0].self_attn.register_forward_hook(lambda _, __, out: results.append(out[0].detach())):
            grads = self._run(model)
        return results + [grad for name, grad in zip(self._weights, grads, strict=False) if "self_attn" in name]

    def ours(self) -> Call:
        expected = self._expected()
        for result, want in zip(self._results(self._ours), expected, strict=True):
            check_norm(result, want.float(), _TOLERANCE)
        return partial(self._run, self._ours)

    def default(self) -> Call:
        self._expected()
        return partial(self._run, self._default)

    def work(self) -> Work:
        (model, length, training), weights = self._case, sum(w.numel() for w in self._weights.values())
        attention = (model.key_dim + model.value_dim) * self._default.config.num_attention_heads * length**2
        flops = 6 * weights * length + 3.5 * attention if training else 2 * weights * length + attention
        moved = (weights + 2 * self._x.numel()) * self._x.element_size() * (3 if training else 1)
        return Work(flops, moved, self._x.dtype)


def make_jobs(names: Sequence[str], lengths: Sequence[int], device: torch.device, with_peer: bool) -> list[Job]:
    """The jobs of those of `CASES`, or of all. `lengths` replace each case's own."""
    on_gpu = device.type == "cuda"
    dtype = torch.bfloat16 if on_gpu else torch.float32

    def trial(case: Case) -> Trial:
        layer = _Layer(case, device, dtype)
        return Trial(layer.work(), layer.ours, {"default attention": layer.default} if with_peer else {})

    def job(case: Case) -> Job:
        parameters = {"model": case.model.name, "pass": "training step" if case.training else "prefill"}
        return Job(parameters | {"length": case.length, "dtype": dtype_name(dtype)}, [partial(trial, case)])

    cases = (CASES[name] for name in names or CASES)
    return [job(c._replace(length=n)) for c in cases for n in lengths or [c.length if on_gpu else _CPU_LENGTH]]
