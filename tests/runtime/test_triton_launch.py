"""A machine that cannot build Triton's launcher is told what to install."""

import pytest
import torch

build = pytest.importorskip("triton.runtime.build")

from sparsetile.runtime.triton_launch import launch  # noqa: E402


def start(action):
    launch({(1,): lambda **options: action()}, torch.device("cpu"), 1)


@pytest.mark.parametrize("lack", ["compiler", "the compiler in CC", "header"])
def test_the_error_says_what_to_install(tmp_path, monkeypatch, request, lack):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    if lack != "header":
        monkeypatch.setenv("PATH" if lack == "compiler" else "CC", str(tmp_path / "absent"))
    if forget := getattr(getattr(build, "_find_compiler", None), "cache_clear", None):
        forget()
        request.addfinalizer(forget)
    with pytest.raises(RuntimeError, match=r"apt install gcc python3-dev.*It said: \S"):
        start(lambda: build.compile_module_from_src("#include <Absent.h>", "launcher"))


def test_other_errors_stay_as_they_are():
    with pytest.raises(ZeroDivisionError):
        start(lambda: 1 / 0)
