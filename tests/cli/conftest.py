from typing import NamedTuple

import pytest

from sparsetile.cli import main


class Ended(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs a command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        with pytest.raises(SystemExit) as ended:
            main(line.split())
        return Ended(ended.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)


@pytest.fixture
def unmeasured_limits(monkeypatch):
    monkeypatch.setattr("sparsetile.bench.limits.Limits.least_ms", lambda self, work: 1.0)
