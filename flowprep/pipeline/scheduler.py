"""The Dask scheduler that flowprep starts. It admits only those who have its credentials."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flowprep.errors import FlowprepError
from flowprep.pipeline.access import SchedulerAccess, dask_security, new_credentials, scheduler_file

_POLL_SECONDS = 0.2
_SETTINGS = {
    "distributed.scheduler.http.routes": [],
    "distributed.diagnostics.nvml": False,
    "distributed.worker.profile.enabled": False,
}


@contextmanager
def own_scheduler(host: str = "127.0.0.1", port: int = 0, **options: Any) -> Iterator[tuple[Any, SchedulerAccess]]:
    """A scheduler on a thread of this process, as a Dask cluster without workers. `options` go to Dask's Scheduler."""
    import dask
    from distributed import LocalCluster

    # A last message to a stopped worker can fail after the cluster's own silencing has ended.
    logging.getLogger("distributed.batched").setLevel(logging.WARNING)
    credentials = new_credentials()
    with dask.config.set(_SETTINGS):
        try:
            cluster = LocalCluster(
                n_workers=0,
                host=host,
                scheduler_port=port,
                protocol="tls://",
                security=dask_security(credentials),
                dashboard_address=None,
                scheduler_kwargs={"dashboard_address": "127.0.0.1:0", **options},
                silence_logs=logging.CRITICAL,
            )
        except RuntimeError as error:
            raise FlowprepError(f"cannot listen on {host}, port {port}: {_first_cause(error)}") from None
        with cluster:
            cluster.loop.add_callback(cluster.scheduler.http_server.stop)  # Dask has no option to go without one
            yield cluster, SchedulerAccess(cluster.scheduler_address, credentials)


def run_scheduler(path: Path, host: str, port: int, on_start: Callable[[str], None]) -> None:
    """Serve, with the address and credentials in the file `path`, until a signal or a client ends it."""
    from distributed import Status

    with own_scheduler(host, port) as (cluster, access), scheduler_file(path, access):
        on_start(access.address)
        while cluster.scheduler.status == Status.running:
            time.sleep(_POLL_SECONDS)


def _first_cause(error: BaseException) -> BaseException:
    return _first_cause(error.__cause__) if error.__cause__ else error
