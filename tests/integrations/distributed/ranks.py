"""A group of processes that is started once, and then runs one check after another. They talk over loopback only."""

import importlib
import multiprocessing.connection
import os
import sys
import traceback
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist

TIMEOUT = 300  # seconds for one check, which may have to compile kernels on a busy machine
_IF_INSTALLED = "transformers.modeling_utils", "transformers.models.auto.modeling_auto"


def _serve(rank, size, backend, store, connection):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, NCCL_IB_DISABLE="1")
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=TIMEOUT), size, rank)
    importlib.import_module("sparsetile.integrations.distributed").register()
    while request := connection.recv():
        module, name, arguments = request
        torch.manual_seed(0)
        try:
            connection.send((getattr(importlib.import_module(module), name)(*arguments), None))
        except BaseException:
            connection.send((None, f"rank {rank}: {traceback.format_exc()}"))
    dist.destroy_process_group()


class Ranks:
    def __init__(self, size, backend, folder):
        self.size, self._backend, self._folder = size, backend, folder
        self._workers, self._starts = [], 0

    def _start(self):
        # A fork server imports PyTorch once for all the CPU processes. CUDA does not survive a fork, so it is hidden.
        on_cpu = self._backend == "gloo"
        context = multiprocessing.get_context("forkserver" if on_cpu else "spawn")
        context.set_forkserver_preload(["torch.distributed.tensor", "torch._dynamo", "pytest", *_IF_INSTALLED])
        self._starts += 1
        store = self._folder / f"store{self._starts}"
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, self.size, self._backend, store, theirs), daemon=True)
            with mock.patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": ""} if on_cpu else {}):
                process.start()
            theirs.close()
            self._workers.append((process, ours))

    def run(self, check, *arguments):
        """What each process returns from `check(*arguments)`. After a failure the next check gets new processes."""
        if not self._workers:
            self._start()
        pending = {connection: rank for rank, (_, connection) in enumerate(self._workers)}
        results = [None] * self.size
        try:
            for connection in pending:
                connection.send((check.__module__, check.__name__, arguments))
            while pending:
                ready = multiprocessing.connection.wait(pending, TIMEOUT)
                assert ready, f"ranks {list(pending.values())} hang"
                for connection in ready:
                    results[pending.pop(connection)], failure = connection.recv()
                    assert failure is None, failure
        except BaseException:
            self.stop(grace=0)  # The others may be waiting for the one that failed.
            raise
        return results

    def stop(self, grace=10):
        for _, connection in self._workers if grace else ():
            connection.send(None)
        for process, _ in self._workers:
            process.join(grace)
            process.kill()
            process.join()
        self._workers = []
