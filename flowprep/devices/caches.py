"""Where flowprep keeps what it can work out again."""

import hashlib
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from flowprep.devices.compiling import taking_turns


def user_cache_folder(name: str) -> Path | None:
    """A folder in the user's cache, which may not exist or be writable. None for a user without a home."""
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache_home, "flowprep", name) if os.path.isabs(cache_home) else None


def go_without_an_unwritable_cupy_cache() -> None:
    """Call this before importing CuPy, which fails unless it can make and write to its cache folder."""
    if "cupy" in sys.modules or not find_spec("cupy"):
        return
    folder = _cupy_cache_folder()
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        os.environ["CUPY_CACHE_IN_MEMORY"] = "1"
        os.environ["CUPY_CACHE_DIR"] = os.path.dirname(__file__)  # it must exist, and is not used


def compile_once_with_cupy(compile_or_load: Callable[[], None], identity: str) -> None:
    """Have one process compile, and the others load from CuPy's cache. `identity` is all that the result depends on.

    CuPy does not say what its cache holds, so an empty file is put there for each result.
    """
    marker = Path(_cupy_cache_folder(), f"flowprep-{hashlib.sha256(identity.encode()).hexdigest()[:32]}")
    if os.environ.get("CUPY_CACHE_IN_MEMORY") == "1":
        with taking_turns([]):
            return compile_or_load()
    if not marker.exists():
        with taking_turns([marker.with_suffix(".lock")]):
            if not marker.exists():
                compile_or_load()
                with suppress(OSError):
                    marker.touch()
                return None
    return compile_or_load()


def _cupy_cache_folder() -> str:
    return os.environ.get("CUPY_CACHE_DIR", os.path.expanduser("~/.cupy/kernel_cache"))
