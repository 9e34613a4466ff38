"""`sparsetile bench`. Each command turns its options into a `Benchmark`."""

import itertools
import math
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from importlib.util import find_spec
from typing import Annotated, Any

import torch
import typer

from sparsetile.bench import host, layers, moe, selection, softmax, sparse_gemm
from sparsetile.bench.attention import peers as attention_peers
from sparsetile.bench.attention import peers8
from sparsetile.bench.attention.cases import BIASES, SUITES, build_cases
from sparsetile.bench.attention.jobs import make_jobs
from sparsetile.bench.attention.pairs import MASKS
from sparsetile.bench.results import Report
from sparsetile.bench.serving import batches
from sparsetile.bench.serving import jobs as serving
from sparsetile.bench.timing import Effort
from sparsetile.cli.bench_all import bench_all
from sparsetile.cli.bench_model import bench_model
from sparsetile.cli.benchmarking import Benchmark, bench_device, carry_out
from sparsetile.cli.options import (
    Dtype,
    Reporting,
    listed,
    option_groups,
    parse_choices,
    parse_list,
    parse_shapes,
    parse_sizes,
    torch_dtype,
)
from sparsetile.ops.attention.arguments import is_block_size

_SWEEP_EFFORT = Effort(budget_ms=25.0, min_rounds=1)  # A row is a mean over masks, each of which is a round of its own.
_SMOOTHQUANT_REPEATS = 20


def _finish(benchmark: Benchmark | None) -> None:
    if benchmark:
        raise typer.Exit(carry_out(benchmark))


bench = typer.Typer(rich_markup_mode=None)


@bench.callback(invoke_without_command=True, result_callback=_finish)
def _group(context: typer.Context) -> None:
    """Race a kernel against its peers."""
    if context.invoked_subcommand is None:
        print(context.get_help())


bench.command("all")(bench_all)


class Precision(StrEnum):
    ieee = "ieee"
    tf32 = "tf32"
    fp16 = "fp16"
    bf16 = "bf16"
    int8 = "int8"


class Inputs(StrEnum):
    normal = "normal"
    outlier_keys = "outlier-keys"
    offset_values = "offset-values"


class SparseSuite(StrEnum):
    core = "core"
    video = "video"


@dataclass
class Sizes:
    lengths: Annotated[str | None, listed("Tokens in each sequence, such as 4096,16384.")] = None
    batch: Annotated[int | None, typer.Option(min=1, help="Sequences in a call.")] = None
    heads: Annotated[int | None, typer.Option(min=1, help="Query heads.")] = None
    kv_heads: Annotated[int | None, typer.Option(min=1, help="Key and value heads.")] = None
    head_dim: Annotated[str | None, listed("Channels in a head, such as 64,128.")] = None
    dtype: Annotated[Dtype | None, typer.Option(help="The type of q, k and v.")] = None

    def keywords(self) -> dict[str, Any]:
        return {
            "lengths": parse_sizes("--lengths", self.lengths),
            "head_dims": parse_list("--head-dim", self.head_dim, int, lambda n: 0 < n <= 256, "integers from 1 to 256"),
            "batch": self.batch,
            "heads": self.heads,
            "kv_heads": self.kv_heads,
            "dtype": self.dtype and torch_dtype(self.dtype),
        }


@dataclass
class Shape(Sizes):
    precision: Annotated[Precision | None, typer.Option(help="The operand type of our two GEMMs.")] = None

    def keywords(self) -> dict[str, Any]:
        return super().keywords() | {"precision": self.precision and self.precision.value}


@dataclass
class Values:
    inputs: Annotated[Inputs | None, typer.Option(help="With --precision int8: what q, k and v hold.")] = None


@dataclass
class Passes:
    backward: Annotated[bool, typer.Option("--backward", help="Time the backward pass.")] = False
    forward_backward: Annotated[bool, typer.Option("--forward-backward", help="Time both passes together.")] = False
    deterministic: Annotated[
        bool, typer.Option("--deterministic", help="Also race our deterministic backward pass. Implies --backward.")
    ] = False

    def keywords(self) -> dict[str, Any]:
        if self.backward and self.forward_backward:
            raise ValueError("choose one of --backward and --forward-backward")
        alone = "backward" if self.backward or self.deterministic else "forward"
        return {"passes": "forward+backward" if self.forward_backward else alone}

    def variants(self) -> list[str]:
        return ["deterministic"] if self.deterministic else []


