"""One task's work: frames stream through a window, and pairs are solved in batches across strides and clips."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from flowprep.devices import Device, is_out_of_memory
from flowprep.devices.base import slices
from flowprep.methods.base import Memo
from flowprep.methods.window import OutOfMemoryError, Window
from flowprep.pipeline.jobs import Clip, Job, Outcome, Recipe, Sink
from flowprep.pipeline.output import Output
from flowprep.pipeline.prefetch import Chunk, Prefetcher
from flowprep.store.records import RGB_STACK, Failure, StackKey
from flowprep.video.geometry import View

Result = TypeVar("Result")
OnProgress = Callable[[int, int], None]  # given the jobs ended and the pairs solved so far

_BUFFER_BYTES = {"cpu": (16 << 20, 16 << 20), "cuda": (96 << 20, 192 << 20)}  # decoded frames, packed fields
_SPARE_DEVICE_BYTES = 3 << 30


def run_jobs(
    jobs: Sequence[Job], recipe: Recipe, device: Device, cores: int, on_progress: OnProgress = lambda jobs, pairs: None
) -> list[Outcome]:
    """Compute `jobs` into the recipe's sink, decoding and compressing on `cores` threads each."""
    input_bytes, output_bytes = _BUFFER_BYTES[device.kind]
    with recipe.open_sink() as sink:
        output = Output(sink, cores, output_bytes)
        try:
            engine = _Engine(jobs, recipe, device, sink, output, on_progress)
            with closing(Prefetcher(jobs, recipe, engine.views, cores, input_bytes)) as clips:
                for clip, chunks in clips:
                    engine.consume(clip, chunks)
            engine.flush()
        except BaseException as error:
            output.close(error)
            raise
        output.close()
    return engine.outcomes


class _Stretch(NamedTuple):
    """Frames `start` to `stop` of a clip. Its frame t is the window's frame t + `offset`."""

    clip: Clip
    start: int
    stop: int
    offset: int


class _Run(NamedTuple):
    """Fields `start` to `stop` of a clip at one stride."""

    clip: Clip
    stride: int
    start: int
    stop: int
    offset: int

    def pairs(self) -> np.ndarray:
        earlier = np.arange(self.start, self.stop)[:, None] + self.offset
        return earlier + ((0, self.stride) if self.stride > 0 else (-self.stride, 0))


