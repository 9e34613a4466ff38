"""Checks, races and scores the contenders on one model, and adds a row for each to a report."""

import gc
import math
import re
import statistics
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsetile.bench.model import quality
from sparsetile.bench.model.contenders import DEFAULT, EXACT, Switch
from sparsetile.bench.model.prompts import Prompts
from sparsetile.bench.model.twins import twin
from sparsetile.bench.results import Record, Report, Status
from sparsetile.bench.runner import CheckFailedError, failure, traced
from sparsetile.bench.timing import Effort, Timing, capturable_stream, race
from sparsetile.integrations.transformers import SparsePrefill
from sparsetile.integrations.transformers.patterns import DECODING, SHORT
from sparsetile.integrations.transformers.sparse import LayerSetting
from sparsetile.runtime.private import TorchDispatchMode
from sparsetile.runtime.progress import progress

_ROUNDING = 0.1  # nats. Two right bf16 models differ by about 0.001, and by more where rounding picks other experts.
_UNSCORED = "quality was not measured, because this model's predictions change when its text comes in parts"


class _Contender(NamedTuple):
    model: Any
    setting: LayerSetting | None
    backend: str
    logits: Tensor


class Comparison:
    """`timed` is the prompt whose prefill races. Without `prompts`, quality is not scored."""

    def __init__(self, model: Any, timed: Tensor, prompts: Prompts | None, report: Report, parameters: Record) -> None:
        self._model, self._timed, self._prompts = model, timed.to(model.device), prompts
        self._report, self._parameters = report, parameters
        self._failures: dict[str, tuple[Status, str]] = {}
        self._reference: list[Tensor] = []

    @contextmanager
    def attempt(self, *names: str, raising: tuple[type[Exception], ...] = ()) -> Iterator[None]:
        """An error in the block, unless one of `raising`, ends only these contenders and goes into their rows."""
        try:
            yield
        except raising:
            raise
        except Exception as error:
            self._failures |= dict.fromkeys(names, failure(error))
        if self._failures:
            gc.collect()  # A traceback's frames hold the failed call's tensors.

    def run(self, switches: Mapping[str, Switch], effort: Effort, *, is_whole: bool) -> None:
        """The default attention comes first, as the others are compared with it."""
        names, device = [*switches, *self._failures], self._model.device
        ready: dict[str, _Contender] = {}
        timings: dict[str, Timing] = {}
        steps = len(switches) * (1 + (len(self._prompts.windows) if self._prompts else 0)) + 1
        with progress(steps) as starting, capturable_stream(device):
            for name, switch in switches.items():
                starting(f"checking {name}")
                with self.attempt(name):
                    ready[name] = self._prepare(name, switch, ready.get(DEFAULT))
            starting("timing")
            with self.attempt(*ready):
                timings = self._race(ready, effort, is_whole) if ready else {}
            for name in names:
                figures: Record = {}
                if name in timings:
                    with self.attempt(name):
                        speed = _speed(ready[name], timings[name], timings.get(DEFAULT))
                        figures = speed | self._score(name, ready[name], starting)
                status, detail = self._failures.get(name, (Status.OK, ""))
                if figures:
                    detail = figures.pop("detail", "") or _shortfall(ready[name].setting, self._parameters["layers"])
                case = {**self._parameters, "attention": name, "status": status.value, "detail": detail}
                self._report.rows.append(case | figures)

    def _prepare(self, name: str, switch: Switch, default: _Contender | None) -> _Contender:
        """Also compiles the kernels."""
        model = twin(self._model)
        setting = switch(model)
        call = partial(quality.prefill, model, self._timed)
        logits, backend = traced(call) if setting else _with_kernels(call, model.config._attn_implementation)
        if not logits.float().softmax(1).isfinite().all():
            raise CheckFailedError("the logits are not finite; in fp16, try --dtype bf16")
        if name == EXACT and default:
            _check_rounding(quality.divergence([logits], [default.logits]))
        return _Contender(model, setting, backend, logits)

    def _race(self, ready: Mapping[str, _Contender], effort: Effort, is_whole: bool) -> dict[str, Timing]:
        """A whole model is timed on the host's clock, since a small one's launches can outlast its kernels."""

        def call(model: Any) -> Tensor:
            logits = quality.prefill(model, self._timed)
            return logits.cpu() if is_whole else logits

        calls = {name: partial(call, each.model) for name, each in ready.items()}
        return race(calls, torch.device("cpu") if is_whole else self._model.device, effort)

    def _score(self, name: str, contender: _Contender, starting: Callable[[str], None]) -> Record:
        if self._prompts is None:
            return {}
        scores = []
        for window in self._prompts.windows:
            starting(f"scoring {name}")
            scores.append(quality.score(contender.model, contender.setting, window))
        logits = [each.logits for each in scores]
        if not math.isfinite(perplexity := quality.perplexity(logits, self._prompts.windows)):
            raise CheckFailedError(f"the perplexity is {perplexity}; in fp16, try --dtype bf16")
        if name == DEFAULT:
            model, window = contender.model, self._prompts.windows[0]
            if quality.forgets(model, window) or quality.drift(model, window, logits[0]) > _ROUNDING:
                self._prompts = None
                return {"detail": _UNSCORED}
            self._reference = logits
        divergence = quality.divergence(logits, self._reference) if self._reference else None
        if name == EXACT and divergence is not None:
            _check_rounding(divergence)
        depths = [passkey.depth for window in self._prompts.windows for passkey in window.passkeys]
        found = [hit for each in scores for hit in each.found]
        missed = sorted(depth for depth, hit in zip(depths, found, strict=True) if not hit)
        return {
            "density": statistics.fmean(each.density for each in scores),
            "divergence": divergence,
            "perplexity": perplexity,
            "passkeys": sum(found),
            "missed_at": ", ".join(f"{depth:.0%}" for depth in missed) or None,
        }


class _SdpaKernels(TorchDispatchMode):
    """Notes which of SDPA's fused kernels run, since they differ severalfold in speed."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.update(re.findall("_scaled_dot_product_([a-z]+)", function.name()))
        return function(*args, **kwargs or {})


def _with_kernels(call: Callable[[], Tensor], implementation: str) -> tuple[Tensor, str]:
    """The result, and transformers' name for the attention with the kernels that PyTorch chose for it."""
    with _SdpaKernels() as kernels:
        result = call()
    return result, "/".join((implementation, *sorted(kernels.names)))


def _check_rounding(divergence: float) -> None:
    if not divergence <= _ROUNDING:
        raise CheckFailedError(f"it diverges from the default attention by {divergence:.2g}; {_ROUNDING} is allowed")


def _speed(contender: _Contender, timing: Timing, default: Timing | None) -> Record:
    return {
        "backend": contender.backend,
        "ms": timing.ms,
        "speedup": default and default.ms / timing.ms,
        "density": (contender.setting and contender.setting.density) or 1.0,
        "cuda_graph": timing.graph,
        "timed_calls": timing.calls,
    }


def _shortfall(setting: LayerSetting | None, layers: int) -> str:
    """What a reader of the density has to know."""
    if not isinstance(setting, SparsePrefill):
        return ""
    if setting.density is None:
        reasons = (reason for reason in setting.exact_reasons if reason not in (DECODING, SHORT))
        return f"no layer was sparse, because {' or '.join(reasons)}"
    count = len(setting.layer_densities)
    return f"only {count} of {layers} layers were sparse, and the density is theirs" if count < layers else ""
