"""`sparsetile prune`. All that can be refused is refused before the long work starts."""

import math
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor

from sparsetile.bench.results import best_device, one_line
from sparsetile.checkpoints.api import save_sparse
from sparsetile.checkpoints.native import check_output
from sparsetile.cli.models import as_bad_argument, load_model, load_tokenizer, window_length
from sparsetile.cli.options import Half, listed, option_groups, parse_list
from sparsetile.pruning.api import choose_layers, sparsify
from sparsetile.pruning.perplexity import CHARACTERS_PER_TOKEN, perplexity, token_windows, tokenise, without_passages
from sparsetile.pruning.text import read_text
from sparsetile.runtime.files import spare_name
from sparsetile.runtime.progress import progress

_DTYPES = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.int8, "fp8": torch.float8_e4m3fn}
_LENGTH = 2048
_HELD_OUT = 0.1
# The shortest shared passage, in tokens, that is left out of calibration. One text repeats its own phrases.
_SHARED_WITH_EVAL_TEXT, _SHARED_WITH_ITSELF = 13, 64

Method = StrEnum("Method", ["magnitude", "wanda", "sparsegpt"])
Byte = StrEnum("Byte", ["int8", "fp8"])


@dataclass
class Pruning:
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder, or a name on the Hugging Face Hub.")]
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The folder to create.")]
    method: Annotated[Method, typer.Option(help="From the quickest to the most accurate.")] = Method.sparsegpt
    skip: Annotated[str | None, listed("Modules to leave dense, such as down_proj,layers.0.")] = None
    dtype: Annotated[Half | None, typer.Option(help="By default the model's own, or bf16 for float32.")] = None
    quantize: Annotated[Byte | None, typer.Option(help="Store the pruned weights in 8 bits.")] = None
    device: Annotated[str | None, typer.Option(help="Such as cpu or cuda:1. By default, a GPU if there is one.")] = None
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier result in OUT.")] = False


@dataclass
class Texts:
    text: Annotated[Path | None, typer.Option(help="Calibration text: plain, JSON Lines or JSON.")] = None
    eval_text: Annotated[
        Path | None, typer.Option(help="Text for perplexity. By default, the last tenth of --text is held out.")
    ] = None
    field: Annotated[str | None, typer.Option(help="The field of each JSON record that holds its text.")] = None
    encoding: Annotated[
        str | None, typer.Option(help="Such as cp1252, for a file without a byte order mark. By default UTF-8.")
    ] = None
    length: Annotated[
        int | None, typer.Option(min=2, help="Tokens in a window. By default 2048, or the model's limit.")
    ] = None
    samples: Annotated[int, typer.Option(min=1, help="The most windows to calibrate on.")] = 128
    eval_samples: Annotated[int, typer.Option(min=1, help="The most windows to measure perplexity on.")] = 32


def _device(name: str | None) -> torch.device:
    try:
        return (
            best_device() if name is None else torch.ones(1, device=name).add(1).cpu().new_empty(0, device=name).device
        )
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"--device {name} cannot be used: {one_line(error)}") from None


def _read_texts(texts: Texts, method: Method) -> tuple[str | None, str | None]:
    """The text to calibrate on and the text to measure on."""
    needed = max(texts.samples, texts.eval_samples) * (texts.length or _LENGTH) * CHARACTERS_PER_TOKEN
    text, held_out = (
        None if path is None else read_text(path, field=texts.field, encoding=texts.encoding, needed=needed)
        for path in (texts.text, texts.eval_text)
    )
    if text is None and method != Method.magnitude:
        raise ValueError(f"--method {method} needs calibration text: pass --text FILE, or use --method magnitude")
    if text is not None and held_out is None:
        cut = round(len(text) * (1 - _HELD_OUT))
        text, held_out = text[:cut], text[cut:]
    elif text is not None and text == held_out and method != Method.magnitude:
        raise ValueError(
            "--eval-text is the calibration text, which flatters the result; leave it out to hold some out"
        )
    return None if method == Method.magnitude else text, held_out


def _load(source: str, dtype: torch.dtype | None, needs_tokenizer: bool) -> tuple[Any, Any]:
    model = load_model(source, dtype)
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise ValueError(f"{type(model).__name__} is not a causal language model; prune it with sparsetile.sparsify")
    try:
        return model, load_tokenizer(source)
    except ValueError:
        if needs_tokenizer:
            raise
    print("The model has no tokenizer that loads, so none is saved.")
    return model, None


