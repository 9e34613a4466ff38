import tempfile

import pytest


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty kernel cache. The home and temporary folders are the test's own too."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("SPARSETILE_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


@pytest.fixture
def nvrtc():
    from sparsetile.runtime import compiler

    if reason := compiler.unavailable():
        pytest.skip(reason)