@dataclass
class Training(Passes):
    causal: Annotated[bool | None, typer.Option("--causal/--no-causal", help="Hide later keys.")] = None
    dropout: Annotated[float, typer.Option(help="The probability of dropping a weight.")] = 0.0

    def keywords(self) -> dict[str, Any]:
        if not 0 <= self.dropout < 1:
            raise ValueError(f"--dropout must be at least 0 and below 1, got {self.dropout}")
        return super().keywords() | {"causal": self.causal, "dropout": self.dropout}


def _parse_block_sizes(text: str | None) -> list[int]:
    return parse_list("--block-size", text, int, is_block_size, "16, 32 or multiples of 64")


@dataclass
class Masks:
    suite: Annotated[SparseSuite | None, typer.Option(help="The cases to run. By default, core.")] = None
    sweep: Annotated[bool, typer.Option("--sweep", help="The full grid, in place of a suite.")] = False
    sparsities: Annotated[str | None, listed("Shares of the visible blocks to skip, such as 0.5,0.9.")] = None
    block_size: Annotated[str | None, listed("Tokens on a block's side, such as 64,128.")] = None
    drop_in: Annotated[
        bool, typer.Option("--drop-in", help="Also race the varlen drop-in, which builds its mask in every call.")
    ] = False

    def suite_name(self) -> str:
        if self.sweep and self.suite:
            raise ValueError(f"--sweep contradicts --suite {self.suite}")
        if self.sweep and self.drop_in:
            raise ValueError("the sweep already goes through the drop-in; use --drop-in without --sweep")
        return "sweep" if self.sweep else (self.suite or SparseSuite.core).value

    def keywords(self) -> dict[str, Any]:
        shares = "numbers of at least 0 and below 1"
        return {
            "sparsities": parse_list("--sparsities", self.sparsities, float, lambda s: 0 <= s < 1, shares),
            "blocks": _parse_block_sizes(self.block_size),
        }


def _attention_report(
    suite: str, device: torch.device, reporting: Reporting, in_8_bits: bool = False
) -> tuple[Report, list[attention_peers.Peer]]:
    """An empty report for a suite, and the attention peers that are here to race in it."""
    chosen = SUITES[suite]
    sparse = chosen.sparsities is not None
    rivals = peers8 if in_8_bits else attention_peers
    if chosen.peers:
        known = list(dict.fromkeys(chosen.peers + chosen.cpu_peers))
        families = reporting.families(known, chosen.peers if device.type == "cuda" else chosen.cpu_peers)
    else:
        families = reporting.families(rivals.FAMILIES, rivals.default_families(device, sparse))
    peers, absent = rivals.find_peers(families, device, sparse)
    title = chosen.title + (" in 8 bits" if in_8_bits else "")
    return Report.empty(title, device, rivals.DISTRIBUTIONS, absent), peers


def _attention_benchmark(suite: str, keywords: dict[str, Any], variants: list[str], reporting: Reporting) -> Benchmark:
    device = bench_device()
    cases = build_cases(suite, device, **keywords)
    for case in cases if "drop-in" in variants else ():
        case.check_drop_in()
    report, peers = _attention_report(suite, device, reporting, cases[0].in_8_bits)
    effort = _SWEEP_EFFORT if suite == "sweep" else Effort()
    return Benchmark(make_jobs(cases, device, peers, variants), report, reporting, effort)


@bench.command("block-sparse")
@option_groups
def bench_block_sparse(masks: Masks, shape: Shape, training: Training, reporting: Reporting) -> Benchmark:
    """Block-sparse attention, and its speed-up over dense."""
    variants = training.variants() + (["drop-in"] if masks.drop_in else [])
    return _attention_benchmark(
        masks.suite_name(), masks.keywords() | shape.keywords() | training.keywords(), variants, reporting
    )


@bench.command("attention")
@option_groups
def bench_attention(shape: Shape, values: Values, training: Training, reporting: Reporting) -> Benchmark:
    """Dense attention."""
    suite = "dense-int8" if shape.precision == Precision.int8 else "dense"
    keywords = shape.keywords() | training.keywords() | {"inputs": values.inputs and values.inputs.value}
    return _attention_benchmark(suite, keywords, training.variants(), reporting)


@dataclass
class PairMasks:
    masks: Annotated[str | None, listed(f"Any of {', '.join(MASKS)}. By default, all.")] = None


@bench.command("masks")
@option_groups
def bench_masks(chosen: PairMasks, sizes: Sizes, passes: Passes, reporting: Reporting) -> Benchmark:
    """Masks that cut through blocks, against FlexAttention."""
    keywords = sizes.keywords() | passes.keywords() | {"pair_masks": parse_choices("--masks", chosen.masks, MASKS)}
    return _attention_benchmark("masks", keywords, passes.variants(), reporting)


