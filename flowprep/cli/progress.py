"""The progress bar: videos, pairs a second and time left. In a log file it is a line every half minute."""

import time
from collections import deque

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from flowprep.cli.text import say
from flowprep.pipeline.runner import Observer
from flowprep.units import format_seconds

_LOG_SECONDS = 30
_RATE_SECONDS = 20


class ProgressBar(Observer):
    def __init__(self) -> None:
        console = Console(stderr=True)
        columns = (BarColumn(), TextColumn("{task.description}"))
        self._bar = (
            Progress(*columns, console=console, transient=True, refresh_per_second=4) if console.is_terminal else None
        )
        self._recent: deque[tuple[float, int]] = deque()
        self._logged = time.monotonic()

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def message(self, text: str) -> None:
        say(text)

    def progress(self, videos: float, total_videos: int, pairs: int, total_pairs: int) -> None:
        now = time.monotonic()
        self._recent.append((now, pairs))
        while len(self._recent) > 2 and now - self._recent[1][0] > _RATE_SECONDS:
            self._recent.popleft()
        since, pairs_then = self._recent[0]
        rate = max(0, pairs - pairs_then) / (now - since) if now > since else 0
        left = f", {format_seconds((total_pairs - pairs) / rate)} left" if rate and pairs < total_pairs else ""
        text = f"{int(videos + 1e-6):,}/{total_videos:,} videos, {rate:,.0f} pairs/s{left}"
        if self._bar:
            if not self._bar.tasks:
                self._bar.add_task(text)
                self._bar.start()
            self._bar.update(
                self._bar.task_ids[0], description=text, completed=pairs, total=max(total_pairs, pairs + 1)
            )
        elif now - self._logged > _LOG_SECONDS:
            self._logged = now
            self.message(text)
