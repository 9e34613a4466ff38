import re
import subprocess
import sys

import pytest

from tests.docs import examples
from tests.processes import python_environment


def run(*arguments):
    command = [sys.executable, examples.__file__, *map(str, arguments)]
    return subprocess.run(command, env=python_environment(), capture_output=True, text=True, timeout=800)


@pytest.mark.parametrize("granted", [(), pytest.param(("gpu",), marks=pytest.mark.gpu)], ids=["cpu", "gpu"])
def test_every_example_runs(granted):
    done = run(*(f"--with={need}" for need in granted))
    assert done.returncode == 0, done.stderr
    pages = [page for page in examples.PAGES if f"skipped {page.name}" not in done.stdout]
    due = {f"{page.name}:{b.line}" for page in pages for b in examples.blocks(page) if b.needs <= set(granted)}
    assert len(due) > 10 and due <= set(re.findall(r"^ran (\S+)$", done.stdout, re.MULTILINE))


def test_a_page_shares_names_with_no_other_and_a_failure_names_its_line(tmp_path):
    (tmp_path / "a.md").write_text("```python\nx = 1\n```\n- A list:\n  ```py\n  assert x == 1\n  ```\n")
    (tmp_path / "b.md").write_text("Text\n\n```sh\nfalse\n```\n```python\nx\n```\n")
    done = run(tmp_path / "a.md", tmp_path / "b.md")
    assert done.stdout.split() == ["ran", "a.md:2", "ran", "a.md:6"]
    assert done.returncode == 1 and 'b.md", line 7' in done.stderr and done.stderr.endswith("failed: b.md\n")


def test_every_mark_finds_a_block():
    for name, marks in examples.MARKS.items():
        codes = [block.code for block in examples.blocks(examples.ROOT / "docs" / "guides" / name)]
        assert [piece for piece in marks if not any(piece in code for code in codes)] == [], name


def test_links_lead_to_pages_and_headings():
    for page in examples.PAGES:
        for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / (name or page.name)
            assert target.exists(), f"{page.name} links to {name}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert not anchor or anchor in slugs, f"{page.name} links to {name}#{anchor}"