@bench.command("wide-heads")
@option_groups
def bench_wide_heads(sizes: Sizes, training: Training, reporting: Reporting) -> Benchmark:
    """Heads of 256, and of 192 with values of 128."""
    return _attention_benchmark("wide-heads", sizes.keywords() | training.keywords(), training.variants(), reporting)


@dataclass
class Biases:
    biases: Annotated[str | None, listed(f"Any of {', '.join(BIASES)}. By default, both.")] = None


@bench.command("bias")
@option_groups
def bench_bias(chosen: Biases, sizes: Sizes, passes: Passes, reporting: Reporting) -> Benchmark:
    """Attention with a float bias, and with key padding."""
    keywords = sizes.keywords() | passes.keywords() | {"biases": parse_choices("--biases", chosen.biases, BIASES)}
    return _attention_benchmark("bias", keywords, passes.variants(), reporting)


@dataclass
class Blocks:
    block_size: Annotated[str | None, listed("Tokens on a block's side. By default, 128,64.")] = None


@bench.command("long-masks")
@option_groups
def bench_long_masks(blocks: Blocks, sizes: Sizes, passes: Passes, reporting: Reporting) -> Benchmark:
    """--batch sparse sequences as one, against the batch."""
    keywords = sizes.keywords() | passes.keywords() | {"blocks": _parse_block_sizes(blocks.block_size)}
    return _attention_benchmark("long-masks", keywords, passes.variants(), reporting)


class CacheSuite(StrEnum):
    contiguous = "contiguous"
    paged = "paged"
    fp8 = "fp8"
    sparse = "sparse"


@dataclass
class Caches:
    suite: Annotated[CacheSuite, typer.Option(help="All but contiguous race vLLM's kernel.")] = CacheSuite.contiguous
    cases: Annotated[str | None, listed("The batches of such a suite, such as 64x4096,mixed. By default, all.")] = None


@bench.command("decode")
@option_groups
def bench_decode(caches: Caches, shape: Shape, reporting: Reporting) -> Benchmark:
    """One new token against a KV cache, or an engine's batches."""
    suite, keywords = caches.suite.value, shape.keywords()
    if caches.suite == CacheSuite.contiguous:
        if caches.cases:
            raise ValueError("--cases needs --suite paged, fp8 or sparse")
        return _attention_benchmark("decode", keywords, [], reporting)
    if given := [f"--{name}" for name in ("lengths", "batch", "precision") if keywords.pop(name)]:
        raise ValueError(f"--suite {suite} takes no {' or '.join(given)}; choose among its batches with --cases")
    names, device = parse_choices("--cases", caches.cases, batches.SUITES[suite]), bench_device()
    families = reporting.families(serving.FAMILIES, serving.FAMILIES if device.type == "cuda" else ())
    jobs, absent = serving.make_jobs(batches.build_cases(suite, device, names, **keywords), device, families)
    report = Report.empty(batches.TITLES[suite], device, serving.DISTRIBUTIONS, absent)
    return Benchmark(jobs, report, reporting, Effort(graph_below_ms=math.inf))


@dataclass
class Estimators:
    methods: Annotated[str | None, listed("Any of pooled and antidiagonal. By default, both.")] = None
    strides: Annotated[str | None, listed("Of the antidiagonal estimator: 8, 16 or both. By default, 16.")] = None
    block_size: Annotated[str | None, listed("Tokens on a block's side. By default, 128.")] = None
    top_p: Annotated[float | None, typer.Option(help="The share of a row's mass to keep. By default, 0.9.")] = None
    top_k: Annotated[int | None, typer.Option(min=1, help="Blocks to keep in a row; with --top-p, a cap.")] = None
    causal: Annotated[bool, typer.Option("--causal/--no-causal", help="Hide later keys.")] = True

    def settings(self) -> list[tuple[Any, ...]]:
        """Each row's method, stride, block size, top-p and top-k."""
        methods = parse_choices("--methods", self.methods, selection.METHODS)
        strides = parse_list("--strides", self.strides, int, lambda stride: stride in (8, 16), "8 or 16")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise ValueError(f"--top-p takes a number above 0 and at most 1, got {self.top_p}")
        top_p = self.top_p or (None if self.top_k else 0.9)
        return [
            (method, stride, block, top_p, self.top_k)
            for block, method in itertools.product(
                _parse_block_sizes(self.block_size) or [128], methods or selection.METHODS
            )
            for stride in ((None,) if method == "pooled" else strides or (16,))
        ]


