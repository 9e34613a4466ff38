"""docs/figures.py, on the JSON of real runs."""

import json
import runpy
from pathlib import Path

import pytest

from sparsetile.bench import chart, host, text

main = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "figures.py"))["main"]


@pytest.fixture
def runs(cli, on_cpu, unmeasured_limits, monkeypatch):
    """Two runs, which both hold softmax."""
    monkeypatch.setattr(host, "CASES", [case for case in host.CASES if case.call == "softmax"])
    monkeypatch.setattr("sparsetile.bench.softmax._CPU_SHAPES", [(1, 1, 8, 8)])
    with monkeypatch.context() as patch:
        patch.setattr(chart, "render", lambda report, image_format: b"<svg/>")
        patch.setattr("gc.collect", lambda: 0)
        for name, sections in (("a", "host,softmax"), ("b", "softmax")):
            assert cli(f"bench all --sections {sections} --repeats 1 --json {name}.json --overwrite").status == 0
    return [json.loads(Path(f"{name}.json").read_text()) for name in "ab"]


def test_runs_are_combined_into_charts_and_tables(runs):
    main(["a.json", "b.json", "--docs", "docs"])
    assert {path.name: path.read_bytes()[1:4] for path in Path("docs/images").iterdir()} == dict.fromkeys(
        ("softmax.png", "host.png"), b"PNG"
    )
    page = Path("docs/results.md").read_text()
    assert page.index("images/softmax.png") < page.index("images/host.png") and page.count("## Softmax") == 1
    for row in runs[1]["sections"][0]["report"]["rows"]:
        assert f"| {row['kind']} | {row['backend']} | {text.cell(row['ms'])} | {text.cell(row['gbps'])} |" in page
    assert f"| {runs[0]['sections'][0]['report']['rows'][0]['ours over peer']:.2f} |" in page


def test_a_single_commands_file_is_the_section_that_it_is_named_after(runs, capsys):
    for name in ("softmax", "other"):
        Path(f"{name}.json").write_text(json.dumps(runs[1]["sections"][0]["report"]))
    main(["softmax.json", "--docs", "docs"])
    assert "## Softmax\n\n![" in Path("docs/results.md").read_text()
    with pytest.raises(SystemExit):
        main(["other.json", "--docs", "docs"])
    assert "name it after its section" in capsys.readouterr().err


def test_runs_on_different_gpus_are_not_combined(runs, capsys):
    runs[1]["environment"]["device"] = "Another GPU"
    Path("b.json").write_text(json.dumps(runs[1]))
    with pytest.raises(SystemExit):
        main(["a.json", "b.json", "--docs", "docs"])
    assert "b.json has device Another GPU" in capsys.readouterr().err and not Path("docs").exists()
