"""TV-L1 (Zach, Pock and Bischof, 2007), in the variant that OpenCV's CUDA module and so denseflow compute."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from flowprep.devices import Array
from flowprep.devices.base import BORDER, Level
from flowprep.errors import FlowprepError
from flowprep.limits import positive_number, whole_number
from flowprep.methods.base import Memo, Method, Params, Workspace


@dataclass(frozen=True, kw_only=True)
class TvL1Params(Params):
    """`warps` and `iterations` are one number, or one for each level from the finest, with the last repeating."""

    scales: int  # most pyramid levels
    smallest: int  # no level has a side under this many pixels
    warps: int | tuple[int, ...]
    iterations: int | tuple[int, ...]  # per warp
    epsilon: float  # a warp ends when the flow moves less than this, in RMS px; 0 runs every iteration
    mask_outside: bool  # drop the data term where the flow leaves the frame
    step: float = 0.8  # ratio of one level's side to the next finer one's
    tau: float = 0.25
    lambda_: float = 0.15
    theta: float = 0.3

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("scales", self.scales, 1, 99)
        whole_number("smallest", self.smallest, 4, 8192)
        for name, most in (("warps", 100), ("iterations", 10_000)):
            value = getattr(self, name)
            for count in value if isinstance(value, tuple) and value else [value]:
                whole_number(name, count, 1, most)
        if self.epsilon != 0:
            positive_number("epsilon", self.epsilon, 10)
        if not isinstance(self.mask_outside, bool):
            raise FlowprepError(f"mask_outside is {self.mask_outside!r}; use true or false")
        for name, low, high in (("step", 0.25, 0.95), ("tau", 1e-3, 0.25), ("lambda_", 1e-4, 100), ("theta", 1e-3, 10)):
            if positive_number(name, getattr(self, name), high) < low:
                raise FlowprepError(f"{name} is {getattr(self, name)!r}; use a number from {low} to {high}")

    def levels(self, height: int, width: int) -> list[Level]:
        """The pyramid's levels, finest first."""
        sizes = [(width, height)]
        while len(sizes) < self.scales:
            w, h = (round(side * self.step) for side in sizes[-1])
            if min(w, h) < self.smallest or w == sizes[-1][0] or h == sizes[-1][1]:
                break
            sizes.append((w, h))
        return [
            Level(
                width=w,
                height=h,
                warps=_at_level(self.warps, index),
                iterations=_at_level(self.iterations, index),
                mask_outside=self.mask_outside,
                lambda_theta=float(self.lambda_ * self.theta),
                theta=float(self.theta),
                tau_over_theta=self.tau / self.theta,
                tolerance=float(self.epsilon**2 * w * h),
                zoom=1 / self.step,
            )
            for index, (w, h) in enumerate(sizes)
        ]


def _at_level(schedule: int | tuple[int, ...], index: int) -> int:
    return int(schedule[min(index, len(schedule) - 1)] if isinstance(schedule, tuple) else schedule)


class TvL1(Method):
    presets: ClassVar[dict[str, Any]] = {
        "deep": TvL1Params(scales=99, smallest=8, warps=3, iterations=16, epsilon=0, mask_outside=True),
        "denseflow": TvL1Params(
            scales=5, smallest=16, warps=5, iterations=300, epsilon=0.01, mask_outside=False, resize="bilinear"
        ),
    }

    def __init__(self, params: TvL1Params, workspace: Workspace) -> None:
        super().__init__(params, workspace)
        self.levels = params.levels(workspace.height, workspace.width)
        # A spare slot, because vector loads on the CPU reach a few floats past the last image.
        self.images = [
            self.device.xp.empty((workspace.slots + 1, *_padded_shape(level)), np.float32)[:-1] for level in self.levels
        ]

    @classmethod
    def memory_bytes(cls, params: TvL1Params, height: int, width: int) -> tuple[int, int]:
        pyramid = sum(rows * columns for rows, columns in map(_padded_shape, params.levels(height, width)))
        return 4 * pyramid, 28 * height * width  # the result, two levels' flow and the kernels' mailboxes

    @classmethod
    def seconds_per_megapixel(cls, params: TvL1Params, device_kind: str) -> float:
        warp_cost, typical_iterations = 6, 40  # in iterations; the second is where the stop test tends to end a warp
        work = sum(
            level.width * level.height * level.warps
            * (warp_cost + (min(level.iterations, typical_iterations) if level.tolerance else level.iterations))
            for level in params.levels(1000, 1000)
        )  # fmt: skip
        return work * (4e-12 if device_kind == "cuda" else 5e-10)

    def prepare(self, frames: Array, slots: np.ndarray, memo: Memo) -> None:
        device, on_device = self.device, self.device.upload(slots)

        def build_pyramids(part: slice) -> None:
            finer: tuple[Any, ...] = ()
            for level, images in zip(self.levels, self.images):
                target = (on_device[part], images, level.width, level.height)
                items = (images.shape[1] * images.shape[2], part.stop - part.start)
                if finer:
                    device.run("pyramid.shrink", *finer, *target, level.zoom, items=items)
                else:
                    device.run("pyramid.widen", frames[part], *target, items=items)
                finer = (images, level.width, level.height)

        device.in_parallel(build_pyramids, device.split(len(slots), self.workspace.height * self.workspace.width))

    def solve(self, pairs: np.ndarray, memo: Memo) -> Array:
        device, xp, height, width = self.device, self.device.xp, self.workspace.height, self.workspace.width
        on_device, result = device.upload(pairs), xp.empty((len(pairs), 2, height, width), np.float32)

        def coarse_to_fine(part: slice) -> None:
            these = on_device[part]
            flow = xp.empty((len(these), 2, 0, 0), np.float32)
            for level, images in zip(self.levels[::-1], self.images[::-1]):
                coarse, shape = flow, (len(these), 2, level.height, level.width)
                flow = result[part] if level is self.levels[0] else xp.empty(shape, np.float32)
                device.solve_level(level, images, these, coarse, flow)

        device.in_parallel(coarse_to_fine, device.split(len(pairs), height * width))
        return result


def _padded_shape(level: Level) -> tuple[int, int]:
    return level.height + 2 * BORDER, level.width + 2 * BORDER
