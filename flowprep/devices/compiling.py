"""Having one process compile a kernel while the others wait for it, and saying that kernels are being compiled."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

COMPILING_MESSAGE = "Compiling kernels. They are cached, so later runs start sooner"

_PATIENCE_SECONDS = 60  # the other process may have been suspended
_listeners: list[Callable[[], None]] = []


@contextmanager
def listening(on_compiling: Callable[[], None]) -> Iterator[None]:
    """Call `on_compiling`, on any thread, the first time that this process lacks a compiled kernel."""
    unheard = threading.Lock()

    def listener() -> None:
        if unheard.acquire(blocking=False):
            on_compiling()

    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@contextmanager
def taking_turns(lock_files: Sequence[Path]) -> Iterator[None]:
    """Tell the listeners, and hold the first of `lock_files` that can be locked. With none, work may be done twice."""
    for listener in _listeners.copy():
        listener()
    with ExitStack() as stack:
        for path in lock_files:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(path, timeout=_PATIENCE_SECONDS))
                stack.callback(_remove, path)  # whoever still waits for it finds the kernel in the cache
                break
            except TimeoutError:
                break
            except (OSError, NotImplementedError):
                continue
        yield


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
