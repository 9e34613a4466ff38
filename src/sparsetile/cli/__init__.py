"""The `sparsetile` command. Each subcommand imports what it needs when it runs."""

import sys
from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments[:1] == ["run"] and arguments[1:] != ["--help"]:
        from sparsetile.compat._runner import run

        run(arguments[1:])  # Ahead of the parser, which would take "--" and "--help" from the program.
        return
    from sparsetile.cli.app import dispatch

    sys.exit(dispatch(arguments))
