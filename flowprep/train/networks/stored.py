"""Training and running a flow network on a store's samples. Each sample may have a stack of its own."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from flowprep.devices.hardware import count_cores, free_memory_bytes
from flowprep.errors import FlowprepError
from flowprep.store import Sample, StackKey, Store
from flowprep.train.clips import FlowClips
from flowprep.train.networks.loop import classification_loss, fit, mixed_precision, torch_device
from flowprep.train.networks.recipe import BOUND_PX, Network, NetworkOptions, Recipe
from flowprep.train.networks.views import Clips, as_input, plan_clips
from flowprep.train.workspace import Workspace

Item = tuple[int, StackKey]  # a position in the protocol's samples, and the flow to show of it
_MOST_WORKERS = 12


def fields_of(store: Store, sample: Sample, stride: int) -> range:
    """The fields that lie within `sample`. It is empty if the sample is too short for `stride`."""
    frames = store[sample.video].frame_range(sample.span)
    return range(frames.start, frames.stop - stride)


def long_enough(work: Workspace, items: Iterable[Item]) -> list[Item]:
    return [(n, key) for n, key in items if fields_of(work.store, work.protocol.samples[n], key.stride)]


def network_file(work: Workspace, recipe: Recipe, items: Sequence[Item]) -> Path:
    """Where the network that is trained on `items` belongs."""
    return work.file(recipe.network, recipe, work.facts([n for n, _ in items], labels=True), work.flow_facts(items))


def train_network(
    work: Workspace, options: NetworkOptions, recipe: Recipe, items: Sequence[Item], label: str
) -> Network:
    """The network at `network_file`. Samples that are too short for their stride are left out."""

    def loss(network: Network, flow: Tensor, targets: Tensor) -> Tensor:
        with mixed_precision(flow.device):
            return classification_loss(network(flow), targets, work.protocol.multi_label)

    def batches(start: int) -> Iterable[Sequence[Tensor]]:
        clips = _TrainingClips(work, recipe, long_enough(work, items))
        return _loader(work, recipe, clips, batch_sampler=recipe.schedule.draws(len(clips), work.seed, start))

    def build() -> Network:
        return options.build(recipe, len(work.protocol.classes))

    return fit(work, network_file(work, recipe, items), label, build, [loss], batches, recipe.schedule)


def apply_to_items(
    work: Workspace,
    recipe: Recipe,
    items: Sequence[Item],
    function: Callable[[Clips], np.ndarray],
    label: str,
    *,
    thorough: bool,
) -> np.ndarray:
    """`function` of each item's test clips, stacked. A sample that is too short for its stride has zero flow."""
    loader = _loader(work, recipe, _TestClips(work, recipe, items, thorough), batch_size=None)
    return np.stack([function(clips) for clips in work.counted(label, loader, len(items))])


class _TrainingClips(Dataset[tuple[Tensor, Tensor]]):
    """A random clip and its targets for each (epoch, item), the same in whichever process it is made."""

    def __init__(self, work: Workspace, recipe: Recipe, items: Sequence[Item]) -> None:
        if not items:
            raise FlowprepError("no training video is long enough for the stride; use a smaller one")
        by_stack = defaultdict(list)
        for position, key in items:
            by_stack[key].append(position)
        self._seed, self._targets = work.seed, work.protocol.targets
        self._places: list[tuple[FlowClips, int, int]] = []
        framing: dict[str, Any] = {"resize": recipe.short_side, "crop": recipe.crop, "flip": recipe.flip}
        for key, positions in by_stack.items():
            options: dict[str, Any] = (
                key._asdict() | framing | {"length": recipe.fields, "bound": BOUND_PX, "random": True}
            )
            clips = FlowClips(work.store, samples=work.samples(positions), **options)
            self._places += [(clips, n, position) for n, position in enumerate(positions)]

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, draw: tuple[int, int]) -> tuple[Tensor, Tensor]:
        epoch, item = draw
        clips, n, position = self._places[item]
        clips.seed = self._seed << 64 | epoch << 32 | item  # not `set_epoch`: workers are in different epochs at once
        return clips[n]["flow"], torch.from_numpy(self._targets[position]).float()


class _TestClips(Dataset[Clips]):
    def __init__(self, work: Workspace, recipe: Recipe, items: Sequence[Item], thorough: bool) -> None:
        self._store, self._recipe, self._thorough = work.store, recipe, thorough
        self._items = [(work.protocol.samples[position], key) for position, key in items]

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, item: int) -> Clips:
        (sample, key), recipe = self._items[item], self._recipe
        fields = fields_of(self._store, sample, key.stride)
        wanted, rows = plan_clips(recipe, max(1, len(fields)), thorough=self._thorough)
        if fields:
            flow = self._store[sample.video].stack(key).read((fields.start + wanted).tolist())
        else:
            flow = np.zeros((1, 2, recipe.short_side, recipe.short_side), np.float32)
        return Clips(as_input(recipe, flow), torch.from_numpy(rows))


def _loader(work: Workspace, recipe: Recipe, data: Dataset[Any], **options: Any) -> DataLoader[Any]:
    on_gpu, workers = torch_device(work.device).type == "cuda", work.workers
    if workers is None:  # on the CPU, the network itself fills the cores
        batch_bytes = recipe.schedule.batch * recipe.fields * recipe.crop**2 * 8  # a worker holds up to three
        affordable = free_memory_bytes() // 2 // (3 * batch_bytes)
        workers = min(_MOST_WORKERS, count_cores() - 1, affordable) if on_gpu else 0
    pinned = on_gpu and workers > 0
    if workers and sys.platform == "linux":  # by default, Python 3.14's workers would each import PyTorch again
        options["multiprocessing_context"] = "fork"
    return DataLoader(data, num_workers=workers, pin_memory=pinned, worker_init_fn=_one_thread, **options)


def _one_thread(worker: int) -> None:
    cv2.setNumThreads(0)  # OpenCV's threads do not survive a fork
