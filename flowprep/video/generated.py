"""Made-up clips with known motion, for the demo and the benchmark: a textured figure before a drifting scene."""

import os
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from flowprep.video.encode import write_video

ACTIONS = ("slide", "bounce", "spin", "approach")


def generated_frames(
    action: str, count: int, size: tuple[int, int] = (340, 256), seed: int = 0
) -> Iterator[np.ndarray]:
    """`count` RGB frames of one of ACTIONS."""
    random, (width, height) = np.random.default_rng(seed), size
    scene, figure = _texture(random, width, height, 110), _texture(random, width, height, 170)
    outline = np.zeros((height, width), np.uint8)
    cv2.ellipse(outline, (width // 2, height // 2), (height // 7, height // 4), 0, 0, 360, 255, -1, cv2.LINE_AA)
    drift, phase = random.uniform(-0.0012, 0.0012, 2) * height, random.uniform(0, 0.5)
    for t in range(count):
        swing = np.sin(t / 25 + phase - 0.8)
        angle, zoom = 1.5 * t * (action == "spin"), 1 + 0.45 * swing * (action == "approach")
        pose = cv2.getRotationMatrix2D((width / 2, height / 2), angle, zoom)
        pose[:, 2] += 0.22 * width * swing * (action == "slide"), 0.2 * height * swing * (action == "bounce")
        camera = np.column_stack([np.eye(2), drift * t])
        behind = cv2.warpAffine(scene, camera, size, borderMode=cv2.BORDER_REFLECT)
        cover = cv2.warpAffine(outline, pose, size).astype(np.float32) / 255
        yield cv2.blendLinear(cv2.warpAffine(figure, pose, size), behind, cover, 1 - cover)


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
            write_video(paths[-1], clip, options={"crf": "23", "preset": "veryfast"})
    return paths


def _texture(random: np.random.Generator, width: int, height: int, brightness: int) -> np.ndarray:
    """Noise with detail at every scale, as natural images have."""
    image = np.zeros((height, width, 3), np.float32)
    for cells, strength in ((4, 26), (12, 18), (36, 14), (108, 10)):
        shape = (cells, max(1, cells * width // height))
        noise = random.standard_normal((*shape, 1)) + 0.5 * random.standard_normal((*shape, 3))
        image += strength * cv2.resize(noise.astype(np.float32), (width, height), interpolation=cv2.INTER_CUBIC)
    return np.clip(image + brightness, 0, 255).astype(np.uint8)
