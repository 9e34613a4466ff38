import pytest

from sparsetile.runtime import compiler
from sparsetile.runtime.compiler import CompileError, Program

SOURCE = '#include "value.cuh"\nextern "C" __global__ void fill(int* x) { *x = VALUE + N; }\n'


@pytest.fixture
def program(tmp_path):
    (tmp_path / "fill.cu").write_text(SOURCE)
    (tmp_path / "value.cuh").write_text('#pragma once\n#include "base.cuh"\n#include "inner.cuh"\n')
    (tmp_path / "inner.cuh").write_text('#pragma once\n#include "value.cuh"\nconstexpr u32 VALUE = 1;\n')
    return Program(tmp_path / "fill.cu", (("N", 1),))


@pytest.fixture
def compilations(nvrtc, folder, monkeypatch):
    """The programs that reached NVRTC."""
    seen, original = [], compiler.compile_program
    monkeypatch.setattr(compiler, "compile_program", lambda *job: seen.append(job) or original(*job))
    return seen


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))
    compiler.sources.cache_clear()


def test_sources_follow_includes_even_in_a_circle(program):
    assert set(compiler.sources(program.path)) == {"fill.cu", "value.cuh", "inner.cuh", "base.cuh"}


def test_a_program_compiles_once_unless_its_entry_is_damaged(program, compilations, folder):
    binary = compiler.machine_code(program, "sm_90a")
    assert binary.startswith(b"\x7fELF")
    assert compiler.machine_code(program, "sm_90a") == binary
    assert len(compilations) == 1
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:100])
    for _ in range(2):
        assert compiler.machine_code(program, "sm_90a") == binary
    assert len(compilations) == 2


@pytest.mark.parametrize("change", ["source", "header", "macro", "flags", "architecture", "compiler"])
def test_the_cache_key_covers(program, compilations, monkeypatch, change):
    architecture = "sm_90a"
    compiler.machine_code(program, architecture)
    if change == "source":
        edit(program.path, "+ N", "- N")
    elif change == "header":
        edit(program.path.with_name("inner.cuh"), "= 1", "= 2")
    elif change == "macro":
        program = Program(program.path, (("N", 2),))
    elif change == "flags":
        monkeypatch.setattr(compiler, "_FLAGS", (*compiler._FLAGS, "-lineinfo"))
    elif change == "architecture":
        architecture = "sm_80"
    else:
        monkeypatch.setattr(compiler, "version", lambda: "99.0")
    compiler.machine_code(program, architecture)
    assert len(compilations) == 2


def test_a_rejected_kernel_raises_with_the_log_and_is_not_cached(program, nvrtc, folder):
    with pytest.raises(CompileError, match=r'(?s)could not compile fill.cu for sm_90a.*"N" is undefined'):
        compiler.machine_code(Program(program.path), "sm_90a")
    assert not list(folder.glob("*"))


@pytest.mark.parametrize(
    ("found", "advice"),
    [
        (ImportError(), "pip install cuda-bindings"),
        (RuntimeError("no libnvrtc\nmore"), "which brings it (no libnvrtc)"),
        (OSError(), "which brings it (OSError)"),
        ("12.4", "NVRTC 12.4 is too old"),
        ("12.10", None),
    ],
)
def test_unavailable_says_how_to_mend_it(monkeypatch, found, advice):
    def version():
        if isinstance(found, Exception):
            raise found
        return found

    monkeypatch.setattr(compiler, "version", version)
    reason = compiler.unavailable.__wrapped__()
    assert advice in reason if advice else reason is None
