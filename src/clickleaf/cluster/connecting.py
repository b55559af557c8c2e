"""From a `--cluster` address to an executor."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from clickleaf.cluster.executor import Cluster, Executor
from clickleaf.runtime.errors import needs_extra


@contextmanager
def connect(cluster: Cluster, threads: int | None) -> Iterator[Executor]:
    if cluster is None:
        yield Executor()
        return
    with needs_extra("cluster"):
        from clickleaf.cluster import clients, on_dask
    with clients.client_of(cluster, threads) as client, closing(on_dask.DaskExecutor(client)) as executor:
        yield executor
