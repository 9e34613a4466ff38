"""`sparsetile bench`. A subcommand returns a `Benchmark`, which is carried out here, or as a section of `all`."""

import typer

from sparsetile.cli.bench_all import bench_all
from sparsetile.cli.bench_attention import attention, block_sparse, decode
from sparsetile.cli.bench_moe import moe, moe_smoothquant
from sparsetile.cli.bench_selection import select_blocks
from sparsetile.cli.bench_softmax import softmax
from sparsetile.cli.bench_sparse_gemm import sparse_gemm
from sparsetile.cli.benchmarking import Benchmark, carry_out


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
bench.command("block-sparse")(block_sparse)
bench.command("attention")(attention)
bench.command("decode")(decode)
bench.command("select-blocks")(select_blocks)
bench.command("softmax")(softmax)
bench.command("moe-smoothquant")(moe_smoothquant)
bench.command("moe")(moe)
bench.command("sparse-gemm")(sparse_gemm)