@bench.command("select-blocks")
@option_groups
def bench_select_blocks(estimators: Estimators, sizes: Sizes, reporting: Reporting) -> Benchmark:
    """Block selection, as a share of dense attention's time."""
    settings, device = estimators.settings(), bench_device()
    cases = build_cases("selection", device, causal=estimators.causal, **sizes.keywords())
    selections = [selection.Selection(case, *setting) for case in cases for setting in settings]
    report, peers = _attention_report("selection", device, reporting)
    return Benchmark(selection.make_jobs(selections, device, peers), report, reporting)


@dataclass
class Scores:
    kinds: Annotated[
        str | None, listed(f"Any of {', '.join(softmax.KINDS)}. By default, padding, causal and backward.")
    ] = None
    shapes: Annotated[str | None, listed("BATCHxHEADSxQUERIESxKEYS, such as 32x16x512x512.")] = None
    dtype: Annotated[Dtype, typer.Option(help="The type of the scores.")] = Dtype.fp16
    odd: Annotated[bool, typer.Option("--odd", help="Also run each shape with one key fewer.")] = False


@bench.command("softmax")
@option_groups
def bench_softmax(scores: Scores, reporting: Reporting) -> Benchmark:
    """Scaled and masked softmax, and its backward pass."""
    kinds = parse_choices("--kinds", scores.kinds, softmax.KINDS)
    shapes = parse_shapes("--shapes", scores.shapes, "BATCH", "HEADS", "QUERIES", "KEYS")
    device = bench_device()
    cases = softmax.build_cases(device, kinds, shapes, torch_dtype(scores.dtype), scores.odd)
    peers, absent = softmax.find_peers(reporting.families(softmax.FAMILIES, softmax.default_families(device)), device)
    report = Report.empty("Softmax", device, softmax.DISTRIBUTIONS, absent)
    return Benchmark(softmax.make_jobs(cases, device, peers), report, reporting)


@dataclass
class Gemms:
    sizes: Annotated[str | None, listed("ROWSxTOKENSxK, such as 14336x16x4096. The sparse matrix is ROWS x K.")] = None
    dtype: Annotated[str | None, listed("Any of fp16, bf16, int8 and fp8.")] = None
    layout: Annotated[str | None, listed("linear for x @ W.T; row-major or column-major for B in A @ B.")] = None

    def cases(self, device: torch.device) -> list[sparse_gemm.Case]:
        sizes = parse_shapes("--sizes", self.sizes, "ROWS", "TOKENS", "K")
        dtypes = parse_choices("--dtype", self.dtype, sparse_gemm.DTYPES)
        layouts = parse_choices("--layout", self.layout, sparse_gemm.LAYOUTS)
        return sparse_gemm.build_cases(device, sizes, [torch_dtype(name) for name in dtypes], layouts)


@bench.command("sparse-gemm")
@option_groups
def bench_sparse_gemm(gemms: Gemms, reporting: Reporting) -> Benchmark:
    """The 2:4 GEMM, beside dense and cuSPARSELt."""
    device = bench_device()
    cases = gemms.cases(device)
    peers, absent = sparse_gemm.find_peers(reporting.families(sparse_gemm.FAMILIES, sparse_gemm.FAMILIES), device)
    report = Report.empty("2:4 sparse GEMM", device, sparse_gemm.DISTRIBUTIONS, absent)
    jobs = sparse_gemm.make_jobs(cases, device, peers)
    return Benchmark(jobs, report, reporting, remarks=partial(sparse_gemm.verdicts, cases))


class EightBit(StrEnum):
    int8 = "int8"
    fp8 = "fp8"


@dataclass
class Mixture:
    hidden: Annotated[int | None, typer.Option(min=1, help="Channels in a token. By default, 4096 on a GPU.")] = None
    experts: Annotated[int | None, typer.Option(min=1, help="Experts in the layer. By default, 32.")] = None
    topk: Annotated[int | None, typer.Option(min=1, help="Experts for each token. By default, 5.")] = None


@dataclass
class Quantizing:
    tokens: Annotated[int | None, typer.Option(min=1, help="Rows of x. By default, 3328 on a GPU.")] = None
    stride: Annotated[
        int | None, typer.Option(min=1, help="Values from one row of x or q to the next. By default, the hidden size.")
    ] = None
    input_dtype: Annotated[Dtype, typer.Option(help="The type of x.")] = Dtype.fp16
    output_dtype: Annotated[EightBit, typer.Option(help="The type of q.")] = EightBit.int8
    validate: Annotated[bool, typer.Option("--validate/--no-validate", help="Compare with the CPU.")] = True
    warmup: Annotated[int, typer.Option(min=0, help="Untimed calls after the first.")] = 5


