"""`sparsify`: checks its arguments, then prunes and swaps one block of layers at a time."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from sparsetile.pruning.batches import Batch, as_batches, evaluating
from sparsetile.pruning.layers import HALVES, compressed, is_linear, matches, matrix, other_matrices, survey, swapping
from sparsetile.pruning.methods import METHODS, Magnitude, Method
from sparsetile.pruning.schedule import Stage, find_blocks, walk
from sparsetile.runtime.numerics import LARGEST
from sparsetile.runtime.progress import progress as progress_bar

_UNREACHED = "not reached by calibration"
_Say = Callable[..., None]


@dataclass(frozen=True)
class PruningReport:
    """What `sparsify` did."""

    pruned: list[str]
    """The layers' names, in the order in which they were pruned."""
    dense: dict[str, str]
    """Each linear layer, router and module of fused experts that was left alone, with the reason."""
    share: float
    """Of all the parameters that the model had, those in the pruned weights."""
    others: dict[str, str] = field(default_factory=dict)
    """Each further module that holds a matrix, such as an embedding or a convolution. They stay dense too."""

    def __str__(self) -> str:
        lines = [f"Pruned {len(self.pruned)} layers to 2:4. They held {self.share:.0%} of the parameters."]
        left = self.dense | self.others
        for reason, count in Counter(left.values()).items():
            first = next(name for name in left if left[name] == reason) or "the model's own parameters"
            lines.append(f"Left dense: {first}{f' and {count - 1} more' if count > 1 else ''} ({reason}).")
        return "\n".join(lines)


def sparsify(
    model: nn.Module,
    method: str,
    *,
    calibration: Iterable[Any] | None = None,
    skip: str | Sequence[str] = (),
    quantize: torch.dtype | None = None,
    compress: bool = True,
    progress: bool = True,
) -> PruningReport:
    """Prune a model's linear layers to 2:4 in place, and swap each for a `SparseLinear`.

    `method` is `"magnitude"`, `"wanda"` or `"sparsegpt"`. The last two need `calibration`: batches of inputs, each a
    tensor, a tuple of arguments or a dict of keywords. Layers that it never calls stay dense, with any method.

    `skip` names modules to leave dense, by any part of their dotted names, with `*` as a wildcard. `quantize` stores
    the weights as int8 or float8_e4m3fn. With `compress=False` the layers stay what they are, with zeros in their
    weights, which training keeps only under `keep_2_4`.
    """
    _check_options(model, method, quantize, compress)
    layers, dense = choose_layers(model, [skip] if isinstance(skip, str) else list(skip), quantize is not None)
    _check_weights(
        layers, any_float=quantize is not None or not compress, any_split=calibration is None and not compress
    )
    kind = METHODS[method]
    if kind is not Magnitude and calibration is None:
        raise ValueError(f"method {method!r} needs calibration: batches of inputs like those that the model will get")
    batches = [] if calibration is None else as_batches(model, calibration)
    parameters = sum(weight.numel() for weight in model.parameters())
    sizes = {name: matrix(layer).numel() for name, layer in layers.items()}
    names = {id(layer): name for name, layer in layers.items()}
    like_linear, others = other_matrices(model)
    pruned: list[str] = []

    bar = progress_bar(len(layers)) if progress else nullcontext(_silent)
    with _evaluating(model), swapping(model) as replace, bar as say:
        for stage in _stages(model, list(layers.values()), batches, say):
            # Layers leave the dict as their turn comes, so that a dense weight is freed soon after it is swapped.
            members = (names.get(id(module)) for block in stage.blocks for module in block.modules())
            inside = {name: layers.pop(name) for name in members if name in layers}
            done = _prune_stage(stage, inside, kind, batches, say)
            if compress:
                for name, layer in [(name, compressed(inside[name], quantize)) for name in done]:
                    replace(inside[name], layer)
            pruned += done

    if missed := [name for name in sizes if name not in pruned]:
        listed = ", ".join(missed[:3]) + ", ..." * (len(missed) > 3)
        warnings.warn(f"these layers were {_UNREACHED}, and stay dense: {listed}", stacklevel=2)
    share = sum(sizes[name] for name in pruned) / parameters
    return PruningReport(pruned, dense | like_linear | dict.fromkeys(missed, _UNREACHED), share, others)


