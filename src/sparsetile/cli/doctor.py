"""`sparsetile doctor`: what works here, and how to mend what does not."""

import os
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Literal, NamedTuple

import torch
from rich.table import Table
from rich.text import Text

import sparsetile
from sparsetile.bench.attention.cases import Case, make_problem
from sparsetile.bench.attention.jobs import Checker, attention
from sparsetile.bench.attention.peers import DISTRIBUTIONS
from sparsetile.bench.results import best_device, describe_environment, installed_versions, one_line
from sparsetile.cli.terminal import complain, console
from sparsetile.runtime import backends, cache, compiler

Verdict = Literal["ok", "missing", "broken"]
_STYLES = {"ok": "green", "missing": "yellow", "broken": "bold red"}


class Finding(NamedTuple):
    subject: str
    verdict: Verdict
    detail: str


def _gpu(device: torch.device) -> Finding:
    if torch.version.hip:
        return Finding("GPU", "missing", "this PyTorch is built for ROCm, and sparsetile's kernels need an NVIDIA GPU")
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        return Finding("GPU", "ok", f"{gpu.name}, sm{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB")
    if torch.version.cuda is None:
        return Finding("GPU", "missing", "this PyTorch has no CUDA; for a GPU, install a CUDA build of it")
    advice = f"check that nvidia-smi lists one, with a driver for CUDA {torch.version.cuda}"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        advice += f", and that CUDA_VISIBLE_DEVICES={visible!r} does not hide it"
    return Finding("GPU", "missing", f"PyTorch sees no CUDA GPU; {advice}")


def _interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _obstacle(backend: str, device: torch.device) -> str | None:
    """What this machine lacks for a back end."""
    nvidia = device.type == "cuda" and not torch.version.hip  # ROCm gives AMD's GPUs a capability too, such as (9, 0).
    capability = torch.cuda.get_device_capability(device) if nvidia else (0, 0)
    if backend == "hopper":
        return compiler.unavailable() if capability == (9, 0) else "needs an H100 or H200 (sm90)"
    if backend == "portable" and find_spec("triton") is None:
        return "needs Triton, which a CUDA build of PyTorch for Linux brings"
    if backend == "portable" and capability < (8, 0) and not (device.type == "cpu" and _interpreted()):
        return "needs an NVIDIA GPU of sm80 or later"
    return None


def _try_backend(backend: str, device: torch.device) -> Finding:
    subject = f"{backend} back end"
    if obstacle := _obstacle(backend, device):
        return Finding(subject, "missing", obstacle)
    try:
        problem = make_problem(Case(1, 256, 1, 64, torch.float16, causal=True, sparsity=0.5), device)
        with sparsetile.use_backend(backend):
            Checker(problem).ours(attention)
    except Exception as error:
        advice = "" if backend == "torch" else "; SPARSETILE_BACKEND can force one that works"
        return Finding(subject, "broken", one_line(error) + advice)
    return Finding(subject, "ok", f"ran a small block-sparse call on {device} and matched the reference")


def _settings() -> Iterator[Finding]:
    if chosen := [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith("SPARSETILE_")]:
        try:
            backends.forced_backend()
        except ValueError as error:
            yield Finding("settings", "broken", str(error))
        else:
            yield Finding("settings", "ok", ", ".join(chosen))


def _listed(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items() if name != "device")


def _extras() -> Iterator[Finding]:
    for package, use in (("matplotlib", "--plot and bench all"), ("openpyxl", "--xlsx")):
        if find_spec(package):
            yield Finding(package, "ok", f"for bench {use}")
        else:
            yield Finding(package, "missing", f"needed only for bench {use}: pip install {package}")
    if peers := installed_versions(*DISTRIBUTIONS):
        yield Finding("peers", "ok", _listed(peers))


def examine() -> Iterator[Finding]:
    device = best_device()
    yield Finding("versions", "ok", _listed(describe_environment(device) | installed_versions("cuda-bindings")))
    yield _gpu(device)
    lack = compiler.unavailable()
    yield Finding("compiler", "missing", lack) if lack else Finding("compiler", "ok", f"NVRTC {compiler.version()}")
    yield from (_try_backend(backend, device) for backend in backends.NAMES)
    yield Finding("cache", "ok" if cache.writable_directory() else "missing", cache.describe())
    yield from _settings()
    yield from _extras()


def _conclusion(findings: list[Finding], device: torch.device) -> str:
    """What a call will run on. It takes the first back end that this machine has, even a broken one."""
    verdicts = {finding.subject: finding.verdict for finding in findings}
    if verdicts.get("settings") == "broken":
        return "No call will run until the settings are mended."
    present = [name for name in backends.NAMES if verdicts[f"{name} back end"] != "missing"]
    name = backends.forced_backend() or (present[0] if device.type == "cuda" else "torch")
    if (verdict := verdicts[f"{name} back end"]) != "ok":
        return f"Calls will fail, because they go to the {name} back end, which is {verdict}."
    place = "GPU" if device.type == "cuda" else "CPU"
    if name == "torch":
        return f"Everything will run on the {place}, on the torch back end: it is a fallback, right but not fast."
    return f"Calls will run on the {place}, on the {name} back end wherever it supports them."


def run_doctor() -> int:
    """Something that is missing is no failure. Something that should work here and does not, is."""
    findings = list(examine())
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for finding in findings:
        table.add_row(Text(finding.subject), Text(finding.verdict, _STYLES[finding.verdict]), Text(finding.detail))
    console().print(table)
    console().print(f"\n{_conclusion(findings, best_device())}", style="bold", soft_wrap=True)
    if broken := [finding.subject for finding in findings if finding.verdict == "broken"]:
        complain("broken: " + ", ".join(broken))
    return 1 if broken else 0
