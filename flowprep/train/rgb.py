"""Each sample's RGB features: from a frozen pretrained model, cached in the store, or from the user's own file."""

import os
import uuid
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch

from flowprep.errors import FlowprepError, VideoError
from flowprep.paths import refuse_urls
from flowprep.slicing import slices
from flowprep.store import RGB_STACK, Sample
from flowprep.train.cache import ARRAYS_FOLDER, Arrays, digest, identities, load_arrays, save_arrays
from flowprep.train.footage import Footage
from flowprep.train.needs import require_stacks
from flowprep.train.workspace import Workspace

BACKBONES = {"full": "microsoft/xclip-base-patch32", "small": "facebook/dinov2-small"}
_SAMPLES_PER_FILE = 256


@dataclass(frozen=True)
class RgbSource:
    """A `backbone`'s Hugging Face name or folder, or a file of `features`."""

    backbone: str | None = None
    features: Path | None = None

    @classmethod
    def choose(cls, model_size: str, backbone: str | None = None, features: Path | None = None) -> "RgbSource":
        refuse_urls(backbone, features)
        if backbone and features:
            raise FlowprepError("--backbone and --features contradict each other; give one")
        if features:
            return cls(features=Path(os.path.abspath(features)))
        backbone = backbone or BACKBONES[model_size]
        return cls(os.path.abspath(backbone) if os.path.isdir(backbone) else backbone)

    def __str__(self) -> str:
        return self.backbone or f"the file {self.features}"

    def check(self, work: Workspace) -> None:
        """Fail now if the store or the file lacks something."""
        if self.features:
            self.load(work)
        else:
            require_stacks(work.store, work.protocol, [RGB_STACK])

    def load(self, work: Workspace) -> np.ndarray:
        """(samples, channels, steps) float32. Samples that no split uses are zero."""
        used = work.protocol.used
        samples = work.samples(used)
        rows = _from_file(self.features, samples) if self.features else _from_backbone(work, str(self), samples)
        features = np.zeros((len(work.protocol.samples), *rows[0].shape), np.float32)
        features[used] = rows
        return features

    def to_json(self, features: np.ndarray) -> dict[str, Any]:
        """What `footage_features` needs."""
        return {"backbone": self.backbone, "shape": features.shape[1:]}


def feature_key(sample: Sample) -> str:
    """A sample's name in a features file: "golf/a.avi", or with a span, "golf/a.avi@2.5-7"."""
    return f"{sample.video}@{sample.span.start:.10g}-{sample.span.stop:.10g}" if sample.span else sample.video


def footage_features(footage: Footage) -> np.ndarray:
    """(1, channels, steps) for a new video, made as its run's were."""
    settings = footage.run.settings["rgb"]
    if footage.features:
        arrays, path = _read(footage.features), footage.path.absolute().as_posix()
        is_its_own = len(arrays) == 1 and not footage.is_one_of_several
        named = [key for key in arrays if path.endswith(f"/{key}") or is_its_own]
        if not named:
            raise VideoError("read", f"{footage.features} has no key that {path} ends in")
        features = _checked(footage.features, max(named, key=len), arrays)
    elif settings["backbone"]:
        from flowprep.train.backbone import Backbone

        count, backbone = footage.count_frames(), Backbone(settings["backbone"], footage.device)
        wanted, order = np.unique(backbone.choose_frames(range(count)), return_inverse=True)
        features = backbone(np.concatenate(list(footage.pick(footage.frames(), wanted)))[order])[:, None]
    else:
        raise FlowprepError(
            f"{footage.run.path} was trained on features from a file; give this video's with --features"
        )
    if list(features.shape) != settings["shape"]:
        raise FlowprepError(f"the RGB features have shape {features.shape}, and the run's {tuple(settings['shape'])}")
    return features[None]


def _from_backbone(work: Workspace, name: str, samples: list[Sample]) -> list[np.ndarray]:
    files = sorted(Path(name).glob("*.*")) if os.path.isdir(name) else []
    version = digest(name, [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files])
    shared, own = work.store.path / "features" / version, work.folder / ARRAYS_FOLDER / f"rgb-{version}"
    known: Arrays = {}
    for path in sorted([*shared.glob("*.safetensors"), *own.glob("*.safetensors")]):
        known |= load_arrays(path)
    names = identities(work.store, samples)
    missing = [(identity, sample) for identity, sample in dict(zip(names, samples)).items() if identity not in known]
    if missing:
        from flowprep.train.backbone import Backbone  # transformers takes seconds to import

        work.say(f"RGB features: {len(missing):,} videos through {name}")
        backbone, folder = Backbone(name, work.device), shared if os.access(work.store.path, os.W_OK) else own
        progress = work.progress("RGB features", len(missing), "videos")
        for part in slices(len(missing), _SAMPLES_PER_FILE):
            for done, (identity, sample) in enumerate(missing[part], part.start + 1):
                video = work.store[sample.video]
                frames = video.frame_range(sample.span) or range(video.frames)[-1:]
                known[identity] = backbone(video.rgb().read(backbone.choose_frames(frames)))
                if progress.is_due():
                    progress.show(done)
            save_arrays(folder / f"{uuid.uuid4().hex}.safetensors", {each: known[each] for each, _ in missing[part]})
    return [known[identity][:, None] for identity in names]


def _from_file(path: Path, samples: list[Sample]) -> list[np.ndarray]:
    arrays, keys = _read(path), [feature_key(sample) for sample in samples]
    if missing := [key for key in keys if key not in arrays]:
        example = f"; its keys look like {next(iter(arrays))!r}" if arrays else ""
        raise FlowprepError(f"{path} lacks {len(missing):,} of {len(keys):,} samples, such as {missing[0]!r}{example}")
    rows = [_checked(path, key, arrays) for key in keys]
    for key, row in zip(keys, rows):
        if row.shape != rows[0].shape:
            raise FlowprepError(
                f"in {path}, {keys[0]!r} has shape {rows[0].shape} and {key!r} {row.shape}; pool them to one shape"
            )
    return rows


def _read(path: Path) -> Arrays:
    try:
        if path.suffix.lower() == ".safetensors":  # through PyTorch, since NumPy has no bfloat16
            return {key: tensor.float().numpy() for key, tensor in safetensors.torch.load(path.read_bytes()).items()}
        with np.load(path) as file:
            return {key: file[key].astype(np.float32) for key in file}
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, safetensors.SafetensorError):
        raise FlowprepError(f"{path} is not an .npz or .safetensors file of one numeric array per video") from None


def _checked(path: Path, key: str, arrays: Arrays) -> np.ndarray:
    """(channels, steps), without the axes of length 1 that networks leave."""
    row = np.atleast_1d(arrays[key].squeeze())
    if row.ndim > 2 or not row.size:
        raise FlowprepError(f"in {path}, {key!r} has shape {arrays[key].shape}; give (channels,) or (channels, steps)")
    if not np.isfinite(row).all():
        raise FlowprepError(f"in {path}, {key!r} has values that are not finite")
    return row.reshape(len(row), -1)
