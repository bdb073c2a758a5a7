"""Scenes whose occlusion and camera motion are known. The tests and the benchmarks share them."""

import cv2
import numpy as np

from flowprep.video.decode import read_video
from flowprep.video.geometry import RGB, Geometry
from flowprep.video.layers import Layer, LayeredClip, transform


def true_occlusion(clip, start, stop):
    """(H, W) bool: the pixels of frame `start` that in frame `stop` are out of view, or behind another layer."""
    width, height = clip.size
    y, x = np.rint(np.indices((height, width)) + clip.flow(start, stop)[::-1]).astype(int)
    has_left = (x < 0) | (x >= width) | (y < 0) | (y >= height)
    return has_left | (clip.owners(stop)[y.clip(0, height - 1), x.clip(0, width - 1)] != clip.owners(start))


def f1_score(found, true):
    return 2 * np.count_nonzero(np.logical_and(found, true)) / (np.count_nonzero(found) + np.count_nonzero(true))


def camera(size, dx=0.0, dy=0.0, turn=0.0, zoom=0.0):
    """A background's pose. Each frame, it moves by (dx, dy), and turns and grows about the frame's centre."""
    x, y = (size[0] - 1) / 2, (size[1] - 1) / 2
    step = transform(x + dx, y + dy, turn) @ np.diag([1 + zoom, 1 + zoom, 1]) @ transform(-x, -y)
    return lambda t: np.linalg.matrix_power(step, t)


def sprite_clip(stills, seed):
    """Two bodies with four swinging limbs each, over a drifting background, cut from RGB `stills` of one size."""
    random = np.random.default_rng(seed)
    height, width = stills[0].shape[:2]

    def ellipse(axes, pose):
        outline = cv2.ellipse(np.zeros((height, width), np.float32), (width // 2, height // 2), axes, 0, 0, 360, 1, -1)
        texture, centred = stills[random.integers(len(stills))], transform(-width / 2, -height / 2)
        return Layer(texture, lambda t: pose(t) @ centred, cv2.GaussianBlur(outline, (0, 0), 0.7))

    def limb(body, joint):
        phase, rate, swing = random.uniform((0, 0.1, 0.3), (6.3, 0.3, 0.9))
        return ellipse(
            (7, 26), lambda t: body(t) @ transform(*joint, swing * np.sin(rate * t + phase)) @ transform(0, 22)
        )

    def actor():
        place, speed = random.uniform(0.3, 0.7, 2) * (width, height), random.normal(0, (2.5, 1.0))
        a, b = random.integers((16, 35), (28, 55)).tolist()

        def body(t):
            return transform(*(place + speed * (t - 8)))

        joints = [(-a, -b / 2), (a, -b / 2), (-a / 2, 0.8 * b), (a / 2, 0.8 * b)]
        return [ellipse((a, b), body), *(limb(body, joint) for joint in joints)]

    pan = random.normal(0, 1, 2) * random.integers(2)
    background = Layer(stills[seed % len(stills)], camera((width, height), *pan, *random.normal(0, 0.002, 2)))
    return LayeredClip([background, *actor(), *actor()], (width, height), seed)


def filmed(picture, count, size, seed=0, **move):
    """(count, H, W, 3): an RGB `picture`, mirrored without end, under a `camera` that moves."""
    return np.stack(list(LayeredClip([Layer(picture, camera(size, **move))], size, seed).frames(count)))


def joined(paths, size):
    """The videos' RGB frames at one size, end to end, and the numbers of the fields that span a join."""
    clips = [read_video(path, Geometry(size), RGB) for path in paths]
    return np.concatenate(clips), (np.cumsum([len(clip) for clip in clips[:-1]]) - 1).tolist()
