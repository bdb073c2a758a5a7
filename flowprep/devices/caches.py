"""Where flowprep keeps what it can work out again."""

import os
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path


def user_cache_folder(name: str) -> Path | None:
    """A folder in the user's cache, which may not exist or be writable. None for a user without a home."""
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache_home, "flowprep", name) if os.path.isabs(cache_home) else None


def go_without_an_unwritable_cupy_cache() -> None:
    """Call this before importing CuPy, which fails unless it can make and write to its cache folder."""
    if "cupy" in sys.modules or not find_spec("cupy"):
        return
    folder = os.environ.get("CUPY_CACHE_DIR", os.path.expanduser("~/.cupy/kernel_cache"))
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        os.environ["CUPY_CACHE_IN_MEMORY"] = "1"
        os.environ["CUPY_CACHE_DIR"] = os.path.dirname(__file__)  # it must exist, and is not used
