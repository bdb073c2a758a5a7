"""A PyTorch data set of clips of stored flow."""

import os
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

import cv2
import numpy as np
import torch
from torch.utils.data import Dataset, get_worker_info

from flowprep.errors import FlowprepError
from flowprep.limits import MAX_FRAMES, MAX_STRIDE, positive_number, whole_number
from flowprep.store import Sample, StackKey, Store, open_store
from flowprep.store.annotations import in_split
from flowprep.train.framing import Framing, Size, choose_fields

Choice = tuple[str | None, int, float]  # method, stride, γ
_LAYOUTS, _SHORT_RULES = ("fields", "tsn", "i3d"), ("skip", "zeros", "error")


class FlowClips(Dataset[dict[str, Any]]):
    """One clip for each of a store's samples: `segments` snippets of `length` fields.

    An item is a dict:

    - ``flow``: float32 (u, v) in pixels of the clip as it is returned. See `layout`.
    - ``label``: the class number, or -1 if there is none; for a multi-label data set, a float32 vector of 0 and 1.
    - ``index``: the sample's position among those given or chosen, counting skipped ones.
    - ``frames``: (T,) int64, each field's first frame in the video.
    - ``rgb``, if asked for: those frames, uint8, cut and mirrored as the flow is.

    Parameters
    ----------
    store : its folder, or the open store
    split, fold : "train", "val" or "test" of the official split `fold` (by default the first); None is all samples
    samples : these samples, instead of the store's
    method, stride, gamma, scale, remove_dominant : the stack, as for `Video.flow`
    choices : a (method, stride, gamma) for each sample, instead of one for all
    length : fields in a snippet; None is all that the sample has. A sample with fewer loops.
    segments : snippets in a clip, one from each equal part of the sample
    step : frames from one field of a snippet to the next
    resize : the short side, or (width, height). Vectors are scaled with the image.
    crop : a side, or (width, height), cut after resizing
    crop_scales : a random clip's window is one of these times `crop`, and is resized to `crop`
    flip : mirror half of the random clips, negating u
    random : draw times, windows and flips; otherwise clips are central. By default, only for ``split="train"``.
    seed : makes each clip depend only on the seed, `set_epoch` and its index. With None, PyTorch's generator is used.
    bound : clip flow to ± this many pixels and divide by it; pretrained networks expect 20
    layout : with T = segments × length, "fields" is flow (T, 2, H, W) and rgb (T, 3, H, W); "i3d" is (2, T, H, W) and
        (3, T, H, W); "tsn" is (segments, 2 × length, H, W) and each snippet's first frame, (segments, 3, H, W)
    short : a sample with no field at its stride is left out with a warning ("skip"), has "zeros", or is an "error"

    Attributes
    ----------
    samples, skipped : the sample of each item, and those that were too short
    classes : the class names
    """

    def __init__(
        self,
        store: Store | str | os.PathLike[str],
        split: str | None = None,
        *,
        fold: int | str | None = None,
        samples: Sequence[Sample] | None = None,
        method: str | None = None,
        stride: int = 1,
        gamma: float = 1.0,
        scale: float | None = None,
        remove_dominant: bool = False,
        choices: Sequence[Choice] | None = None,
        length: int | None = 10,
        segments: int = 1,
        step: int = 1,
        rgb: bool = False,
        resize: Size | None = None,
        crop: Size | None = None,
        crop_scales: Sequence[float] = (1.0,),
        flip: bool = False,
        random: bool | None = None,
        seed: int | None = None,
        bound: float | None = None,
        layout: str = "fields",
        short: str = "skip",
    ) -> None:
        for name, value, allowed in (("layout", layout, _LAYOUTS), ("short", short, _SHORT_RULES)):
            if value not in allowed:
                raise FlowprepError(f"{name} is {value!r}; use one of {', '.join(allowed)}")
        self.store = store if isinstance(store, Store) else open_store(store)
        self.classes, self.multi_label = self.store.classes, self.store.annotations.multi_label
        self.length = None if length is None else whole_number("length", length, 1, MAX_FRAMES)
        self.segments = whole_number("segments", segments, 1, MAX_FRAMES)
        self.step = whole_number("step", step, 1, MAX_FRAMES)
        self.seed = None if seed is None else whole_number("seed", seed, 0, 2**64)
        self.bound = None if bound is None else positive_number("bound", bound)
        self.rgb, self.layout, self.random = rgb, layout, split == "train" if random is None else random
        if random is None and split is None and (flip or len(crop_scales) > 1):
            self.random = True  # asking for augmentation is asking for random clips
        self._framing = Framing(resize, crop, tuple(crop_scales), flip)
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()  # so that persistent workers see it change

        chosen = in_split(self.store.samples if samples is None else samples, split, fold)
        if choices is not None and len(choices) != len(chosen):
            raise FlowprepError(f"there are {len(choices)} choices for {len(chosen)} samples; give one for each")
        self.samples: list[Sample] = []
        self.skipped: list[Sample] = []
        self._stacks: list[StackKey] = []

        @cache
        def resolve(method: str | None, stride: int, gamma: float) -> StackKey:
            stride = whole_number("stride", stride, 1, MAX_STRIDE)
            return self.store.resolve(stride, gamma, method=method, scale=scale, remove_dominant=remove_dominant)

        stacks = [resolve(*choice) for choice in choices or [(method, stride, gamma)] * len(chosen)]
        self._places = self._locate(chosen, stacks, short)
        if self.skipped:
            first = self.skipped[0].video
            problem = f"{len(self.skipped):,} of {len(chosen):,} samples, such as {first}, are too short for the stride"
            if short == "error" or not self.samples:
                raise FlowprepError(f"{problem}; use a smaller stride, or short='zeros'")
            warnings.warn(f"{problem} and are left out", RuntimeWarning, stacklevel=2)

    def _locate(self, samples: Sequence[Sample], stacks: Sequence[StackKey], short: str) -> np.ndarray:
        """Check every sample now, not hours into training. Returns each item's index, first frame and field count."""
        places, video, loaded_codecs = [], None, set()
        for index, (sample, stack) in enumerate(zip(samples, stacks)):
            video = video if video and video.key == sample.video else self.store[sample.video]
            frames = video.frame_range(sample.span)
            count = stack.length(len(frames))
            if not count and short != "zeros":
                self.skipped.append(sample)
                continue
            if count:
                flow = video.stack(stack)
                if flow.codec not in loaded_codecs:  # a decoder is loaded once here, and not by each forked worker
                    loaded_codecs.add(flow.codec)
                    flow.read([0])
            if self.rgb:
                video.rgb()
            self._framing.sizes(video.width, video.height)
            self.samples.append(sample)
            self._stacks.append(stack)
            places.append((index, min(frames.start, video.frames - 1), count))
        return np.array(places, np.int64)

    def set_epoch(self, epoch: int) -> None:
        """With a `seed`, call this before each epoch, as for DistributedSampler."""
        self._epoch.fill_(whole_number("epoch", epoch, 0, 2**62))

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, item: int) -> dict[str, Any]:
        if get_worker_info() is not None:
            cv2.setNumThreads(0)  # OpenCV's threads do not survive a fork, and the workers fill the cores
        sample, (index, first, count) = self.samples[item], self._places[item].tolist()
        video, random = self.store[sample.video], self._generator(index)
        length = self.length or max(1, -(-count // self.step))
        frames = first + choose_fields(max(1, count), self.segments, length, self.step, random)
        placement = self._framing.place(video.width, video.height, random)
        if count:
            flow = placement.of_flow(video.stack(self._stacks[item]).read(frames.tolist(), placement.window))
        else:
            flow = np.zeros((len(frames), 2, placement.height, placement.width), np.float32)
        if self.bound:
            np.clip(np.divide(flow, np.float32(self.bound), out=flow), -1, 1, out=flow)
        clip = {"flow": torch.from_numpy(flow)}
        if self.rgb:
            shown = frames[::length] if self.layout == "tsn" else frames
            pictures = placement.of_images(video.rgb().read(shown.tolist(), placement.window))
            clip["rgb"] = torch.from_numpy(pictures).permute(0, 3, 1, 2)
        if self.layout == "tsn":
            clip["flow"] = clip["flow"].view(self.segments, 2 * length, *flow.shape[2:])
        elif self.layout == "i3d":
            clip = {name: tensor.transpose(0, 1) for name, tensor in clip.items()}
        return {**clip, "label": self._label(sample), "index": index, "frames": torch.from_numpy(frames)}

    def _generator(self, index: int) -> np.random.Generator | None:
        if not self.random:
            return None
        seed = int(torch.randint(2**62, ())) if self.seed is None else self.seed
        return np.random.default_rng([seed, int(self._epoch), index])

    def _label(self, sample: Sample) -> int | torch.Tensor:
        if not self.multi_label:
            return sample.labels[0] if sample.labels else -1
        vector = torch.zeros(len(self.classes))
        vector[list(sample.labels)] = 1
        return vector
