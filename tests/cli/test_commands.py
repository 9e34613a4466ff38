import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import sparsetile
from sparsetile.cli import doctor, main
from sparsetile.runtime import cache
from tests.processes import run_python

HELP = """
import contextlib, sys, torch
before = set(sys.modules)
from sparsetile.cli import main
with contextlib.suppress(SystemExit):
    main(["--help"])
print(*set(sys.modules) - before)
"""


def test_version(cli):
    assert cli("--version") == (0, f"sparsetile {sparsetile.__version__}\n", "")


@pytest.mark.parametrize(
    ("line", "part"), [("", "doctor"), ("bench", "decode"), ("bench attention --help", "--xlsx"), ("run --help", "-m")]
)
def test_help(cli, line, part):
    ended = cli(line)
    assert ended.status == 0 and part in ended.out


def test_help_imports_nothing_large_but_torch():
    *_, imported = run_python(HELP).splitlines()
    large = ("torch._dynamo", "torch._inductor", "sympy", "triton", "matplotlib", "transformers", "diffusers")
    assert "sparsetile.cli.app" in imported and not [name for name in imported.split() if name.startswith(large)]


def test_an_unknown_command_is_one_line(cli):
    ended = cli("train")
    assert ended.status == 2 and ended.err.count("\n") == 1 and "train" in ended.err


@pytest.mark.parametrize("arguments", [["script.py", "--help"], ["-m", "module", "--", "--version", "a b"]])
def test_run_passes_its_arguments_untouched(monkeypatch, arguments):
    received = []
    monkeypatch.setattr("sparsetile.compat._runner.run", received.append)
    main(["run", *arguments])
    assert received == [arguments]


def test_the_module_runs_a_script_and_takes_its_exit_status(tmp_path):
    (tmp_path / "script.py").write_text("import sys, block_sparse_attn\nprint(sys.argv[1:])\nsys.exit(7)")
    environment = os.environ | {"PYTHONPATH": str(Path(sparsetile.__file__).parents[1])}
    command = [sys.executable, "-m", "sparsetile", "run", "script.py", "--help"]
    ended = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (7, "['--help']\n"), ended.stderr


def test_the_demo_draws_checks_and_times(cli, on_cpu):
    ended = cli("demo")
    assert ended.status == 0 and len(ended.out.splitlines()) > 20
    assert re.search(r"Back end +torch\nCheck +passed.*Speed-up +[\d.]+x over dense", ended.out, re.DOTALL)


def test_the_doctor_tries_the_back_ends_and_names_what_is_missing(cli, on_cpu, monkeypatch):
    monkeypatch.setenv("SPARSETILE_CACHE_DIR", "kernels")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    for key in ("a", "b", f"{cache.TUNED}hopper-c"):
        cache.write(key, b"content")
    ended = cli("doctor")
    assert ended.status == 0 and "2 kernels, 1 tuned tilings" in ended.out
    for pattern in ("torch back end +ok", "hopper back end +missing +needs an H100", "cache +ok +kernels"):
        assert re.search(pattern, ended.out)
    assert ended.out.splitlines()[-1].startswith("Everything will run on the CPU, on the torch back end")


def test_the_doctor_says_when_a_forced_back_end_cannot_run(cli, on_cpu, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("SPARSETILE_BACKEND", "hopper")
    assert cli("doctor").out.splitlines()[-1].endswith("go to the hopper back end, which is missing.")


@pytest.mark.parametrize("capability", [(9, 0), (9, 4), (11, 0)])
def test_on_rocm_the_gpu_back_ends_are_missing_and_not_broken(cli, monkeypatch, capability):
    make_problem = doctor.make_problem
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(doctor, "best_device", lambda: torch.device("cuda", 0))
    monkeypatch.setattr(doctor, "describe_environment", lambda device: {})
    monkeypatch.setattr(doctor, "make_problem", lambda case, device: make_problem(case, torch.device("cpu")))
    ended = cli("doctor")
    assert ended.status == 0 and "broken" not in ended.out
    for pattern in ("GPU +missing .*ROCm", "hopper back end +missing", "portable back end +missing"):
        assert re.search(pattern, ended.out)
    assert ended.out.splitlines()[-1].startswith("Everything will run on the GPU, on the torch back end")


@pytest.mark.parametrize("command", ["demo", "doctor"])
def test_a_wrong_result_is_a_failure(cli, on_cpu, monkeypatch, command):
    monkeypatch.setattr(sparsetile, "attention", lambda q, k, v, **keywords: v)
    ended = cli(command)
    assert ended.status == 1 and ended.err.count("\n") == 1 and "is off by" in ended.out + ended.err


@pytest.mark.parametrize("command", ["demo", "doctor", "bench attention"])
def test_a_bad_setting_is_named(cli, on_cpu, monkeypatch, command):
    monkeypatch.setenv("SPARSETILE_BACKEND", "fast")
    ended = cli(command)
    assert ended.status != 0 and "SPARSETILE_BACKEND must be one of" in ended.out + ended.err


@pytest.mark.gpu
def test_the_doctor_passes_on_the_gpu(cli):
    ended = cli("doctor")
    assert ended.status == 0 and re.search("portable back end +ok", ended.out), ended.out
