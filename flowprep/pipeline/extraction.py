"""The main job: videos in, flow in a store."""

import os
import shutil
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from flowprep.errors import FlowprepError
from flowprep.limits import positive_number, whole_number
from flowprep.pipeline.jobs import DEFAULT_TIMEOUT_SECONDS, Outcome, Recipe
from flowprep.pipeline.plan import estimated_bytes, make_plan, raced_keys
from flowprep.pipeline.request import Request, method_specs
from flowprep.pipeline.runner import Observer, Where, plan_run
from flowprep.pipeline.shard_sink import open_shard_sink
from flowprep.store.index import Index
from flowprep.store.records import Failure
from flowprep.store.runs import run_folder
from flowprep.store.settings import Settings, existing_settings, load_settings, record_request, save_settings
from flowprep.store.summary import size_on_disk
from flowprep.units import format_bytes, format_seconds
from flowprep.video.geometry import Geometry
from flowprep.video.inputs import find_sources

PathLike = str | os.PathLike[str]


@dataclass
class Report:
    """What a run did. `done`, `skipped` and `failed` add up to `videos`, except after a dry run."""

    videos: int = 0
    done: int = 0
    skipped: int = 0  # they had all that was asked for
    failures: list[Failure] = field(default_factory=list)
    pairs: int = 0
    seconds: float = 0.0
    store_bytes: int = 0
    dropped_strides: dict[int, int] = field(default_factory=dict)  # stride -> videos too short for it
    notes: list[str] = field(default_factory=list)
    estimated_pairs: int = 0
    estimated_bytes: int = 0
    estimated_seconds: float = 0.0

    @property
    def failed(self) -> int:
        return len(self.failures)

    def add(self, outcomes: Sequence[Outcome]) -> None:
        self.failures = sorted(self.failures + [outcome.failure for outcome in outcomes if outcome.failure])
        self.done += sum(outcome.failure is None for outcome in outcomes)
        self.pairs += sum(outcome.pairs for outcome in outcomes if not outcome.failure)
        self.dropped_strides = dict(sorted(Counter(s for outcome in outcomes for s in outcome.dropped_strides).items()))
        self.notes += [f"{outcome.key}: {note}" for outcome in outcomes for note in outcome.notes]


