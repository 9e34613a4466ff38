"""Turn selections into jobs for the runner."""

from collections.abc import Sequence
from functools import partial

import torch

import sparsetile
from sparsetile.bench.attention import jobs as attention_jobs
from sparsetile.bench.attention.peers import Peer
from sparsetile.bench.attention.problem import Workspace
from sparsetile.bench.runner import Job, Trial
from sparsetile.bench.selection.cases import Selection
from sparsetile.bench.selection.reference import check
from sparsetile.bench.timing import Call
from sparsetile.ops.attention.selection.api import backend_of


def _trial(selection: Selection, workspace: Workspace) -> Trial:
    q, k, _, _ = workspace.problem(selection.case).tensors

    def prepare() -> Call:
        call = partial(sparsetile.select_blocks, q, k, **selection.keywords())
        check(selection, q, k, call().keep)
        return call

    return Trial(backend_of(q, k, **selection.keywords()), selection.work(), prepare)


def make_jobs(selections: Sequence[Selection], device: torch.device, peers: Sequence[Peer]) -> list[Job]:
    """The peers race for the dense baseline only."""
    workspace = Workspace(device)

    def dense(selection: Selection) -> Trial:
        return attention_jobs.make_trial(workspace.problem(selection.case), peers)

    return [
        Job(s.parameters(), [partial(_trial, s, workspace)], partial(dense, s), dense_key=s.case, overhead=True)
        for s in selections
    ]
