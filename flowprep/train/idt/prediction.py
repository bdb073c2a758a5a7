"""Labelling a video with an IDT run: the mean over the models of its splits."""

from collections.abc import Iterable
from itertools import chain

import numpy as np

from flowprep.errors import VideoError
from flowprep.store import StackKey
from flowprep.train.cache import load_model
from flowprep.train.footage import Footage
from flowprep.train.idt.descriptors import describe
from flowprep.train.idt.fisher import encode_with_each
from flowprep.train.idt.model import Model, greys
from flowprep.train.idt.tracks import STEPS, find_tracks

_MOST_KEPT_BYTES = 1 << 30


def predict(footage: Footage) -> np.ndarray:
    run, key = footage.run, StackKey(**footage.run.settings["stack"])
    models = [Model.from_arrays(load_model(run.path, name)) for name in run.settings["models"]]
    frames, (height, width) = footage.count_frames(), next(footage.frames()).shape[1:3]
    if frames <= STEPS:
        raise VideoError("decode", f"{footage.path} has {frames} frames, and a track takes {STEPS + 1}")

    def solve() -> Iterable[np.ndarray]:
        return chain.from_iterable(footage.flow(StackKey(key.method, 1)))

    # Tracking and describing each read the flow. A long video's is solved twice, so that memory stays bounded.
    kept = list(solve()) if frames * height * width * 8 <= _MOST_KEPT_BYTES else None
    tracks = find_tracks(greys(footage.frames()), kept or solve(), (width, height))
    descriptors = describe(tracks, greys(footage.frames()), kept or solve(), key.correction)
    vectors = encode_with_each(descriptors, [model.vocabulary for model in models])
    return np.mean([model.probabilities(vector, run.multi_label) for model, vector in zip(models, vectors)], axis=0)
