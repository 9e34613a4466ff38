"""Checks, races and scores the contenders on one model, and adds a row for each to a report."""

import gc
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from sparsetile.bench.model import quality
from sparsetile.bench.model.contenders import DEFAULT, EXACT, Switch
from sparsetile.bench.model.prompts import Prompts
from sparsetile.bench.model.twins import twin
from sparsetile.bench.results import Record, Report, Status
from sparsetile.bench.runner import CheckFailedError, failure, traced
from sparsetile.bench.timing import Effort, Timing, capturable_stream, race
from sparsetile.integrations.transformers import SparsePrefill
from sparsetile.integrations.transformers.patterns import DECODING
from sparsetile.integrations.transformers.sparse import LayerSetting
from sparsetile.runtime.progress import progress

_ROUNDING = 0.1  # nats. Two right bf16 models differ by about 0.001, and by more where rounding picks other experts.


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

    def run(self, switches: Mapping[str, Switch], effort: Effort) -> None:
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
                calls = {name: partial(quality.prefill, each.model, self._timed) for name, each in ready.items()}
                timings = race(calls, device, effort) if calls else {}
            for name in names:
                figures: Record = {}
                if name in timings:
                    with self.attempt(name):
                        scores = self._score(name, ready[name].model, starting)
                        figures = _speed(ready[name], timings[name], timings.get(DEFAULT)) | scores
                status, detail = self._failures.get(name, (Status.OK, ""))
                if figures:
                    detail = _shortfall(ready[name].setting, self._parameters["layers"])
                case = {**self._parameters, "attention": name, "status": status.value, "detail": detail}
                self._report.rows.append(case | figures)

    def _prepare(self, name: str, switch: Switch, default: _Contender | None) -> _Contender:
        """Also compiles the kernels."""
        model = twin(self._model)
        setting = switch(model)
        logits, backend = traced(partial(quality.prefill, model, self._timed))
        if not logits.float().softmax(1).isfinite().all():
            raise CheckFailedError("the logits are not finite; in fp16, try --dtype bf16")
        if name == EXACT and default:
            _check_rounding(quality.divergence([logits], [default.logits]))
        return _Contender(model, setting, backend if setting else model.config._attn_implementation, logits)

    def _score(self, name: str, model: Any, starting: Callable[[str], None]) -> Record:
        if self._prompts is None:
            return {}
        logits, found = [], []
        for window, passkey in zip(self._prompts.windows, self._prompts.passkeys, strict=True):
            starting(f"scoring {name}")
            logits.append(quality.continuation(model, window))
            found.append(quality.finds(model, passkey))
        if not math.isfinite(perplexity := quality.perplexity(logits, self._prompts.windows)):
            raise CheckFailedError(f"the perplexity is {perplexity}; in fp16, try --dtype bf16")
        if name == DEFAULT:
            self._reference = logits
        divergence = quality.divergence(logits, self._reference) if self._reference else None
        if name == EXACT and divergence is not None:
            _check_rounding(divergence)
        missed = ", ".join(f"{(n + 0.5) / len(found):.0%}" for n, hit in enumerate(found) if not hit)
        return {"divergence": divergence, "perplexity": perplexity, "passkeys": sum(found), "missed_at": missed or None}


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
        reasons = (reason for reason in setting.exact_reasons if reason != DECODING)
        return f"no layer was sparse, because {' or '.join(reasons)}"
    count = len(setting.layer_densities)
    return f"only {count} of {layers} layers were sparse, and the density is theirs" if count < layers else ""
