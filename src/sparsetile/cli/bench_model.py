"""`sparsetile bench model`. All that can be refused is refused before the weights are loaded."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from sparsetile.bench.files import Output, check_outputs
from sparsetile.bench.limits import dtype_name
from sparsetile.bench.model.prompts import Prompts, cut
from sparsetile.bench.model.twins import twin
from sparsetile.bench.results import Report
from sparsetile.bench.timing import Effort
from sparsetile.cli import models
from sparsetile.cli.bench_denoiser import bench_denoiser, denoiser_entries
from sparsetile.cli.benchmarking import Benchmark, bench_device, outputs_of
from sparsetile.cli.options import Half, Recording, option_groups, torch_dtype
from sparsetile.pruning.perplexity import CHARACTERS_PER_TOKEN
from sparsetile.pruning.text import read_text

_SHORTEST = 1024  # `sparse_prefill` leaves a shorter prompt exact.
_LENGTHS = {"cuda": 8192, "cpu": 2048}
_PROMPTS, _SAMPLES, _RANDOM_DENSITY = 4, 4, 0.33
_RANDOM = "The weights are random: the density was set and not found, and quality was not measured."


class Method(StrEnum):
    antidiagonal = "antidiagonal"
    pooled = "pooled"


@dataclass
class Subject:
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder, or a name on the Hugging Face Hub.")]
    length: Annotated[
        int | None, typer.Option(min=_SHORTEST, help="Tokens in a prompt. By default 8192, or 2048 on a CPU.")
    ] = None
    dtype: Annotated[Half | None, typer.Option(help="By default the model's own, or bf16 for float32.")] = None
    density: Annotated[
        float | None, typer.Option(help="The share of the blocks to keep when calibrated, or with random weights.")
    ] = None
    method: Annotated[
        Method | None, typer.Option(help="The estimator when calibrated, or with random weights. By default pooled.")
    ] = None
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Only time the configuration, which MODEL may name as a file.")
    ] = False
    layers: Annotated[int | None, typer.Option(min=1, help="With --random-weights: build only so many layers.")] = None
    size: Annotated[
        str | None, typer.Option(help="For a diffusion transformer: FRAMESxHEIGHTxWIDTH or HEIGHTxWIDTH, in pixels.")
    ] = None


@dataclass
class Scoring:
    text: Annotated[Path | None, typer.Option(help="Your text: plain, JSON Lines or JSON.")] = None
    field: Annotated[str | None, typer.Option(help="The field of each JSON record that holds its text.")] = None
    encoding: Annotated[str | None, typer.Option(help="Of a text without a byte order mark. By default UTF-8.")] = None
    prompts: Annotated[int | None, typer.Option(min=1, help="Windows to score, of 8 passkeys. By default 4.")] = None
    samples: Annotated[int | None, typer.Option(min=2, help="Other windows to calibrate on. By default 4.")] = None
    max_error: Annotated[
        float | None, typer.Option(help="The divergence that calibration may reach. By default, that of sparse.")
    ] = None
    save: Annotated[Path | None, typer.Option(help="Write the calibrated settings, for sparse_prefill.")] = None


class _SettingsFile(Output):
    def __str__(self) -> str:
        return f"--save {self.path}"


@dataclass(kw_only=True)
class _ModelBenchmark(Benchmark):
    """Its rows race each other, so it has no jobs for the runner."""

    model: Any
    length: int
    method: str
    prompts: Prompts | None
    subject: Subject
    scoring: Scoring
    saved: bool = False
    unsaved_because: str = "calibration did not finish"

    def run(self) -> None:
        from sparsetile.bench.model import contenders
        from sparsetile.bench.model.comparison import Comparison

        config, prompts = self.model.config.get_text_config(decoder=True), self.prompts
        parameters = {
            "model": self.subject.model,
            "weights": "pretrained" if prompts else "random",
            "layers": config.num_hidden_layers,
            "dtype": dtype_name(self.model.dtype),
            "length": self.length,
            "prompts": len(prompts.windows) if prompts else None,
            "hidden_passkeys": sum(len(window.passkeys) for window in prompts.windows) if prompts else None,
            "method": self.method,
        }
        timed = prompts.timed if prompts else torch.randint(config.vocab_size, (self.length,))
        comparison = Comparison(self.model, timed, prompts, self.report, parameters)
        contenders.uncalibrated()["sparse"](twin(self.model))  # It refuses a model that cannot be switched.
        self.report.interrupted = True
        with suppress(KeyboardInterrupt):
            if prompts is None:
                switches = contenders.at_density(self.length, self.subject.density or _RANDOM_DENSITY, self.method)
            else:
                switches = contenders.uncalibrated()
                refusals = (ValueError,) if self.subject.density else ()  # Only calibration finds the least density.
                with comparison.attempt(*contenders.CALIBRATED, raising=refusals):
                    switches |= contenders.calibrated(self._calibrate(prompts))
            effort = Effort(min_rounds=3, repeats=self.reporting.repeats)
            comparison.run(switches, effort, is_whole=self.subject.layers is None)
            self.report.interrupted = False

    def _calibrate(self, prompts: Prompts) -> Any:
        """Saves the settings at once, so that no later failure loses them."""
        from sparsetile.integrations.transformers import calibrate

        goal = self.subject.density, self.scoring.max_error
        settings = calibrate(self.model, list(prompts.calibration), *goal, method=self.method)
        if self.scoring.save:
            try:
                settings.save(self.scoring.save, overwrite=self.reporting.overwrite)
                self.saved = True
            except (OSError, ValueError) as error:
                self.unsaved_because = str(error)
        return settings

    def problem(self) -> str:
        problems = ["interrupted" if self.report.interrupted else super().problem()]
        if self.scoring.save and not self.saved:
            problems.append(f"--save {self.scoring.save} was not written: {self.unsaved_because}")
        return "; ".join(filter(None, problems))

    def show(self) -> None:
        super().show()
        if self.saved:
            print(f"Saved the calibrated settings. Use sparse_prefill(model, settings={str(self.scoring.save)!r}).")


def _remarks(report: Report) -> list[str]:
    rows = report.measured()
    lines = [f"{row['attention']}: {row['detail']}." for row in rows if row["detail"]]
    missed = {row["attention"]: row["missed_at"] for row in rows if row.get("missed_at")}
    lines += [f"{name}: missed the passkeys at depths of {depths}." for name, depths in missed.items()]
    if any(row["weights"] == "random" for row in rows):
        lines.append(_RANDOM)
    elif any("perplexity" in row for row in rows):
        lines.append("Quality is that of the tokens after each prompt, on text that calibration did not see.")
    return lines


def _check_options(subject: Subject, scoring: Scoring) -> None:
    if subject.random_weights:
        if given := [f"--{name.replace('_', '-')}" for name, value in vars(scoring).items() if value is not None]:
            raise ValueError(f"--random-weights only times the model, so it takes no {' or '.join(given)}")
    elif scoring.text is None:
        raise ValueError("pass --text FILE to measure a language model on it, or --random-weights to time any model")
    elif subject.layers:
        raise ValueError("--layers needs --random-weights, because a part of a model has no quality to measure")
    elif Path(subject.model).expanduser().is_file():
        raise ValueError(f"{subject.model} is a file; name the model's folder, or pass --random-weights")
    if subject.density is not None and not 0 < subject.density <= 1:
        raise ValueError(f"--density must be above 0 and at most 1, got {subject.density}")
    if scoring.max_error is not None and not 0 <= scoring.max_error < math.inf:
        raise ValueError(f"--max-error must be finite and not negative, got {scoring.max_error}")
    if subject.density is not None and scoring.max_error is not None:
        raise ValueError("give --density or --max-error, not both")
    if os.environ.get("SPARSETILE_ATTENTION_PRECISION"):
        raise ValueError("unset SPARSETILE_ATTENTION_PRECISION, because each row sets its own precision")


@option_groups
def bench_model(subject: Subject, scoring: Scoring, recording: Recording) -> Benchmark:
    """What each kind of attention gains and costs in a language model, or gains in a diffusion transformer."""
    _check_options(subject, scoring)
    saved = [_SettingsFile("json", scoring.save, recording.overwrite)] if scoring.save else []
    check_outputs(outputs := [*outputs_of(recording), *saved])
    inputs = [path.resolve() for path in (scoring.text, Path(subject.model).expanduser()) if path]
    if clash := next((output for output in outputs if output.path.resolve() in inputs), None):
        raise ValueError(f"{clash} would replace a file that this command reads; choose another name")
    device, dtype = bench_device(), torch_dtype(subject.dtype) if subject.dtype else None
    counts = scoring.prompts or _PROMPTS, scoring.samples or _SAMPLES
    longest = subject.length or _LENGTHS[device.type]
    with models.as_bad_argument():
        if subject.random_weights and (entries := denoiser_entries(subject.model)):
            if subject.method:
                raise ValueError("--method is for a language model; a diffusion transformer is timed with both")
            density = subject.density or _RANDOM_DENSITY
            benchmark = bench_denoiser(entries, subject, density, dtype or torch.bfloat16, device, recording)
            return replace(benchmark, remarks=_remarks)
        if subject.size is not None:
            raise ValueError("--size is for a diffusion transformer with --random-weights")
        path, needed = scoring.text, sum(counts) * longest * CHARACTERS_PER_TOKEN
        text = read_text(path, field=scoring.field, encoding=scoring.encoding, needed=needed) if path else None
        config = models.language_config(subject.model)
        if (length := models.window_length(config, subject.length, longest)) < _SHORTEST:
            raise ValueError(f"the model takes at most {length} tokens, and sparse prefill starts at {_SHORTEST}")
        if text is None:
            prompts, model = None, models.random_model(config, subject.layers, dtype, device)
        else:
            prompts = cut(text, models.load_tokenizer(subject.model), *counts, length)
            if prompts.largest_token() >= (vocabulary := config.get_text_config(decoder=True).vocab_size):
                raise ValueError(f"the tokenizer of {subject.model} gives tokens beyond the model's {vocabulary:,}")
            model = models.load_model(subject.model, dtype).to(device)
    title = "A language model's prefill" if prompts else "Prefill with random weights"
    report = Report.empty(title, device, ["transformers"])
    return _ModelBenchmark(
        [],
        report,
        recording,
        remarks=_remarks,
        model=model,
        length=length,
        method=(subject.method or Method.pooled).value,
        prompts=prompts,
        subject=subject,
        scoring=scoring,
    )
