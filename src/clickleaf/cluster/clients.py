"""Reaching a Dask scheduler, or starting one with workers on this machine."""

import asyncio
import logging
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import dask
import distributed
import psutil
from distributed.gc import disable_gc_diagnosis

from clickleaf.cluster.executor import Cluster, ClusterError
from clickleaf.runtime import parallel
from clickleaf.runtime.errors import InputError

_MOST_LOCAL_WORKERS = 256
_CONNECT_SECONDS, _START_SECONDS = 10, 120
_LOOPBACK = "127.0.0.1"


@contextmanager
def client_of(cluster: Cluster, threads: int | None) -> Iterator[distributed.Client]:
    if isinstance(cluster, distributed.Client):
        yield cluster
    elif str(cluster).startswith("local") and not str(cluster).startswith("localhost"):
        count = re.fullmatch(r"local:(\d+)", cluster)
        if not count or not 0 < int(count[1]) <= _MOST_LOCAL_WORKERS:
            raise InputError(f"Write --cluster local:N, with from 1 to {_MOST_LOCAL_WORKERS} workers.")
        with _local(int(count[1]), threads) as client:
            yield client
    else:
        try:
            client = distributed.Client(cluster, timeout=_CONNECT_SECONDS, set_as_default=False)
        except ValueError, TypeError:
            raise InputError(f"Cannot read {cluster!r} as a cluster. Write tcp://host:port or local:N.") from None
        except OSError as error:
            raise ClusterError(f"Cannot reach a Dask scheduler at {cluster}: {error}") from None
        with client:
            yield client


@contextmanager
def _local(workers: int, threads: int | None) -> Iterator[distributed.Client]:
    """Over TLS with a throwaway key, since whoever reaches a worker can run code as this user.

    Dask would start workers by multiprocessing, which runs the user's script again.
    """
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="clickleaf-"))
        stack.enter_context(dask.config.set({"temporary-directory": folder}))
        scheduler = stack.enter_context(
            distributed.LocalCluster(
                n_workers=0,
                host=_LOOPBACK,
                security=True,
                dashboard_address=f"{_LOOPBACK}:0",
                scheduler_kwargs={"dashboard": False},
                silence_logs=logging.CRITICAL,
            )
        )
        settings = {
            "scheduler_ip": scheduler.scheduler_address,
            "security": scheduler.security,
            "nthreads": threads or max(parallel.thread_count(None) // workers, 1),
            "memory_limit": psutil.virtual_memory().total // workers,
            "local_directory": folder,
        }
        disable_gc_diagnosis()  # a Ctrl-C that arrived in its callback would be lost
        command = [sys.executable, "-m", __name__]
        for _ in range(workers):  # in groups of their own, so that Ctrl-C reaches only this process
            worker = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0))
            stack.callback(worker.kill)
            assert worker.stdin
            worker.stdin.write(pickle.dumps(settings))
            worker.stdin.close()
        client = stack.enter_context(distributed.Client(scheduler, set_as_default=False))
        client.wait_for_workers(workers, _START_SECONDS)
        yield client


async def _work(settings: dict[str, Any]) -> None:
    # A paused worker waits for memory that only the job's own end would free.
    dask.config.set({"distributed.worker.memory.pause": False, "distributed.worker.profile.enabled": False})
    async with distributed.Worker(
        **settings, host=_LOOPBACK, dashboard_address=f"{_LOOPBACK}:0", silence_logs=logging.CRITICAL
    ) as worker:
        await worker.finished()


if __name__ == "__main__":
    parallel.die_with_parent()
    asyncio.run(_work(pickle.load(sys.stdin.buffer)))
