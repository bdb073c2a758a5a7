"""Where flowprep keeps what it can work out again."""

import os
from pathlib import Path


def user_cache_folder(name: str) -> Path | None:
    """A folder in the user's cache, which may not exist or be writable. None for a user without a home."""
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache_home, "flowprep", name) if os.path.isabs(cache_home) else None