def _windows(tokens: Tensor, purpose: str, tokenizer: Any, count: int, length: int) -> Tensor:
    windows = token_windows(tokens, tokenizer, count, length)
    if not len(windows):
        raise ValueError(
            f"the text for {purpose} has {len(tokens)} tokens, too few for a window of {length} tokens; "
            "give more text or a smaller --length"
        )
    fewer = f" (the text is too short for {count})" if len(windows) < count else ""
    print(f"Text for {purpose}: {len(windows)} windows of {length} tokens{fewer}", flush=True)
    return windows


def _calibration_windows(text: str, evaluation: Tensor, texts: Texts, tokenizer: Any) -> Tensor:
    """Calibrating on what perplexity is measured on would flatter the result."""
    length = evaluation.shape[1]
    tokens = tokenise(text, tokenizer, texts.samples, length)
    own = without_passages(tokens, evaluation, _SHARED_WITH_EVAL_TEXT if texts.eval_text else _SHARED_WITH_ITSELF)
    if shared := len(tokens) - len(own):
        if len(own) < length:
            raise ValueError(
                "the text for perplexity repeats nearly all of the calibration text, which flatters the result; "
                "give other text"
            )
        print(f"Left out of calibration: {shared:,} tokens in passages that the text for perplexity has too")
    return _windows(own, "calibration", tokenizer, texts.samples, length)


def _measure(model: Any, windows: Tensor, when: str) -> float:
    with progress(len(windows)) as starting:
        value = perplexity(model, windows, lambda: starting(f"perplexity {when}"))
    if not math.isfinite(value):
        raise ValueError(f"the perplexity {when} pruning is {value}, so nothing was saved; in fp16, try --dtype bf16")
    return value


def _save(model: Any, tokenizer: Any, out: Path, overwrite: bool) -> None:
    try:
        check_output(out, overwrite, "--overwrite")
    except FileExistsError as error:  # It appeared during the run, which may have taken hours.
        spare = spare_name(out)
        save_sparse(model, spare, tokenizer=tokenizer)
        raise ValueError(f"{error}. The result is in {spare}") from None
    save_sparse(model, out, tokenizer=tokenizer, overwrite=overwrite)
    size = sum(file.stat().st_size for file in out.iterdir())
    print(f"Saved {out} ({size / 1e6:,.1f} MB). Open it with sparsetile.load_sparse({str(out)!r}).")


@option_groups
def prune(pruning: Pruning, texts: Texts) -> None:
    """Prune a causal language model to 2:4, and print its perplexity before and after."""
    out, device = pruning.out.expanduser(), _device(pruning.device)
    skip = parse_list("--skip", pruning.skip, str, bool, "names of modules")
    with as_bad_argument():
        check_output(out, pruning.overwrite, "--overwrite")
        text, held_out = _read_texts(texts, pruning.method)
        model, tokenizer = _load(pruning.model, _DTYPES[pruning.dtype], needs_tokenizer=held_out is not None)
    choose_layers(model, skip)
    length = window_length(model.config, texts.length, _LENGTH)
    # Any tokens show which layers the model calls, and so which of them can be swapped.
    evaluation, calibration = None, torch.arange(min(length, 8))[None]
    if held_out is not None:
        tokens = tokenise(held_out, tokenizer, texts.eval_samples, length)
        evaluation = _windows(tokens, "perplexity", tokenizer, texts.eval_samples, length)
        if text is not None:
            calibration = _calibration_windows(text, evaluation, texts, tokenizer)

    model.to(device)
    if evaluation is not None:
        before = _measure(model, evaluation, "before")
        print(f"Perplexity before: {before:.2f}", flush=True)
    batches = calibration.split(max(1, _LENGTH // length))
    report = sparsify(model, pruning.method.value, calibration=batches, skip=skip, quantize=_DTYPES[pruning.quantize])
    print(report, flush=True)
    if evaluation is None:
        print("Perplexity was not measured: that needs --text or --eval-text.")
    else:
        after = _measure(model, evaluation, "after")
        print(f"Perplexity after: {after:.2f} ({after / before:.2f} times as high)", flush=True)
    with as_bad_argument():
        _save(model, tokenizer, out, pruning.overwrite)
