import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import typer

import sparsetile
from sparsetile.bench import chart, files, host, runner
from sparsetile.bench.attention import cases
from sparsetile.bench.limits import Limits
from sparsetile.cli import bench_all
from sparsetile.cli.bench import bench

QUICK = "--repeats 1 --json out.json"
THREE = f"bench all --sections decode,moe-smoothquant,sparse-gemm --no-peers {QUICK}"
PAGE = Path("sparsetile-report.html")


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(Limits, "least_ms", lambda self, work: 0.01)
    monkeypatch.setattr("sparsetile.bench.sparse_gemm._CPU_SIZES", [(64, 16, 64)])
    monkeypatch.setattr("gc.collect", lambda: 0)
    monkeypatch.setattr(chart, "render", lambda report, image_format: b"<svg/>")


def sections():
    return {section["name"]: section for section in json.loads(Path("out.json").read_text())["sections"]}


def problems():
    return [section["problem"] for section in sections().values()]


def before_race(monkeypatch, number, action):
    """Calls `action` ahead of a race. In THREE, decode has races 1 and 2, and smooth-quant 3 to 6."""
    race, races = runner.race, []

    def counted(*arguments):
        races.append(None)
        if len(races) == number:
            action()
        return race(*arguments)

    monkeypatch.setattr(runner, "race", counted)


def interrupt():
    raise KeyboardInterrupt


def test_every_operation_reaches_one_page(cli, on_cpu, monkeypatch):
    pytest.importorskip("transformers")
    small = cases._for_cpu
    monkeypatch.setattr(cases, "_for_cpu", lambda suite: replace(small(suite), batches={256: 1}))
    monkeypatch.setattr(host, "CASES", host.CASES[:1])
    ended = cli(f"bench all {QUICK}")
    assert ended.status == 0 and f"Wrote {PAGE}" in ended.out, ended.err
    found, page = sections(), PAGE.read_text()
    assert list(found) == [name for name in bench_all.RECIPES if name != "sweep"]
    assert page.count("<img") == len(found) and sparsetile.__version__ in page and "<h2>Method" in page
    assert "No GPU was found" in page
    rows = {name: section["report"]["rows"] for name, section in found.items()}
    assert all(row["status"] == "ok" and row["timed_calls"] == 1 for part in rows.values() for row in part)
    assert {row["pass"] for name in rows if name.endswith("-backward") for row in rows[name]} == {"backward"}
    assert len({(row["experts"], row["output"]) for row in rows["moe-smoothquant"]}) == 4
    assert {row["dtype"] for row in rows["moe"]} == {"int8", "float8_e4m3fn"}
    assert sorted(Path().iterdir()) == [Path("out.json"), PAGE]


def test_the_sections_cover_every_command_and_a_gpus_lines_parse(on_cpu):
    group = typer.main.get_command(bench)
    context = group.make_context("bench", ["all"])
    lines = [line for s in bench_all._sections(bench_all.RECIPES, torch.device("cuda"), "") for line in s.commands]
    assert {line.split()[2] for line in lines} == set(group.commands) - {"all", "model"}
    assert all(bench_all._parse(context, line).jobs for line in lines)


def test_a_sections_commands_measure_its_cases_alone(cli, on_cpu):
    assert cli(f"bench all --sections decode --no-peers {QUICK}").status == 0
    ((command,), report) = (sections()["decode"][key] for key in ("commands", "report"))
    assert cli(command.removeprefix("sparsetile") + " --json alone.json").status == 0
    alone = json.loads(Path("alone.json").read_text())["rows"]
    assert [(list(row), row["length"]) for row in alone] == [(list(row), row["length"]) for row in report["rows"]]
    assert "fastest_peer" not in alone[0]


