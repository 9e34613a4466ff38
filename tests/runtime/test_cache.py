import os
import pwd
from concurrent.futures import ThreadPoolExecutor

import pytest

import sparsetile
from sparsetile.runtime import cache
from tests.processes import run_python

CONTENT = bytes(range(256)) * 8


@pytest.fixture
def unwritable(folder, monkeypatch):
    """No one, not even root, can make a folder inside a file."""
    folder.write_text("a file")
    monkeypatch.setenv("SPARSETILE_CACHE_DIR", str(folder / "inside"))
    return folder.parent / "tmp" / f"sparsetile-{os.getuid()}"


def test_an_entry_reads_back_under_its_own_key_only(folder):
    assert cache.read("a") is None
    cache.write("a", CONTENT)
    assert cache.read("a") == CONTENT
    assert cache.describe() == f"{folder}: 1 kernels, 0.0 MB"
    (folder / "a.cubin").rename(folder / "b.cubin")
    assert cache.read("b") is None


@pytest.mark.parametrize(
    "damage",
    [lambda x: b"", lambda x: x[:10], lambda x: x[:32], lambda x: x[:-1], lambda x: x + b"\0", lambda x: x[:-1] + b"?"],
    ids=["empty", "part of the digest", "digest only", "truncated", "extended", "changed"],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(folder, damage):
    cache.write("a", CONTENT)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.read("a") is None
    cache.write("a", CONTENT)
    assert cache.read("a") == CONTENT


def test_a_failed_write_warns_and_leaves_no_draft(folder, caplog):
    (folder / "a.cubin").mkdir(parents=True)
    cache.write("a", CONTENT)
    assert "could not keep a compiled kernel" in caplog.text
    assert cache.read("a") is None
    assert os.listdir(folder) == ["a.cubin"]
    assert "0 kernels" in cache.describe()


def test_processes_that_write_at_once_always_read_a_whole_entry(folder):
    # The package's __init__ is skipped, which spares each process the import of PyTorch.
    code = f"""
import os, sys, time, types
sys.modules["sparsetile"] = types.ModuleType("sparsetile")
sys.modules["sparsetile"].__path__ = {sparsetile.__path__!r}
from sparsetile.runtime import cache
open({str(folder.parent)!r} + "/ready" + os.environ["WRITER"], "w").close()
while sum(name.startswith("ready") for name in os.listdir({str(folder.parent)!r})) < 4:
    time.sleep(0.005)
for _ in range(40):
    cache.write("shared", os.environ["WRITER"].encode() * 300_000)
    entry = cache.read("shared")
    assert entry == entry[:1] * 300_000
"""
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda writer: run_python(code, WRITER=writer), "0123"))
    assert os.listdir(folder) == ["shared.cubin"]
    assert len(cache.read("shared")) == 300_000


def test_where_the_cache_is(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache.directory() == folder
    monkeypatch.setenv("SPARSETILE_CACHE_DIR", "~/mine")
    assert cache.directory() == tmp_path / "home" / "mine"
    monkeypatch.delenv("SPARSETILE_CACHE_DIR")
    assert cache.directory() == tmp_path / "xdg" / "sparsetile"
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    cache.write("a", CONTENT)
    assert (tmp_path / "home" / ".cache" / "sparsetile" / "a.cubin").is_file()


def test_a_user_without_a_home_gets_a_temporary_folder(folder, tmp_path, monkeypatch):
    monkeypatch.delenv("SPARSETILE_CACHE_DIR")
    monkeypatch.delenv("HOME")
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    cache.write("a", CONTENT)
    assert cache.read("a") == CONTENT
    assert os.listdir(tmp_path) == ["tmp"]
    assert "there is no home folder" in cache.describe()


def test_an_unwritable_cache_moves_to_a_private_temporary_folder(unwritable):
    cache.write("a", CONTENT)
    assert cache.read("a") == CONTENT
    assert cache.writable_directory() == unwritable
    assert unwritable.stat().st_mode & 0o777 == 0o700
    assert "is not writable; set SPARSETILE_CACHE_DIR" in cache.describe()


def test_a_read_only_cache_is_still_read(folder, monkeypatch):
    cache.write("old", CONTENT)
    monkeypatch.setattr(cache, "_is_writable", lambda path: path != folder)  # Permissions would not stop root.
    cache.write("new", b"new")
    assert (cache.read("old"), cache.read("new")) == (CONTENT, b"new")
    assert os.listdir(folder) == ["old.cubin"]


@pytest.mark.parametrize("fault", ["open to others", "a link"])
def test_a_temporary_folder_that_is_not_private_is_not_used(unwritable, caplog, fault):
    cache.write("a", CONTENT)
    if fault == "a link":
        unwritable.symlink_to(unwritable.rename(unwritable.with_name("elsewhere")))
    else:
        unwritable.chmod(0o777)
    assert cache.read("a") is None
    cache.write("b", CONTENT)
    assert os.listdir(unwritable) == ["a.cubin"]
    assert "each process compiles again; set SPARSETILE_CACHE_DIR" in caplog.text
