"""The commands, and how their errors end."""

import os
import sys
from typing import Annotated

import typer

import sparsetile
from sparsetile.bench.results import one_line
from sparsetile.cli.bench import bench
from sparsetile.cli.prune import prune
from sparsetile.cli.terminal import INTERRUPTED, complain, signals_interrupt
from sparsetile.cli.tune import tune

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
app.add_typer(bench, name="bench")
app.command("tune")(tune)
app.command("prune")(prune)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Sparse and fused transformer kernels for PyTorch."""
    if version or context.invoked_subcommand is None:
        print(f"sparsetile {sparsetile.__version__}" if version else context.get_help())
        raise typer.Exit


@app.command()
def demo() -> None:
    """Run, check and time block-sparse attention."""
    from sparsetile.cli.demo import run_demo

    raise typer.Exit(run_demo())


@app.command()
def doctor() -> None:
    """Report what works here and how to mend the rest."""
    from sparsetile.cli.doctor import run_doctor

    raise typer.Exit(run_doctor())


@app.command(options_metavar="[--also NAME[,NAME]] (SCRIPT | -m MODULE) [ARGS]...")
def run(
    also: Annotated[
        str | None, typer.Option(metavar="NAME", help="Optional drop-ins to add: flash_attn_3, sageattention.")
    ] = None,
) -> None:
    """Run an unchanged program on the drop-in modules.

    Its imports of flash_attn and block_sparse_attn get sparsetile's versions. Every argument after the script or module
    goes to the program.
    """


def dispatch(arguments: list[str]) -> int:
    """Run a command and return its exit status. An error is one line, unless SPARSETILE_TRACEBACK=1."""
    with signals_interrupt() as received:
        status = _invoke(arguments)
    return 128 + received[0] if received else status


def _invoke(arguments: list[str]) -> int:
    try:
        return typer.main.get_command(app).main(arguments, "sparsetile", standalone_mode=False) or 0
    except (KeyboardInterrupt, typer.Abort):
        return INTERRUPTED
    except Exception as error:
        if os.environ.get("SPARSETILE_TRACEBACK") == "1":
            raise
        sys.stdout.flush()
        # Typer's usage errors have no public class that all of its versions share.
        if usage_message := getattr(error, "format_message", None):
            complain(usage_message())
            return 2
        complain(str(error) if isinstance(error, ValueError) else one_line(error))
        return 2 if isinstance(error, ValueError) else 1
