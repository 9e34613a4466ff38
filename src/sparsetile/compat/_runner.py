"""Runs a Python program as `python` would, with the drop-in modules installed."""

import builtins
import multiprocessing.spawn
import os
import pkgutil
import runpy
import signal
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from types import ModuleType
from typing import Any, NoReturn

from sparsetile.compat._importer import check_names, install
from sparsetile.compat._transformers_hook import register_on_import

_USAGE = "usage: sparsetile run [--also NAME[,NAME]] (SCRIPT | -m MODULE) [ARGS...]"

# What `python -m` itself calls. Unlike runpy.run_module it leaves the program in sys.modules["__main__"] afterwards,
# where threads and exit handlers still look for it.
_run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]


def _refuse(message: str) -> NoReturn:
    print(f"sparsetile run: {message}", file=sys.stderr)
    raise SystemExit(2)


def _set_up(more: list[str]) -> None:
    install(*more)
    register_on_import()


class _InstallWhenUnpickled:
    def __init__(self, more: list[str]) -> None:
        self.more = more

    def __reduce__(self) -> tuple[Callable[[list[str]], None], tuple[list[str]]]:
        return _set_up, (self.more,)


def _install_in_spawned_children(more: list[str]) -> None:
    """A child that multiprocessing spawns unpickles its preparation data, and only then imports the program again."""
    prepare = multiprocessing.spawn.get_preparation_data

    def prepare_with_install(name: str) -> dict[str, Any]:
        return {**prepare(name), "sparsetile": _InstallWhenUnpickled(more)}

    multiprocessing.spawn.get_preparation_data = prepare_with_install


def _enter(argv: list[str], first_path: str, always_on_path: bool = False) -> ModuleType:
    """Give the program the arguments, search path and empty `__main__` that a new interpreter has."""
    sys.argv = argv
    if not sys.flags.safe_path:
        sys.path[:1] = [first_path]
    elif always_on_path:
        sys.path.insert(0, first_path)
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    return main


def _run_module(name: str, arguments: list[str]) -> None:
    _enter(["-m", *arguments], os.getcwd())
    _run_as_main(name)


def _run_script(script: str, arguments: list[str]) -> None:
    path = os.path.join(os.getcwd(), script)
    if pkgutil.get_importer(path) is not None:  # A directory or a zip file.
        _enter([script, *arguments], path, always_on_path=True)
        _run_as_main("__main__", alter_argv=False)
        return
    try:
        with open(path, "rb") as file:
            source = file.read()
    except OSError as error:
        _refuse(f"can't open file {path!r}: [Errno {error.errno}] {error.strerror}")
    main = _enter([script, *arguments], os.path.dirname(os.path.realpath(path)))
    compiled = path.endswith(".pyc")
    loader = (SourcelessFileLoader if compiled else SourceFileLoader)("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    code: Any = loader.get_code("__main__") if compiled else compile(source, path, "exec", dont_inherit=True)
    exec(code, vars(main))


def _report(error: BaseException) -> None:
    """Print the traceback without this file's frames."""
    traceback = error.__traceback__
    while traceback and traceback.tb_frame.f_globals is globals():
        traceback = traceback.tb_next
    sys.excepthook(type(error), error.with_traceback(traceback), traceback)


def _take_also(argv: list[str]) -> tuple[list[str], list[str]]:
    """The names in the leading `--also` options, and the arguments after those."""
    more: list[str] = []
    while argv and argv[0].partition("=")[0] == "--also":
        words = [*argv[0].split("=", 1), *argv[1:]]
        if len(words) < 2:
            _refuse(f"--also needs the name of a drop-in\n{_USAGE}")
        more, argv = more + [name.strip() for name in words[1].split(",")], words[2:]
    try:
        check_names(more)
    except ValueError as error:
        _refuse(f"--also: {error}")
    return more, argv


def run(argv: list[str]) -> None:
    """Run `[script, *args]` or `["-m", module, *args]`, after any `--also`, in this process, which it takes over.

    Returns when the program ends normally. Otherwise raises SystemExit with the status that `python` gives.
    """
    more, argv = _take_also(argv)
    if not argv or argv == ["-m"]:
        _refuse(f"name a script or a module\n{_USAGE}")
    first, *rest = argv
    if first.startswith("-") and not first.startswith("-m"):
        _refuse(f"unknown option {first}\n{_USAGE}")
    _set_up(more)
    _install_in_spawned_children(more)
    try:
        if first == "-m":
            _run_module(rest[0], rest[1:])
        elif first.startswith("-m"):
            _run_module(first[2:], rest)
        else:
            _run_script(first, rest)
    except SystemExit:
        raise
    except BaseException as error:
        _report(error)
        raise SystemExit(128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1) from None
