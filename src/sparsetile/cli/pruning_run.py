"""What `sparsetile prune` does. All that can be refused is refused before the long work starts."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsetile.bench.environment import best_device
from sparsetile.bench.errors import one_line
from sparsetile.checkpoints import pretrained
from sparsetile.checkpoints.api import loading, save_sparse
from sparsetile.checkpoints.contents import read_contents
from sparsetile.checkpoints.files import require
from sparsetile.checkpoints.output import check_output
from sparsetile.cli.options import parse_list
from sparsetile.cli.prune import Method, Pruning, Texts
from sparsetile.pruning.api import choose_layers, sparsify
from sparsetile.pruning.layers import HALVES
from sparsetile.pruning.perplexity import perplexity, token_windows
from sparsetile.pruning.text import read_text
from sparsetile.runtime.files import spare_name
from sparsetile.runtime.progress import progress

_DTYPES = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.int8, "fp8": torch.float8_e4m3fn}
_LENGTH = 2048
_HELD_OUT = 0.1


@contextmanager
def _as_bad_argument() -> Iterator[None]:
    try:
        yield
    except (OSError, ImportError) as error:
        raise ValueError(str(error)) from error


def _device(name: str | None) -> torch.device:
    try:
        return (
            best_device() if name is None else torch.ones(1, device=name).add(1).cpu().new_empty(0, device=name).device
        )
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"--device {name} cannot be used: {one_line(error)}") from None


def _read_texts(texts: Texts, method: Method) -> tuple[str | None, str | None]:
    """The text to calibrate on and the text to measure on, which do not overlap."""
    text, held_out = (
        None if path is None else read_text(path, field=texts.field, encoding=texts.encoding)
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
    transformers = require("transformers")
    transformers.logging.disable_progress_bar()
    path = pretrained.locate(source)
    with loading(source):
        if not (path / "config.json").is_file():
            raise ValueError("MODEL must be a transformers folder, with a config.json")
        contents = read_contents(path, dtype)
        if contents.layers:
            raise ValueError("it is already compressed; sparsetile.load_sparse opens it")
        if contents.main_dtype() not in HALVES:
            print("The model is float32, and is converted to bfloat16.")
            contents.dtype = torch.bfloat16
        model: Any = pretrained.build(path, contents)
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise ValueError(f"{type(model).__name__} is not a causal language model; prune it with sparsetile.sparsify")
    try:
        local = path if Path(source).expanduser().exists() else source
        tokenizer = transformers.AutoTokenizer.from_pretrained(local, trust_remote_code=False)
        if not tokenizer("Some text", add_special_tokens=False)["input_ids"]:
            raise ValueError("its vocabulary is empty")
    except Exception as error:  # Each tokenizer fails in its own way.
        if needs_tokenizer:
            raise ValueError(f"{source} has no tokenizer that loads: {one_line(error)}") from error
        print("The model has no tokenizer that loads, so none is saved.")
        tokenizer = None
    return model, tokenizer


def _window_length(model: Any, asked: int | None) -> int:
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or math.inf
    if asked is not None and asked > limit:
        raise ValueError(f"--length is {asked}, and the model takes at most {limit} tokens")
    return asked or int(min(_LENGTH, limit))


def _windows(text: str | None, purpose: str, tokenizer: Any, count: int, length: int) -> Tensor | None:
    if text is None:
        return None
    windows = token_windows(text, tokenizer, count, length)
    if not len(windows):
        raise ValueError(
            f"the text for {purpose} has {len(text)} characters, too few for a window of {length} tokens; "
            "give more text or a smaller --length"
        )
    fewer = f" (the text is too short for {count})" if len(windows) < count else ""
    print(f"Text for {purpose}: {len(windows)} windows of {length} tokens{fewer}", flush=True)
    return windows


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


def run_prune(pruning: Pruning, texts: Texts) -> None:
    out, device = pruning.out.expanduser(), _device(pruning.device)
    skip = parse_list("--skip", pruning.skip, str, bool, "names of modules")
    with _as_bad_argument():
        check_output(out, pruning.overwrite, "--overwrite")
        text, held_out = _read_texts(texts, pruning.method)
        model, tokenizer = _load(pruning.model, _DTYPES[pruning.dtype], needs_tokenizer=held_out is not None)
    choose_layers(model, skip)
    length = _window_length(model, texts.length)
    calibration = _windows(text, "calibration", tokenizer, texts.samples, length)
    evaluation = _windows(held_out, "perplexity", tokenizer, texts.eval_samples, length)

    model.to(device)
    if evaluation is not None:
        before = _measure(model, evaluation, "before")
        print(f"Perplexity before: {before:.2f}", flush=True)
    if calibration is None:  # Any tokens show which layers the model calls, and so which of them can be swapped.
        calibration = torch.arange(min(length, 8))[None]
    batches = calibration.split(max(1, _LENGTH // length))
    report = sparsify(model, pruning.method.value, calibration=batches, skip=skip, quantize=_DTYPES[pruning.quantize])
    print(report, flush=True)
    if evaluation is None:
        print("Perplexity was not measured: that needs --text or --eval-text.")
    else:
        after = _measure(model, evaluation, "after")
        print(f"Perplexity after: {after:.2f} ({after / before:.2f} times as high)", flush=True)
    with _as_bad_argument():
        _save(model, tokenizer, out, pruning.overwrite)
