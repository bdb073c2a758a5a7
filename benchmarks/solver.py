"""The solvers alone, and through `optical_flow` and `correct`. Rates are pairs a second."""

from functools import partial

import cv2
import numpy as np

import flowprep
from benchmarks.common import Setup, main
from flowprep.bench.solver import check_solver, opencv_rates, solver_rate
from flowprep.bench.timing import measure
from flowprep.devices import get_device
from flowprep.methods import CLASSICAL_METHODS, PRESETS, method_spec
from flowprep.pipeline.request import PAPER_STRIDES
from flowprep.video.decode import read_video
from flowprep.video.encode import write_video
from flowprep.video.generated import ACTIONS, generated_clip
from flowprep.video.geometry import GREY, Geometry, View

SIZES = ((64, 48), (455, 256), (640, 480), (854, 480), (1280, 720), (1920, 1080), (3840, 2160))


def workload(setup: Setup, size: tuple[int, int] = (340, 256), frames: int = 65, view: View = GREY) -> list[np.ndarray]:
    return [read_video(clip, Geometry(size), view, stop=frames) for clip in setup.clips]


def standard(setup: Setup) -> None:
    """The first 65 frames of each clip at 340x256 on one GPU, or of every third clip on one core."""
    device = get_device(setup.device, threads=1)
    on_gpu = device.kind == "cuda"
    clips = workload(setup)[:: 1 if on_gpu else 3]
    peers = opencv_rates(clips, [1], cpu_pairs=8)
    for kind, rate in peers.items():
        print(f"OpenCV TV-L1, {kind}, stride 1: {rate}")
    for preset in PRESETS:
        check_solver(device, method_spec("tvl1", preset))
    for strides in ([1], [8], [15], PAPER_STRIDES):
        rates = {}
        for preset in PRESETS if on_gpu or strides == [1] else ("track", "deep"):
            rates[preset] = solver_rate(device, [method_spec("tvl1", preset)], clips, strides, 5 if on_gpu else 3)
        for preset, rate in rates.items():
            ratios = f"{rate.median / rates['deep'].median:.2f}x deep"
            if strides == [1] and device.kind in peers:
                ratios += f", {rate.median / peers[device.kind].median:.0f}x OpenCV"
            print(f"{device.description}, {preset}, strides {list(strides)}: {rate}, {ratios}", flush=True)


def accuracy(setup: Setup) -> None:
    """Mean end-point error in px. The pans are of each clip's first frame, by (d, d / 2); the median clip counts."""
    views = [read_video(clip, Geometry((440, 330)), View(resize="bilinear"), stop=1)[0] for clip in setup.clips]
    for preset in PRESETS:
        solve = partial(flowprep.optical_flow, preset=preset, device=setup.device)
        for path in sorted(setup.clips[0].parents[1].glob("*.npz")):
            arrays = np.load(path)
            names = [key.removesuffix("frames") for key in arrays if key.endswith("/frames")]
            errors = [np.nanmean(np.hypot(*(solve(arrays[f"{n}frames"])[0] - arrays[f"{n}flow"]))) for n in names]
            print(f"{preset}, {path.stem}: {np.mean(errors):.3f}")
        for dx, dy in ((20, 10), (40, 20), (60, 30)):
            flows = [solve(np.stack([v[70:326, 100:], v[70 - dy : 326 - dy, 100 - dx : -dx]]))[0] for v in views]
            errors = [np.hypot(u - dx, v - dy)[:-dy, :-dx].mean() for u, v in flows]
            print(f"{preset}, pan of {dx} px: {np.median(errors):.2f}")


def figures(setup: Setup) -> None:
    """Mean end-point error in px on twelve generated clips, after H.264: on the figure, and over the whole frame."""
    clips = [generated_clip(action, seed=100 + seed) for seed, action in enumerate([*ACTIONS] * 3)]
    videos = []
    for clip in clips:
        write_video(setup.folder / "figure.mp4", clip.frames(16))
        videos.append(read_video(setup.folder / "figure.mp4"))
    for stride in (1, 4, 8, 15):
        for preset in (None, *PRESETS):
            on_figure, overall = [], []
            for clip, frames in zip(clips, videos):
                solve = partial(flowprep.optical_flow, frames[: stride + 1], stride, device=setup.device)
                error = np.hypot(*(clip.flow(0, stride) - (solve(preset=preset)[0] if preset else 0)))
                on_figure.append(error[clip.owners(0) > 0].mean())
                overall.append(error.mean())
            print(f"stride {stride}, {preset or 'no flow at all'}: {np.mean(on_figure):.2f} ({np.mean(overall):.2f})")


def sizes(setup: Setup) -> None:
    device = get_device(setup.device, threads=1)
    for width, height in SIZES:
        pairs = device.batch_pixels * 4 // (width * height * len(setup.clips))
        clips = workload(setup._replace(clips=setup.clips[:: 1 if pairs else 4]), (width, height), min(64, pairs) + 2)
        rates = [f"{p} {solver_rate(device, [method_spec('tvl1', p)], clips, [1], 3)}" for p in PRESETS]
        print(f"{width}x{height}, stride 1: {', '.join(rates)}", flush=True)


def interfaces(setup: Setup) -> None:
    """NumPy in and out, copies included, on all cores or one GPU."""
    frames = np.concatenate(workload(setup, view=View(colour=True)))
    cv2.setNumThreads(-1)
    for method in CLASSICAL_METHODS:
        many = len(frames) if get_device(setup.device).kind == "cuda" and method == "tvl1" else 33

        def rate(count: int, method: str = method) -> object:
            return measure(
                lambda: flowprep.optical_flow(frames[:count], method=method, device=setup.device), count - 1, 3
            )

        print(f"optical_flow, {method}, 340x256 RGB: one pair {rate(2)}, {many - 1} pairs {rate(many)}")
    flow = flowprep.optical_flow(frames[:101], device=setup.device)
    for options in ({}, {"remove_dominant": True}):
        one, all_ = (measure(lambda n=n, o=options: flowprep.correct(flow[:n], 5, **o), n) for n in (1, 100))
        print(f"correct {options}: one field {one}, 100 fields {all_}")


if __name__ == "__main__":
    main(__doc__, [accuracy, figures, standard, sizes, interfaces])
