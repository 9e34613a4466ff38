"""Runs the Python blocks of Markdown pages: `python -m tests.docs.examples [--with NEED]... [PAGE]...`.

Each page has its own process, folder and namespace. A block that needs more than a CPU runs only with `--with`.
"""

import argparse
import multiprocessing
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
OPTIONAL = ("diffusers", "safetensors", "transformers")

MARKS = {
    "calibration.md": {"prefill.json": "file"},
    "diffusers.md": {"WanPipeline.from_pretrained": "download", '.to("cuda")': "gpu"},
    "distributed.md": {
        "init_device_mesh": "processes",
        "context_parallel_attention(": "processes",
        "DistributedConfig(": "processes",
    },
    "pruning.md": {'"smol-2-4"': "file"},
    "sparse-decoding.md": {"sparse_decoding(model": "download"},
    "transformers.md": {
        "sparse_prefill(model": "download",
        "set_precision(model": "download",
        "generate_batch(": "download",
        "book.txt": "file",
    },
}
"""For each page, what the blocks that hold a piece of text need.

A "gpu" or a "download" can be granted. The others never run here: "processes" is for torchrun, "file" stands for
one of the reader's own, and "signature" is no program.
"""


class Block(NamedTuple):
    line: int
    code: str
    needs: frozenset[str]


def blocks(page):
    text, marks = page.read_text(), MARKS.get(page.name, {})
    for found in re.finditer(r"^( *)```py(?:thon)?\b.*?\n(.*?)^\1```", text, re.MULTILINE | re.DOTALL):
        code = re.sub(f"^{found[1]}", "", found[2], flags=re.MULTILINE)
        needs = frozenset(need for piece, need in marks.items() if piece in code)
        yield Block(text.count("\n", 0, found.start(2)) + 1, code, needs)


def run_page(page, granted, folder):
    os.chdir(folder)
    namespace = {"__name__": "__main__"}
    for block in blocks(page):
        if "signature" in block.needs:
            continue
        code = compile("\n" * (block.line - 1) + block.code, str(page), "exec")  # Errors name the page's own lines.
        if block.needs <= granted:
            try:
                exec(code, namespace)
            except ModuleNotFoundError as error:
                if error.name not in OPTIONAL:
                    raise
                print(f"skipped {page.name}: {error}")
                return
            print(f"ran {page.name}:{block.line}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="*", type=Path, default=PAGES)
    parser.add_argument("--with", dest="granted", action="append", default=[], choices=("gpu", "download"))
    arguments = parser.parse_args()
    if "gpu" not in arguments.granted:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if "download" not in arguments.granted:
        os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.pop("TRITON_INTERPRET", None)
    import torch  # Once, for all of the forks.

    torch.manual_seed(0)
    failed = []
    for page in arguments.pages:
        with tempfile.TemporaryDirectory() as folder:
            job = page.resolve(), set(arguments.granted), folder
            process = multiprocessing.get_context("fork").Process(target=run_page, args=job)
            process.start()
            process.join()
        failed += [page.name] if process.exitcode else []
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
