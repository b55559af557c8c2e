"""One process on every worker at once, for a program whose copies talk among themselves.

Such a program hangs when a peer dies, so each copy runs in a child that a watchdog can kill.
"""

import pickle
import secrets
import socket
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

import distributed

from clickleaf.cluster.executor import ClusterError, CollectiveRank, Executor, Handle
from clickleaf.cluster.on_dask import DaskExecutor


def run_together(executor: Executor, program: Callable[[CollectiveRank, Any], Any], inputs: list[list[Handle]]) -> Any:
    """Give each of as many workers one of `inputs`. Returns the first copy's result."""
    assert isinstance(executor, DaskExecutor)
    client, stop = executor.client, distributed.Event(f"clickleaf-{uuid.uuid4().hex}", executor.client)
    for affinity, handles in enumerate(inputs):  # a copy that ran early would hold the worker that has to make these
        executor.fetch(executor.submit(len, handles, affinity=affinity))
    threads = dict(list(client.nthreads().items())[: len(inputs)])
    first, key = next(iter(threads)), secrets.token_bytes()
    host = distributed.comm.get_address_host(first)
    address = host, client.run(_free_port, host, workers=[first])[first]
    ranks = (CollectiveRank(number, len(inputs), address, key, count) for number, count in enumerate(threads.values()))
    copies = [
        executor.submit(_run_copy, partial(program, rank), handle, stop.name, workers=[worker])
        for handle, worker, rank in zip(inputs, threads, ranks, strict=False)
    ]

    def watch() -> None:
        if len(copies) < len(inputs) or threads.keys() - client.nthreads().keys():
            raise ClusterError("A worker was lost while trees grew across the cluster. Run the command again.")
        for copy in (copy for copy in copies if copy.status == "error"):
            copy.result()

    try:
        return executor.fetch(copies[0], watch)
    finally:
        stop.set()


def _free_port(host: str) -> int:
    with socket.create_server((host, 0)) as server:
        return int(server.getsockname()[1])


def _run_copy(program: Callable[[Any], Any], given: Any, stop: str) -> Any:
    with tempfile.TemporaryFile() as job, tempfile.TemporaryFile() as result:
        pickle.dump((program, given), job, protocol=5)
        job.seek(0)
        command = [sys.executable, "-m", "clickleaf.cluster.gang", str(result.fileno())]
        with subprocess.Popen(command, stdin=job, stdout=subprocess.DEVNULL, pass_fds=[result.fileno()]) as child:
            try:
                while child.poll() is None and not distributed.Event(stop).wait(0.1):
                    pass
            finally:
                child.kill()
        if child.returncode:
            raise ClusterError(f"Growing trees across the cluster failed with status {child.returncode}. See its log.")
        result.seek(0)
        return pickle.load(result)
