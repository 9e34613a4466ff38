"""`sparsetile bench all`. Its sections are command lines of the other benchmarks."""

import gc
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import typer

from sparsetile.bench.files import Output, check_outputs
from sparsetile.bench.results import Section, Survey, describe_machine, one_line
from sparsetile.bench.serving.batches import TITLES
from sparsetile.cli.benchmarking import Benchmark, bench_device, exit_status, write
from sparsetile.cli.options import listed, parse_choices
from sparsetile.cli.terminal import signals_held

_NOT_RUN = "not run"


class Recipe(NamedTuple):
    title: str
    lines: Sequence[str]  # Their cases share one table.
    cpu_lines: Sequence[str] = ()  # in their place on a CPU


def _in_8_bits(flag: str, *lines: str) -> list[str]:
    return [f"{line} {flag} {dtype}" for line in lines for dtype in ("int8", "fp8")]


def _both_passes(command: str, title: str) -> dict[str, Recipe]:
    forward, backward = Recipe(f"{title}, forward", [command]), Recipe(f"{title}, backward", [f"{command} --backward"])
    return {command: forward, f"{command}-backward": backward}


def _error_lines(shape: str, long_shape: str) -> list[str]:
    shapes = {"normal": shape, "outlier-keys": shape, "offset-values": long_shape}
    return [f"attention --precision int8 --no-causal --inputs {inputs} {flags}" for inputs, flags in shapes.items()]


RECIPES = {
    **_both_passes("block-sparse", "Block-sparse attention"),
    "video": Recipe("Block-sparse attention for video, forward", ["block-sparse --suite video"]),
    "video-backward": Recipe("Block-sparse attention for video, backward", ["block-sparse --suite video --backward"]),
    **_both_passes("attention", "Dense attention"),
    **_both_passes("masks", "Masks that cut through blocks"),
    **_both_passes("wide-heads", "Wide heads"),
    **_both_passes("bias", "Bias and key padding"),
    **_both_passes("long-masks", "A long mask as one sequence"),
    "layers": Recipe("Whole layers", ["layers"]),
    "int8": Recipe("Dense attention in 8 bits", ["attention --precision int8"]),
    "int8-video": Recipe("Block-sparse attention for video in 8 bits", ["block-sparse --suite video --precision int8"]),
    "int8-block-sparse": Recipe("Block-sparse attention in 8 bits", ["block-sparse --precision int8"]),
    "int8-errors": Recipe(
        "The error of 8-bit attention",
        _error_lines("--head-dim 128 --lengths 4096", "--head-dim 128 --lengths 131072 --heads 2"),
        _error_lines("--lengths 512", "--lengths 1024"),
    ),
    "decode": Recipe("Decoding one token", ["decode"]),
    **{f"decode-{suite}": Recipe(title, [f"decode --suite {suite}"]) for suite, title in TITLES.items()},
    "select-blocks": Recipe("Block selection", ["select-blocks"]),
    "softmax": Recipe("Softmax", ["softmax"]),
    "moe-smoothquant": Recipe(
        "MoE smooth-quant",
        _in_8_bits(
            "--output-dtype", "moe-smoothquant", "moe-smoothquant --tokens 16384 --hidden 7168 --experts 256 --topk 8"
        ),
        _in_8_bits(
            "--output-dtype",
            "moe-smoothquant --tokens 104 --hidden 1024",
            "moe-smoothquant --tokens 128 --hidden 1792 --experts 256 --topk 8",
        ),
    ),
    "moe": Recipe(
        "8-bit MoE layer",
        [*_in_8_bits("--dtype", "moe"), "moe --tokens 4096 --skew 1 --dtype fp8"],
        _in_8_bits("--dtype", "moe --tokens 16,128 --hidden 512 --intermediate 192 --experts 8 --topk 2"),
    ),
    "sparse-gemm": Recipe("2:4 sparse GEMM", ["sparse-gemm"]),
    "host": Recipe("What an eager call costs the host", ["host"]),
    "sweep": Recipe("Block-sparse attention through the drop-in, by sparsity", ["block-sparse --sweep"]),
}


