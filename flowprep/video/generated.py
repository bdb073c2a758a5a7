"""Made-up clips with known flow, for the demo, the tests and the benchmarks: a jointed figure in a drifting scene."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from flowprep.video.encode import write_video
from flowprep.video.layers import Layer, LayeredClip, noise_texture, transform

Pose = Callable[[int], np.ndarray]


class Action(NamedTuple):
    """How a figure moves. Angles are in radians, from hanging straight down."""

    travel: float = 0  # to and fro, as a share of the frame's width
    hop: float = 0  # with each swing of the limbs, as a share of the frame's height
    turn: float = 0  # a frame
    spread: float = 0.2  # of the arms at rest; the legs take less
    swing: float = 0.5
    opposed: bool = False  # one side's limbs swing out as the other's swing in


ACTIONS = {
    "cartwheel": Action(travel=0.2, turn=0.04, spread=2.2, swing=0.1),
    "jump": Action(hop=0.06, spread=1.2, swing=0.8),
    "signal": Action(spread=1.9, swing=0.7, opposed=True),
    "walk": Action(travel=0.3, hop=0.005, spread=0.45, swing=0.35),
}


def generated_clip(action: str, size: tuple[int, int] = (340, 256), seed: int = 0) -> LayeredClip:
    """A clip of any length in which a figure performs one of ACTIONS. `size` is (width, height)."""
    random = np.random.default_rng(seed)
    drift_x, drift_y = random.uniform(-0.002, 0.002, 2) * size[1]
    scene = Layer(noise_texture(random, *size, brightness=105), lambda t: transform(drift_x * t, drift_y * t))
    return LayeredClip([scene, *_figure(random, ACTIONS[action], *size)], size, seed)


def generated_frames(
    action: str, count: int, size: tuple[int, int] = (340, 256), seed: int = 0
) -> Iterator[np.ndarray]:
    """The first `count` RGB frames of `generated_clip`."""
    return generated_clip(action, size, seed).frames(count)


def write_generated_clips(
    folder: str | os.PathLike[str], per_action: int = 2, frames: int = 60, size: tuple[int, int] = (340, 256)
) -> list[Path]:
    """Write H.264 clips to `folder`/action/action_N.mp4."""
    paths: list[Path] = []
    for action in ACTIONS:
        Path(folder, action).mkdir(parents=True, exist_ok=True)
        for number in range(per_action):
            paths.append(Path(folder, action, f"{action}_{number}.mp4"))
            clip = generated_frames(action, frames, size, seed=len(paths))
            write_video(paths[-1], clip, options={"crf": "20", "preset": "veryfast"})
    return paths


def _figure(random: np.random.Generator, action: Action, width: int, height: int) -> list[Layer]:
    """Legs, torso, head and arms. Their sizes are shares of the frame's height."""
    tempo = random.uniform(0.14, 0.22)  # radians a frame
    phase = random.uniform(0, 2 * np.pi)
    setting_out = random.uniform(-0.9, -0.6)

    def beat(t: int) -> float:
        return np.sin(tempo * t + phase)

    def torso(t: int) -> np.ndarray:
        x = width * (0.5 + action.travel * np.sin(t / 35 + setting_out))
        y = height * (0.45 - action.hop * beat(t))
        return transform(x, y, action.turn * t)

    def part(pose: Pose, half_width: float, half_length: float, down: float = 0) -> Layer:
        """An ellipse whose centre is `down` from the origin of `pose`."""
        axes = (max(1, round(half_width * height)), max(1, round(half_length * height)))
        centre = (axes[0] + 2, axes[1] + 2)
        outline = np.zeros((2 * centre[1] + 1, 2 * centre[0] + 1), np.float32)
        cv2.ellipse(outline, centre, axes, 0, 0, 360, 1, cv2.FILLED)
        texture = noise_texture(random, *outline.shape[::-1], brightness=random.uniform(150, 195))
        offset = transform(-centre[0], down * height - centre[1])
        return Layer(texture, lambda t: pose(t) @ offset, cv2.GaussianBlur(outline, (3, 3), 0.7))

    def limb(side: int, joint: tuple[float, float], share: float, half_width: float, length: float) -> list[Layer]:
        """An upper and a lower segment, which make `share` of the action's spread and swing."""

        def swing(t: int) -> float:
            return action.swing * beat(t) * (side if action.opposed else 1)

        def upper(t: int) -> np.ndarray:
            angle = -side * share * (action.spread + swing(t))
            return torso(t) @ transform(side * joint[0] * height, joint[1] * height, angle)

        def lower(t: int) -> np.ndarray:
            return upper(t) @ transform(0, length * height, -side * 0.5 * swing(t))

        return [part(pose, half_width, 0.62 * length, down=length / 2) for pose in (upper, lower)]

    legs = [layer for side in (-1, 1) for layer in limb(side, (0.04, 0.1), 0.4, 0.034, 0.15)]
    arms = [layer for side in (-1, 1) for layer in limb(side, (0.06, -0.1), 1, 0.026, 0.12)]
    return [*legs, part(torso, 0.08, 0.15), part(torso, 0.048, 0.06, down=-0.2), *arms]
