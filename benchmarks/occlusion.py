"""How well occlusion masks match the truth on layered clips, and what they cost to read.

Usage: python -m benchmarks.occlusion [accuracy] [speed] [--data DATA] [--device cpu|cuda]
"""

import time

import cv2
import numpy as np

import flowprep
from benchmarks.common import Setup, main
from flowprep.video.decode import read_video
from flowprep.video.encode import write_video
from flowprep.video.generated import ACTIONS, generated_clip
from flowprep.video.geometry import RGB, Geometry
from tests.scenes import f1_score, sprite_clip, true_occlusion

SIZE, FRAMES, STRIDES = (340, 256), 17, (1, 4, 8)


def usual_check(forward, backward):
    """The forward-backward check of Sundaram et al. (2010), and whatever leaves the frame."""
    y, x = np.indices(forward.shape[1:], np.float32) + forward[::-1]
    back = np.stack([cv2.remap(plane, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE) for plane in backward])
    has_left = (x < -0.5) | (x > SIZE[0] - 0.5) | (y < -0.5) | (y > SIZE[1] - 0.5)
    return has_left | (((forward + back) ** 2).sum(axis=0) > 0.01 * (forward**2 + back**2).sum(axis=0) + 0.5)


def accuracy(setup: Setup) -> None:
    stills = [read_video(path, Geometry(SIZE), RGB, stop=1)[0] for path in setup.clips]
    families = {
        "sprites": [sprite_clip(stills, seed) for seed in range(20)],
        "figures": [generated_clip(action, SIZE, seed) for seed, action in enumerate([*ACTIONS] * 2)],
    }
    for name, clips in families.items():
        (setup.folder / name).mkdir()
        for number, clip in enumerate(clips):
            write_video(setup.folder / name / f"{number}.mp4", clip.frames(FRAMES), options={"crf": "20"})
        path = setup.folder / f"{name}-flow"
        flowprep.extract(setup.folder / name, path, strides=[*STRIDES, *(-s for s in STRIDES)], device=setup.device)
        store = flowprep.open_store(path)
        for stride in STRIDES:
            true, ours, usual = [], [], []
            for number, clip in enumerate(clips):
                video = store[f"{number}.mp4"]
                for t in range(0, FRAMES - stride, 4):
                    true.append(true_occlusion(clip, t, t + stride))
                    ours.append(video.occlusion(stride)[t])
                    usual.append(usual_check(video.flow(stride)[t], video.flow(-stride)[t]))
            print(
                f"{len(clips)} clips of {name}, stride {stride}: F1 {f1_score(ours, true):.3f}, "
                f"the usual check {f1_score(usual, true):.3f}; {np.mean(true):.1%} of pixels are occluded"
            )


def speed(setup: Setup) -> None:
    path = setup.folder / "speed"
    flowprep.extract(setup.clips[:3], path, strides=[4, -4], size=SIZE, device=setup.device)
    store = flowprep.open_store(path)
    readers = {"a field": lambda video: video.flow(4)[:], "a mask": lambda video: video.occlusion(4)[:]}
    times = {name: [] for name in readers}
    for _ in range(5):
        for name, read in readers.items():
            started = time.process_time()
            count = sum(len(read(store[key])) for key in store)
            times[name].append((time.process_time() - started) / count)
    for name, seconds in times.items():
        print(f"reading {name} at stride 4 takes a core {1000 * np.median(seconds):.2f} ms")


if __name__ == "__main__":
    main(__doc__, [accuracy, speed])