class _Engine:
    def __init__(
        self, jobs: Sequence[Job], recipe: Recipe, device: Device, sink: Sink, output: Output, on_progress: OnProgress
    ) -> None:
        self.device, self.sink, self.output, self.on_progress = device, sink, output, on_progress
        stacks = {stack for each in {job.stacks for job in jobs} for stack in each}
        self.flow_stacks = sorted(stacks - {RGB_STACK})
        self.strides = sorted({stack.stride for stack in self.flow_stacks})
        self.methods = [recipe.methods[name] for name in sorted({stack.method for stack in self.flow_stacks})]
        wanted = {method.name: View(method.cls.colour, method.params.resize) for method in self.methods}
        wanted |= {RGB_STACK.method: View(True, recipe.frames_resize)} if RGB_STACK in stacks else {}
        self.views = sorted(set(wanted.values()))
        self.view_of = {name: self.views.index(view) for name, view in wanted.items()}
        self.window: Window | None = None
        self.most_pairs = 1 << 30  # halved whenever the device runs out of memory
        self.chunks: list[Chunk] = []
        self.stretches: list[_Stretch] = []
        self.ending: list[Clip] = []  # decoded to their end, and waiting for the batch
        self.queued_until: dict[tuple[int, StackKey], int] = {}
        self.outcomes: list[Outcome] = []
        self.pairs = 0

    def consume(self, clip: Clip, chunks: Iterator[Chunk]) -> None:
        position = clip.job.start
        for chunk in chunks:
            if RGB_STACK in clip.job.stacks:
                self._emit_frames(clip, position, chunk[self.view_of[RGB_STACK.method]])
            if self.methods and not clip.failure:
                self._gather(clip, position, chunk)
            position += len(chunk[0])
        self.ending.append(clip)
        if not self.stretches:
            self.flush()

    def flush(self) -> None:
        """Solve every pair that ends in the gathered frames, and finish the clips that waited for that."""
        if self.window and self.stretches:
            self._shrinking(partial(self._push, self.window))
            runs = list(self._runs())
            while runs:
                runs = self._shrinking(partial(self._solve_some, self.window, runs))
        self.chunks, self.stretches, self.queued_until = [], [], {}
        for clip in self.ending:
            self.outcomes.append(Outcome.of(clip))
            self.output.then(partial(self.sink.end, clip))
        self.ending = []
        self.on_progress(len(self.outcomes), self.pairs)

    def _emit_frames(self, clip: Clip, position: int, frames: np.ndarray) -> None:
        count = len(frames) if clip.job.stop is None else min(len(frames), clip.job.stop - position)
        self.output.wait_for_room()
        self.output.put(clip, RGB_STACK, position, lambda: frames, range(max(0, count)), frames[0].nbytes)
        self.on_progress(len(self.outcomes), self.pairs)

    def _gather(self, clip: Clip, position: int, chunk: Chunk) -> None:
        height, width = chunk[0].shape[1:3]
        if self.window is None or (self.window.workspace.height, self.window.workspace.width) != (height, width):
            self.flush()
            self.window = None
            self.device.release_memory(_SPARE_DEVICE_BYTES)
            try:
                self.window = self._shrinking(partial(self._new_window, height, width))
            except OutOfMemoryError as error:
                clip.failure = Failure(clip.job.source.key, "solve", str(error))
                return
        while len(chunk[0]):
            gathered = sum(stretch.stop - stretch.start for stretch in self.stretches)
            count = min(len(chunk[0]), self.window.batch_frames - gathered)
            self.chunks.append([frames[:count] for frames in chunk])
            if self.stretches and self.stretches[-1].clip is clip:
                self.stretches[-1] = self.stretches[-1]._replace(stop=position + count)
            else:
                self.stretches.append(
                    _Stretch(clip, position, position + count, self.window.pushed + gathered - position)
                )
            chunk, position = [frames[count:] for frames in chunk], position + count
            if gathered + count == self.window.batch_frames:
                self.flush()

    def _new_window(self, height: int, width: int) -> Window:
        shape = {"reach": max(map(abs, self.strides)), "pairs_per_frame": len(self.strides)}
        return Window(self.device, self.methods, height, width, most_pairs=self.most_pairs, **shape)

    def _shrinking(self, step: Callable[[], Result]) -> Result:
        """Run `step`, again with half the batch each time that the device runs out of memory."""
        while True:
            try:
                return step()
            except OutOfMemoryError:
                raise
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                tried = min(self.most_pairs, self.window.batch_pairs if self.window else 4096)
                if tried == 1:
                    raise OutOfMemoryError(f"the device has no memory for even one pair: {error}") from None
            self.most_pairs = tried // 2
            self.device.release_memory()

    def _push(self, window: Window) -> None:
        last, xp = self.stretches[-1], self.device.xp
        views = {self.view_of[method.name] for method in self.methods}
        frames = {view: xp.concatenate([self.device.upload(chunk[view]) for chunk in self.chunks]) for view in views}
        missing = last.stop + last.offset - window.pushed  # fewer than all, if an earlier try ran out of memory
        for part in slices(missing, self.most_pairs):
            window.push({method.name: frames[self.view_of[method.name]][-missing:][part] for method in self.methods})

    def _runs(self) -> Iterator[_Run]:
        for clip, start, stop, offset in self.stretches:
            job = clip.job
            for stride in sorted({stack.stride for stack in job.stacks if stack != RGB_STACK}):
                first, end = max(job.start, start - abs(stride)), stop - abs(stride)
                end = end if job.stop is None else min(end, job.stop)
                if first < end:
                    yield _Run(clip, stride, first, end, offset)

    def _solve_some(self, window: Window, runs: list[_Run]) -> list[_Run]:
        """Solve one batch from the front of `runs` with every method, and return the rest."""
        batch, rest, room = [], [], min(window.batch_pairs, self.most_pairs)
        for run in runs:
            cut = min(run.stop, run.start + room)
            room -= cut - run.start
            batch += [run._replace(stop=cut)] if run.start < cut else []
            rest += [run._replace(start=cut)] if cut < run.stop else []
        memo: Memo = {}
        solved = [run for method in self.methods for run in self._solve(window, method.name, batch, memo)]
        for run in solved:
            run.clip.pairs += run.stop - run.start
            self.pairs += run.stop - run.start
        return rest

    def _solve(self, window: Window, method: str, batch: list[_Run], memo: Memo) -> list[_Run]:
        runs = [run for run in batch if any(stack[:2] == (method, run.stride) for stack in run.clip.job.stacks)]
        if not runs:
            return runs
        flow = window.solve(method, np.concatenate([run.pairs() for run in runs]), memo)
        for correction in sorted({stack.correction for stack in self.flow_stacks if stack.method == method}):
            self.output.wait_for_room()
            packed = self.sink.pack(self.device, correction, flow)
            on_host, row = self.device.download_later(packed), 0
            for run in runs:
                stack, rows = StackKey.of(method, run.stride, correction), range(row, row + run.stop - run.start)
                # A batch that is tried again after running out of memory may have been queued in part.
                start = max(run.start, self.queued_until.get((id(run.clip), stack), 0))
                if stack in run.clip.job.stacks and start < run.stop:
                    self.output.put(
                        run.clip, stack, start, on_host, rows[start - run.start :], packed.nbytes // len(flow)
                    )
                    self.queued_until[id(run.clip), stack] = run.stop
                row = rows.stop
        return runs
