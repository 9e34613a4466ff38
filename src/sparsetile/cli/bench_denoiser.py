"""`sparsetile bench model --random-weights`, for a diffusion transformer."""

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sparsetile.bench.limits import dtype_name
from sparsetile.bench.model import denoisers
from sparsetile.bench.results import Record, Report, one_line
from sparsetile.bench.timing import Effort
from sparsetile.checkpoints.files import loading, read_json, require
from sparsetile.cli import models
from sparsetile.cli.benchmarking import Benchmark
from sparsetile.cli.options import Recording, parse_shapes

_VIDEOS = {"cuda": "81x480x832", "cpu": "17x256x512"}
_IMAGES = {"cuda": "1024x1024", "cpu": "512x512"}
_TRANSFORMER = "transformer/config.json"


@dataclass(kw_only=True)
class _DenoiserBenchmark(Benchmark):
    """Its rows race each other, so it has no jobs for the runner."""

    model: Any
    inputs: dict[str, Any]
    density: float
    parameters: Record

    def run(self) -> None:
        from sparsetile.bench.model.denoising import compare, switches

        effort = Effort(min_rounds=3, repeats=self.reporting.repeats)
        self.report.interrupted = True
        with suppress(KeyboardInterrupt):
            rows = compare(self.model, self.inputs, switches(self.parameters["tokens"], self.density), effort)
            self.report.rows += [{**self.parameters, "attention": name, **row} for name, row in rows.items()]
            self.report.interrupted = False

    def problem(self) -> str:
        return "interrupted" if self.report.interrupted else super().problem()


def denoiser_entries(source: str) -> dict[str, Any] | None:
    """The configuration of a diffusers model or of a pipeline's transformer, or None if it is not diffusers'."""
    file = models.config_file(source)
    with loading(source):
        entries = read_json(file)
        if "_class_name" not in entries:
            return None
        if "transformer" in entries:
            entries = read_json(file.parent / _TRANSFORMER if Path(source).expanduser().exists() else _fetch(source))
    if (name := str(entries.get("_class_name"))) not in denoisers.FAMILIES:
        raise ValueError(f"{source} is diffusers' {name}; the transformers to time are {', '.join(denoisers.FAMILIES)}")
    return entries


def _fetch(source: str) -> Path:
    try:
        return Path(require("huggingface_hub").hf_hub_download(source, _TRANSFORMER))
    except Exception as error:  # The client's errors share no base across its versions.
        raise ValueError(f"{_TRANSFORMER} did not download: {one_line(error)}") from error


def _size(text: str | None, is_video: bool, device: torch.device) -> tuple[str, denoisers.Size]:
    dimensions = ("FRAMES", "HEIGHT", "WIDTH")[not is_video :]
    default = (_VIDEOS if is_video else _IMAGES)[device.type]
    sizes, *others = parse_shapes("--size", default if text is None else text, *dimensions)
    if others:
        raise ValueError(f"--size takes one {'x'.join(dimensions)}, got {text!r}")
    return "x".join(map(str, sizes)), (sizes[0] if is_video else 1, sizes[-2], sizes[-1])


def bench_denoiser(
    entries: dict[str, Any],
    subject: Any,
    density: float,
    dtype: torch.dtype,
    device: torch.device,
    recording: Recording,
) -> Benchmark:
    """`subject` holds the command's options. Whatever can be refused is refused before there are weights."""
    if subject.length:
        raise ValueError("--length is for a language model; a diffusion transformer takes --size")
    kind = getattr(require("diffusers"), entries["_class_name"])
    name, size = _size(subject.size, denoisers.FAMILIES[kind.__name__].is_video, device)
    try:
        config = denoisers.first_layers(kind, entries, subject.layers)
        grid = denoisers.grid_of(denoisers.random_denoiser(kind, config, dtype, torch.device("meta")), size)
    except Exception as error:  # A bad value can raise anything at all.
        cause = str(error) if isinstance(error, ValueError) else one_line(error)
        raise ValueError(f"cannot build {subject.model}: {cause}") from error
    if unknown := [entry for entry in entries if entry not in config and not entry.startswith("_")]:
        print(f"{kind.__name__} does not take these entries, and diffusers ignores them too: {', '.join(unknown)}.")
    model = denoisers.random_denoiser(kind, config, dtype, device)
    parameters = {
        "model": subject.model,
        "weights": "random",
        "layers": config["num_layers"] + config.get("num_single_layers", 0),
        "dtype": dtype_name(dtype),
        "size": name,
        "tokens": math.prod(grid),
    }
    report = Report.empty("A denoising step with random weights", device, ["diffusers"])
    inputs = denoisers.random_inputs(model, grid, dtype, device)
    return _DenoiserBenchmark([], report, recording, model=model, inputs=inputs, density=density, parameters=parameters)