@dataclass
class Layer:
    tokens: Annotated[str | None, listed("Tokens in a call. By default, 16,512,4096,16384 on a GPU.")] = None
    intermediate: Annotated[
        int | None, typer.Option(min=1, help="Channels between an expert's projections. By default, 1536 on a GPU.")
    ] = None
    dtype: Annotated[EightBit, typer.Option(help="The type of weights and quantised activations.")] = EightBit.int8
    skew: Annotated[float, typer.Option(min=0, max=100, help="Take this times ln(1 + e) from expert e's logit.")] = 0.0


@bench.command("moe-smoothquant")
@option_groups
def bench_moe_smoothquant(quantizing: Quantizing, mixture: Mixture, reporting: Reporting) -> Benchmark:
    """MoE smooth-quant. --repeats is 20 by default."""
    device = bench_device()
    tokens, hidden = (3328, 4096) if device.type == "cuda" else (104, 1024)
    _, _, experts, topk = moe.LAYER_SIZES[0]
    case = moe.Smoothquant(
        tokens=quantizing.tokens or tokens,
        hidden=mixture.hidden or hidden,
        experts=mixture.experts or experts,
        topk=mixture.topk or topk,
        stride=quantizing.stride or mixture.hidden or hidden,
        source=torch_dtype(quantizing.input_dtype),
        target=torch_dtype(quantizing.output_dtype),
        validate=quantizing.validate,
        warmup=quantizing.warmup,
        repeats=reporting.repeats or _SMOOTHQUANT_REPEATS,
    )
    job = moe.smoothquant_job(case, device, reporting.families(moe.FAMILIES, moe.default_families(device)))
    report = Report.empty("MoE smooth-quant", device)
    return Benchmark([job], report, reporting, Effort(repeats=case.repeats), moe.verdicts)


@bench.command("moe")
@option_groups
def bench_moe(layer: Layer, mixture: Mixture, reporting: Reporting) -> Benchmark:
    """The 8-bit MoE layer, against the same in bf16 and DeepGEMM's two GEMMs. Without sizes, a GPU runs two shapes."""
    device = bench_device()
    tokens, sizes = (
        ([16, 512, 4096, 16384], moe.LAYER_SIZES) if device.type == "cuda" else ([16, 64], [(256, 128, 32, 5)])
    )
    given = mixture.hidden, layer.intermediate, mixture.experts, mixture.topk
    shapes = [
        [size or usual for size, usual in zip(given, each, strict=True)]
        for each in (sizes[:1] if any(given) else sizes)
    ]
    peers = reporting.families(moe.LAYER_FAMILIES, moe.default_layer_families(device))
    lengths, dtype = parse_sizes("--tokens", layer.tokens) or tokens, torch_dtype(layer.dtype)
    jobs = [
        job
        for hidden, intermediate, experts, topk in shapes
        for job in moe.layer_jobs(
            moe.Layer(hidden, intermediate, experts, topk, dtype), lengths, layer.skew, device, peers
        )
    ]
    return Benchmark(jobs, Report.empty("8-bit MoE layer", device), reporting)


@dataclass
class Calls:
    calls: Annotated[str | None, listed(f"Any of {', '.join(host.CALLS)}. By default, all.")] = None


@bench.command("host")
@option_groups
def bench_host(chosen: Calls, reporting: Reporting) -> Benchmark:
    """What an eager call costs the host, beside one of PyTorch's."""
    calls, device = parse_choices("--calls", chosen.calls, host.CALLS), bench_device()
    jobs, absent = host.make_jobs(calls, device, with_peers=bool(reporting.families(host.FAMILIES, host.FAMILIES)))
    return Benchmark(jobs, Report.empty("Eager calls", device, host.DISTRIBUTIONS, absent), reporting)


@dataclass
class Layers:
    cases: Annotated[str | None, listed(f"Any of {', '.join(layers.CASES)}. By default, all.")] = None
    lengths: Annotated[str | None, listed("Tokens in the sequence, in place of each case's own.")] = None


@bench.command("layers")
@option_groups
def bench_layers(chosen: Layers, reporting: Reporting) -> Benchmark:
    """Whole layers, against transformers' default attention."""
    names, lengths = parse_choices("--cases", chosen.cases, layers.CASES), parse_sizes("--lengths", chosen.lengths)
    if not find_spec("transformers"):
        raise ValueError("bench layers needs transformers: pip install transformers")
    device, with_peer = bench_device(), bool(reporting.families(layers.FAMILIES, layers.FAMILIES))
    report = Report.empty("Whole layers", device, layers.DISTRIBUTIONS)
    return Benchmark(layers.make_jobs(names, lengths, device, with_peer), report, reporting)


bench.command("model")(bench_model)
