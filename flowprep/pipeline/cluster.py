"""A Dask cluster, flowprep's own or the user's, and running tasks on it."""

import json
import queue
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from flowprep.errors import FaultyGpuError, FlowprepError, RunAbortedError
from flowprep.pipeline.access import dask_security, find_scheduler
from flowprep.pipeline.scheduler import own_scheduler
from flowprep.pipeline.seats import Seat
from flowprep.pipeline.supervisor import Supervisor
from flowprep.pipeline.task import Tell, run_task

_POLL_SECONDS = 0.05
_BACKLOG = 1000  # tasks shown to a user's scheduler, so that an adaptive cluster grows
_CONNECT_SECONDS = 30
_JOIN_SECONDS = 30  # how long a user's cluster may be without workers after one is dropped


class Event(NamedTuple):
    number: int  # what `submit` returned
    kind: str  # "progress", "done", "killed" or "faulty"
    value: Any


class Cluster:
    """Runs tasks in the order given. On flowprep's own workers, each goes to whichever is idle first."""

    def __init__(self, client: Any, supervisor: Supervisor | None = None) -> None:
        self.client, self.supervisor = client, supervisor
        self._topic, self._count = f"flowprep-{uuid.uuid4().hex}", 0
        self._waiting: deque[tuple[int, Callable[[Tell], Any]]] = deque()
        self._futures: dict[int, Any] = {}
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        client.subscribe_topic(self._topic, lambda stamped: self._events.put(Event(*json.loads(stamped[1]))))

    def threads(self) -> int:
        return sum(self.client.nthreads().values())

    def submit(self, work: Callable[[Tell], Any]) -> int:
        self._count += 1
        self._waiting.append((self._count, work))
        return self._count

    def events(self) -> Iterator[Event]:
        """What happens to the tasks, until none is left. A task's own exception is raised."""
        while self._waiting or self._futures:
            if self.supervisor is not None:
                self.supervisor.revive()
            self._dispatch()
            try:
                event = self._events.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            if self.supervisor is not None:
                self.supervisor.deaths = 0
            if event.number not in self._futures:  # it ran twice
                continue
            if event.kind != "progress":
                future = self._futures.pop(event.number)
                if event.kind == "failed":
                    event = self._explain(event.number, future)
                future.release()
            yield event

    def retire(self, worker: str) -> bool:
        """Close the worker at this address, and say whether the cluster has another, or soon gets one."""
        self.client.retire_workers([worker], close_workers=True)
        deadline = time.monotonic() + _JOIN_SECONDS
        while not (others := self.client.nthreads().keys() - {worker}) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return bool(others)

    def close(self) -> None:
        if self.supervisor is None and self.client.status == "running":
            self.client.cancel(list(self._futures.values()))
            self.client.unsubscribe_topic(self._topic)

    def _dispatch(self) -> None:
        if not self._waiting:
            return
        room = (_BACKLOG if self.supervisor is None else len(self.client.cluster.scheduler.workers)) - len(
            self._futures
        )
        for _ in range(min(room, len(self._waiting))):
            number, work = self._waiting.popleft()
            future = self.client.submit(
                run_task, self._topic, number, work, key=f"{self._topic}-{number}", priority=-number
            )
            self._futures[number] = future
            future.add_done_callback(lambda done, number=number: self._on_done(number, done))

    def _on_done(self, number: int, future: Any) -> None:
        if future.status != "finished":
            self._events.put(Event(number, "failed", None))

    def _explain(self, number: int, future: Any) -> Event:
        from distributed import KilledWorker

        if future.status != "error":
            raise RunAbortedError("the scheduler is gone or cancelled the work; run the same command again to resume")
        error = future.exception()
        if isinstance(error, KilledWorker):
            return Event(number, "killed", "its worker process crashed, froze or was killed")
        if isinstance(error, FaultyGpuError):
            return Event(number, "faulty", error)
        if isinstance(error, MemoryError):
            return Event(number, "killed", str(error))
        raise error.with_traceback(future.traceback())


@contextmanager
def local_cluster(seats: Sequence[Seat]) -> Iterator[Cluster]:
    """A scheduler in this process, on loopback, and a worker process for each seat."""
    supervisor = Supervisor()
    with ExitStack() as stack:
        stack.callback(supervisor.stop)
        supervisor.grow(seats)
        from distributed import Client

        # A crash is dealt with at once, by splitting the task, not by trying it three more times.
        dask_cluster, access = stack.enter_context(own_scheduler(allowed_failures=0))
        supervisor.connect(access)
        client = stack.enter_context(Client(dask_cluster, set_as_default=False))
        stack.callback(supervisor.stop)  # first, or the scheduler would wait for them
        yield Cluster(client, supervisor)


@contextmanager
def users_cluster(client: Any, scheduler: str | None) -> Iterator[Cluster]:
    """The cluster of `client`, or of the scheduler with this address or file."""
    with ExitStack() as stack:
        if client is None:
            client = stack.enter_context(_connect(str(scheduler)))
        cluster = Cluster(client)
        stack.callback(cluster.close)
        yield cluster


def _connect(scheduler: str) -> Any:
    from distributed import Client

    access = find_scheduler(scheduler)
    security = dask_security(access.credentials)
    try:
        return Client(access.address, security=security, timeout=_CONNECT_SECONDS, set_as_default=False)
    except TypeError:  # how Dask says that it has no credentials for a tls:// address
        raise FlowprepError(f"the scheduler at {scheduler} asks for credentials; give its file instead") from None
    except (OSError, ValueError) as error:
        raise FlowprepError(f"cannot reach the scheduler at {scheduler}: {error}") from None
