"""`sparsetile tune`."""

from dataclasses import dataclass
from typing import Annotated

import typer

from sparsetile.bench.results import describe
from sparsetile.cli.bench import Gemms
from sparsetile.cli.benchmarking import bench_device
from sparsetile.cli.options import option_groups
from sparsetile.runtime import cache


@dataclass
class Keeping:
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the times, and keep nothing.")] = False


@option_groups
def tune(gemms: Gemms, keeping: Keeping) -> None:
    """Find the fastest tiling of 2:4 GEMMs, and keep it."""
    from sparsetile.bench.tuning import search

    device = bench_device()
    cases = gemms.cases(device)
    if device.type != "cuda":
        raise ValueError("tuning needs a CUDA GPU, and none was found; `sparsetile doctor` says more")
    if not keeping.dry_run and cache.writable_directory() is None:
        raise ValueError(f"the winners could not be kept: {cache.describe()}")
    for case in cases:
        found = search(case, device, keep=not keeping.dry_run)
        print(f"{describe(case.parameters())}, on the {found.backend} back end")
        for tiling, ms in sorted(found.ms.items(), key=lambda entry: entry[1]):
            marks = " default" * (tiling == found.default) + " kept" * (tiling == found.winner and not keeping.dry_run)
            print(f"  {tiling!s:<22}{ms * 1e3:9.1f} us{marks}", flush=True)