def _default_names() -> list[str]:
    names = [name for name in RECIPES if name != "sweep"]
    if not find_spec("transformers"):
        print("The section layers is left out, because it needs transformers.", file=sys.stderr)
        names.remove("layers")
    return names


def _sections(names: Sequence[str], device: torch.device, flags: str) -> list[Section]:
    sections = []
    for name in names:
        title, lines, cpu_lines = RECIPES[name]
        chosen = lines if device.type == "cuda" else cpu_lines or lines
        sections.append(Section(name, title, [f"sparsetile bench {line}{flags}" for line in chosen], problem=_NOT_RUN))
    return sections


def _parse(bench: Any, command_line: str) -> Benchmark:
    """What a command line would run. `bench` is the context of the group of commands."""
    _, _, name, *arguments = command_line.split()
    command = bench.command.get_command(bench, name)
    with command.make_context(name, arguments, parent=bench) as context:
        return command.invoke(context)


def _fill(section: Section, bench: Any) -> Benchmark | None:
    """Run a section. Whatever goes wrong ends this section alone."""
    try:
        gc.collect()
        torch.cuda.empty_cache()
        first, *others = (_parse(bench, line) for line in section.commands)
        benchmark = replace(first, jobs=[job for part in (first, *others) for job in part.jobs])
        section.report = benchmark.report
        benchmark.run()
        section.problem, section.remarks = benchmark.problem(), benchmark.remarks(benchmark.report)
    except Exception as error:
        section.problem = f"failed: {one_line(error)}"
        return None
    return replace(benchmark, jobs=())  # The jobs hold their tensors.


def _keep(output: Output, survey: Survey) -> Output:
    """Write what there is so far, in case the process is killed. A failure is left for the last write to report."""
    if not survey.has_rows() or output.obstacle() or write([output], survey):
        return output
    return replace(output, overwrite=True)  # The file is now this run's own.


def _run(survey: Survey, outputs: list[Output], bench: Any) -> bool:
    """Fill the sections in turn, and say whether Ctrl-C or another signal ended the run."""
    for number, section in enumerate(survey.sections, 1):
        try:
            section.problem = "interrupted"  # until it has ended
            print(f"Section {number} of {len(survey.sections)}: {section.name}", file=sys.stderr, flush=True)
            benchmark = _fill(section, bench)
            with signals_held():
                outputs[:] = [_keep(output, survey) for output in outputs]
            if benchmark:
                benchmark.show()
                print(flush=True)
        except KeyboardInterrupt:
            return True
        if section.report and section.report.interrupted:
            return True
    return False


def bench_all(
    context: typer.Context,
    sections: Annotated[str | None, listed(f"Any of {', '.join(RECIPES)}. By default, all but the sweep.")] = None,
    sweep: Annotated[bool, typer.Option("--sweep", help="Add the sweep, which is long.")] = False,
    no_peers: Annotated[bool, typer.Option("--no-peers", help="Time sparsetile alone.")] = False,
    repeats: Annotated[int | None, typer.Option(min=1, help="Timed calls of each contender.")] = None,
    html: Annotated[Path, typer.Option(help="The report to write.")] = Path("sparsetile-report.html"),
    json: Annotated[Path | None, typer.Option(help="Also write every figure and version as JSON.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace output files that exist.")] = False,
) -> None:
    """Every benchmark, as one HTML report."""
    names = parse_choices("--sections", sections, RECIPES) or _default_names()
    names += ["sweep"] if sweep and "sweep" not in names else []
    device = bench_device()
    outputs = [Output(kind, path, overwrite) for kind, path in (("html", html), ("json", json)) if path is not None]
    check_outputs(outputs)
    flags = (" --peers none" if no_peers else "") + (f" --repeats {repeats}" if repeats else "")
    survey = Survey(describe_machine(device), _sections(names, device, flags))

    interrupted = _run(survey, outputs, context.parent)
    problems = [f"{s.name}: {s.problem}" for s in survey.sections if s.problem not in ("", _NOT_RUN)]
    if not interrupted or survey.has_rows():
        with signals_held():
            failures = [write([output], survey) for output in outputs]
        for output, unwritten in zip(outputs, failures, strict=True):
            problems += unwritten
            if not unwritten:
                print(f"Wrote {output.path}")
    raise typer.Exit(exit_status(problems, interrupted))