@pytest.mark.parametrize("options", ["--sections decode --sweep", "--sections decode,sweep --sweep"])
def test_the_sweep_is_added_once(cli, on_cpu, monkeypatch, options):
    before_race(monkeypatch, 2, interrupt)
    cli(f"bench all {options} {QUICK}")
    assert [section["name"] for section in json.loads(Path("out.json").read_text())["sections"]] == ["decode", "sweep"]


def test_a_section_that_cannot_start_and_a_wrong_one_keep_the_rest(cli, on_cpu, monkeypatch):
    monkeypatch.setattr("sparsetile.cli.bench.make_jobs", lambda *arguments: 1 / 0)
    right = sparsetile.moe_smoothquant
    monkeypatch.setattr(sparsetile, "moe_smoothquant", lambda x, *rest, **options: right(x * 2, *rest, **options))
    ended = cli(THREE)
    assert ended.status == 1 and "decode: failed: ZeroDivisionError" in ended.err
    assert problems() == ["failed: ZeroDivisionError: division by zero", "not every case ran and passed its check", ""]
    page = PAGE.read_text()
    assert "ZeroDivisionError" in page and page.count("wrong result: a scale") == 4 and page.count("<img") == 1


def test_ctrl_c_keeps_finished_sections_and_rows(cli, on_cpu, monkeypatch):
    before_race(monkeypatch, 4, interrupt)
    assert cli(THREE).status == 130
    assert problems() == ["", "interrupted after 1 of 4 cases", "not run"]
    assert "interrupted after 1 of 4" in PAGE.read_text() and PAGE.read_text().count("<img") == 2


def test_ctrl_c_before_any_row_leaves_an_old_report(cli, on_cpu, monkeypatch):
    PAGE.write_text("mine")
    before_race(monkeypatch, 1, interrupt)
    assert cli(f"{THREE} --overwrite").status == 130
    assert list(Path().iterdir()) == [PAGE] and PAGE.read_text() == "mine"


def test_finished_sections_are_on_disk_while_the_next_runs(cli, on_cpu, monkeypatch):
    seen = []
    before_race(monkeypatch, 3, lambda: seen.extend([problems(), PAGE.read_text().count("<img")]))
    assert cli(THREE).status == 0
    assert seen == [["", "not run", "not run"], 1] and problems() == [""] * 3


def test_a_report_is_replaced_only_on_request(cli, on_cpu):
    PAGE.write_text("mine")
    ended = cli(THREE)
    assert (ended.status, PAGE.read_text()) == (2, "mine") and "--overwrite" in ended.err
    assert cli(f"{THREE} --overwrite").status == 0 and PAGE.read_text().startswith("<!doctype html>")


def test_a_file_that_appears_during_the_run_costs_neither_side(cli, on_cpu, monkeypatch):
    before_race(monkeypatch, 1, lambda: PAGE.write_text("mine"))
    ended = cli(THREE)
    (kept,) = set(Path().glob("*.html")) - {PAGE}
    assert (ended.status, PAGE.read_text()) == (1, "mine") and kept.name in ended.err
    assert kept.read_text().count("<img") == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--sections decode,gemm", "--sections takes any of block-sparse,"),
        ("--html nowhere/a.html", "does not exist"),
        ("--html a --json a", "the same file"),
        ("--repeats 0", "--repeats"),
    ],
)
def test_a_bad_option_is_one_line_before_anything_runs(cli, on_cpu, options, message):
    ended = cli(f"bench all {options}")
    assert (ended.status, ended.out, ended.err.count("\n")) == (2, "", 1) and message in ended.err


def test_a_missing_extra_is_named_before_anything_runs(cli, on_cpu, monkeypatch):
    monkeypatch.setattr(files, "find_spec", lambda name: None)
    ended = cli("bench all")
    assert (ended.status, ended.out) == (2, "") and "pip install matplotlib" in ended.err


@pytest.mark.gpu
def test_a_section_runs_on_the_gpu(cli):
    ended = cli(f"bench all --sections decode --no-peers {QUICK}")
    assert ended.status == 0 and " SMs" in PAGE.read_text(), ended