def extract(
    inputs: Iterable[PathLike] | PathLike,
    store: PathLike,
    *,
    strides: Iterable[int] | int | str | None = None,
    gammas: Iterable[float] | float | None = None,
    scale: float | None = None,
    remove_dominant: bool | None = None,
    methods: Iterable[str] | str | None = None,
    preset: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    size: tuple[int, int] | None = None,
    short_side: int | None = None,
    fps: float | None = None,
    rgb: bool | None = None,
    codec: str | None = None,
    precision: float | None = None,
    dataset: str | None = None,
    annotations: PathLike | None = None,
    root: PathLike | None = None,
    part: tuple[int, int] | None = None,
    retry_failed: bool = False,
    force: bool = False,
    dry_run: bool = False,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    device: str = "auto",
    gpus: Sequence[int] | None = None,
    scheduler: str | None = None,
    client: Any = None,
    observer: Observer | None = None,
) -> Report:
    """Compute what `store` lacks of the flow of `inputs`: videos, folders of them, frame folders or list files.

    The options are those of `flowprep extract`. One that is left out takes the store's value or, for a new store,
    its default. `overrides` is like ``{"tvl1.warps": 5}``, `size` is (width, height) and `part` is (I, N). `client` is
    a Dask client whose workers see the videos and the store under the same paths.

    A video that fails is listed in the report. FlowprepError means that the run could not start or go on.
    """
    started, observer, path = time.monotonic(), observer or Observer(), Path(os.path.abspath(store))
    where, started_ns = Where(device, gpus, scheduler, client), time.time_ns()
    geometry, timeout = Geometry(size, short_side, fps), positive_number("timeout", timeout)
    request = Request(
        strides, gammas, scale, remove_dominant, methods, preset, overrides, geometry, rgb, codec, precision
    )
    inputs = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    listing = None
    if dataset or annotations:
        from flowprep.datasets import read_dataset

        listing = read_dataset(dataset, annotations)
    elif not inputs:
        raise FlowprepError("no input was given; name videos, folders or list files")
    stored = existing_settings(path) if inputs else load_settings(path)
    settings, sources = request.resolve(stored), find_sources(inputs, root)
    if part is not None:
        count = whole_number("the N of --part I/N", part[1], 1, 1_000_000)
        sources = sources[whole_number("the I of --part I/N", part[0], 0, count) % count :: count]
    upgrade = codec is not None or precision is not None
    index = Index(path) if stored else None
    plan = make_plan(sources, index, settings, retry_failed=retry_failed, upgrade=upgrade)
    report = Report(videos=len(sources), skipped=plan.skipped, failures=plan.failures)
    outcomes: list[Outcome] = []

    if not plan.jobs:
        observer.message("Devices: none, as there is no flow to compute")
        if not dry_run and (not stored or os.access(path, os.W_OK)):
            with run_folder(_create(path, request, settings)):
                pass  # entering it clears what dead runs left
    else:
        sink = partial(open_shard_sink, path, codec=settings.codec, precision=settings.precision)
        recipe = Recipe(settings.geometry, method_specs(settings), partial(sink, path), timeout_seconds=timeout)
        with plan_run(plan.jobs, recipe, where, observer) as run:
            report.estimated_pairs, report.estimated_seconds = run.pairs, run.seconds
            report.estimated_bytes = estimated_bytes(run.works, settings)
            if not dry_run:
                observer.message(describe_estimate(report))
                _check_space(path, report.estimated_bytes, force)
                with run_folder(_create(path, request, settings)) as scratch:
                    outcomes = run.execute(replace(recipe, open_sink=partial(sink, scratch)), alive=scratch)
                report.notes += run.gpu_faults.values()
    if not dry_run:
        if plan.jobs or index is None:
            index = Index(path)  # with this run's shards
        index.save()
        raced = {failure.key: Outcome(failure.key, failure) for failure in raced_keys(plan.jobs, index, started_ns)}
        report.add([raced.get(outcome.key, outcome) for outcome in outcomes])
        if listing is not None:
            from flowprep.datasets import attach

            report.notes += attach(path, listing)
        report.store_bytes = size_on_disk(path)
    report.seconds = time.monotonic() - started
    return report


def describe_estimate(report: Report) -> str:
    return (
        f"Estimate: {report.videos - report.skipped - report.failed:,} of {report.videos:,} videos to do, "
        f"{report.estimated_pairs:,} pairs, {format_bytes(report.estimated_bytes)}, "
        f"about {format_seconds(report.estimated_seconds)}"
    )


def _check_space(store: Path, needed_bytes: int, force: bool) -> None:
    free_bytes = shutil.disk_usage(next(folder for folder in (store, *store.parents) if folder.exists())).free
    if needed_bytes > free_bytes and not force:
        raise FlowprepError(
            f"the run needs about {format_bytes(needed_bytes)}, and {format_bytes(free_bytes)} are free; "
            "shrink it with --short-side 256 or --codec jpeg, or start anyway with --force"
        )


def _create(store: Path, request: Request, settings: Settings) -> Path:
    """Make the store if need be, and record the run's settings. If two runs race, the loser checks the winner's."""
    try:
        saved = save_settings(store, settings)
        again = request.resolve(replace(saved, requested=settings.requested))
        if (again.geometry, again.methods) != (settings.geometry, settings.methods):
            raise FlowprepError(f"another run has just made {store} with other settings; run this command again")
        record_request(store, settings.requested)
    except OSError as error:
        raise FlowprepError(f"cannot write to {store}: {error.strerror}") from None
    return store