def _check_options(model: nn.Module, method: str, quantize: torch.dtype | None, compress: bool) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if is_linear(model):
        raise TypeError("model is a single layer, which cannot be swapped in place; wrap it in nn.Sequential")
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}; got {method!r}")
    if quantize is not None and quantize not in LARGEST:
        raise TypeError(f"quantize must be None, torch.int8 or torch.float8_e4m3fn, got {quantize!r}")
    if quantize is not None and not compress:
        raise ValueError("quantize needs compress=True: a dense layer cannot hold 8-bit weights")


def choose_layers(
    model: nn.Module, skip: Sequence[str], eight_bits: bool = False
) -> tuple[dict[str, nn.Module], dict[str, str]]:
    """As `survey`, but a pattern without a match, or nothing to prune, is an error."""
    layers, dense = survey(model, skip, eight_bits)
    names = [*layers, *dense]
    for pattern in skip:
        if names and not any(matches(name, pattern) for name in names):
            raise ValueError(f"skip has {pattern!r}, which matches no linear layer; their names are like {names[0]!r}")
    if not layers:
        reasons = f"; those that it has are: {', '.join(dict.fromkeys(dense.values()))}" if dense else ""
        raise ValueError(f"the model has no dense linear layer that can be pruned{reasons}")
    return layers, dense


def _check_weights(layers: dict[str, nn.Module], any_float: bool, any_split: bool) -> None:
    for name, layer in layers.items():
        if hasattr(layer.weight, "device_mesh") and not any_split:
            raise ValueError(f"{name} is split among processes; prune the whole model before you split it")
        weight = matrix(layer)
        if weight.is_meta:
            raise ValueError(f"{name} is on the meta device; load the whole model, without offloading")
        if weight.dtype not in (*HALVES, torch.float32) or not (any_float or weight.dtype in HALVES):
            raise TypeError(
                f"{name} is {weight.dtype}, and a SparseLinear takes float16 or bfloat16; call "
                "model.to(torch.bfloat16) first. A float32 model can also use quantize or compress=False"
            )
        if not weight.isfinite().all():
            raise ValueError(f"the weight of {name} holds NaN or infinity")


def _silent(text: str, counts: bool = True) -> None:
    pass


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # It would pass nested tensors between nn.Transformer's layers.
    try:
        with evaluating(model), torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)


def _stages(model: nn.Module, layers: list[nn.Module], batches: list[Batch], say: _Say) -> Iterator[Stage]:
    blocks = find_blocks(model, set(layers))
    if not batches:
        return (Stage([block], lambda index: None) for block in blocks)
    return walk(model, blocks, batches, lambda index: say(f"reading batch {index + 1} of {len(batches)}", False))


def _prune_stage(
    stage: Stage, layers: dict[str, nn.Module], kind: type[Method], batches: list[Batch], say: _Say
) -> list[str]:
    """Prunes in place the layers that calibration reaches, and returns their names."""
    methods, done = {name: kind() for name in layers}, []
    for index, batch in enumerate(batches if layers else ()):
        say(f"{next(iter(layers))}, batch {index + 1} of {len(batches)}", False)
        with ExitStack() as hooks:
            for name, layer in layers.items():
                observe = partial(_observe, methods[name], batch)
                hooks.enter_context(layer.register_forward_pre_hook(observe, with_kwargs=True))
            stage.run(index)
    for name, method in methods.items():
        if not method.sums.isfinite().all():
            raise ValueError(f"calibration gives {name} inputs that are NaN or overflow; in float16, try bfloat16")
    for name, layer in layers.items():
        say(name)
        method, weight = methods.pop(name), matrix(layer)
        if method.tokens or not batches:
            with torch.autocast(weight.device.type, enabled=False):
                result = method.prune(weight)
            if not result.isfinite().all():
                raise ValueError(f"pruning {name} overflows {weight.dtype}; use bfloat16, or method='wanda'")
            weight.copy_(result)
            torch.clear_autocast_cache()  # It would go on serving its cast of the dense weight.
            done.append(name)
    stage.finish()
    return done


def _observe(method: Method, batch: Batch, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    x = args[0] if args else next(iter(kwargs.values()))
    with torch.autocast(x.device.type, enabled=False):
        method.observe(batch.tokens_of(x))
