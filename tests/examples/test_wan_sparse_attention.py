import runpy
from pathlib import Path

import pytest

pytest.importorskip("diffusers")


def test_prints_a_row_for_each_setting(monkeypatch, capsys):
    script = str(Path(__file__).parents[2] / "examples" / "wan_sparse_attention.py")
    monkeypatch.setattr("sys.argv", [script, "--frames=45", "--height=128", "--width=160", "--layers=1", "--repeats=1"])
    runpy.run_path(script, run_name="__main__")
    rows = [line[24:].split() for line in capsys.readouterr().out.splitlines()[3:]]
    densities = [float(row[0].rstrip("%")) for row in rows]
    assert densities[0] == 100 and densities[2] < 100 and densities[3:] == [12.5, 12.5]
