"""The atomic writer, under failures, kills and other writers."""

import json
import os

import pytest

from sparsetile.runtime import files
from tests.processes import run_python

# Kills a writer before each line of the module in turn, and prints what each death left at the path.
KILLED_AT_EACH_LINE = """
import itertools, json, os, pathlib, runpy, signal, sys
files = runpy.run_path(os.environ["MODULE"])
os.fsync = lambda file: None  # Only a power cut needs it, and it is slow.
parent = pathlib.Path(os.environ["PARENT"])
if os.environ["KIND"] == "folder in two steps":
    files["_exchange"].__globals__["_exchange"] = lambda *paths: False

def write(path, text):
    if os.environ["KIND"] == "file":
        return files["write_bytes"](path, text.encode(), overwrite=True)
    with files["new_folder"](path, lambda: None) as folder:
        for name in "ab":
            (folder / name).write_text(text)

def read(path):
    return path.read_text() if path.is_file() else "".join(sorted({(path / name).read_text() for name in "ab"}))

def kill_after(lines):
    def trace(frame, event, argument):
        seen.add(frame.f_lineno)
        if len(seen) > lines:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace
    seen, module = set(), os.environ["MODULE"]
    sys.settrace(lambda frame, *_: trace if frame.f_code.co_filename == module else None)

found = []
for lines in itertools.count():
    (path := parent / str(lines) / "out").parent.mkdir()
    write(path, "old")
    if not (child := os.fork()):
        kill_after(lines)
        write(path, "new")
        os._exit(0)
    status = os.waitpid(child, 0)[1]
    found.append(read(path) if path.exists() else "aside " + read(files["set_aside"](path)))
    write(path.with_name("later"), "later")
    assert not list(path.parent.glob(".*/new")), lines
    if not os.WIFSIGNALED(status):
        break
print(json.dumps(list(dict.fromkeys(found))))
"""


@pytest.mark.parametrize("kind", ["file", "folder", "folder in two steps"])
def test_a_kill_at_any_point_leaves_the_old_or_the_new_and_no_lasting_draft(tmp_path, kind):
    found = json.loads(run_python(KILLED_AT_EACH_LINE, MODULE=files.__file__, PARENT=str(tmp_path), KIND=kind))
    (tmp_path / "a").mkdir(), (tmp_path / "b").mkdir()
    in_one_step = kind == "file" or (kind == "folder" and files._exchange(tmp_path / "a", tmp_path / "b"))
    assert found == (["old", "new"] if in_one_step else ["old", "aside old", "new"])


def test_a_live_draft_is_left_alone_however_old(tmp_path):
    with files.new_file(tmp_path / "slow", overwrite=False) as draft:
        draft.write_text("slow")
        os.utime(draft.parent, (0, 0))
        files.write_bytes(tmp_path / "quick", b"quick", overwrite=False)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"slow": "slow", "quick": "quick"}


def test_another_hosts_draft_is_removed_only_when_it_is_old(tmp_path):
    young, old, mine = (
        tmp_path / f".sparsetile-draft-{end}" for end in ("0" * 8 + "-" + "a" * 12, "0" * 8 + "-" + "b" * 12, "notes")
    )
    for folder in (young, old, mine):
        (folder / "new").mkdir(parents=True)
    os.utime(old, (0, 0)), os.utime(mine, (0, 0))
    files.write_bytes(tmp_path / "out", b"", overwrite=False)
    assert set(tmp_path.iterdir()) == {young, mine, tmp_path / "out"}


def test_a_new_file_has_the_usual_mode_and_a_link_is_written_through(tmp_path):
    (usual := tmp_path / "usual").touch()
    (link := tmp_path / "link").symlink_to("real")
    with files.new_file(link, overwrite=False) as draft:
        draft.chmod(0o600)
    assert link.is_symlink() and (tmp_path / "real").stat().st_mode == usual.stat().st_mode


def test_a_file_that_appears_meanwhile_costs_neither_side_its_work(tmp_path):
    path = tmp_path / "out.json"
    with pytest.raises(FileExistsError) as raised, files.new_file(path, overwrite=False) as draft:
        draft.write_text("ours"), path.write_text("theirs")
    (spare,) = tmp_path.glob("out-*.json")
    assert (path.read_text(), spare.read_text()) == ("theirs", "ours") and str(raised.value).endswith(str(spare))


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FileExistsError, match="not a regular file"):
        files.write_bytes(tmp_path / "pipe", b"", overwrite=True)
    assert os.listdir(tmp_path) == ["pipe"] and (tmp_path / "pipe").is_fifo()
