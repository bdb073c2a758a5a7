"""Labelling a video with any run."""

import os
from importlib import import_module
from pathlib import Path

import numpy as np

from flowprep.errors import FlowprepError
from flowprep.train.footage import Footage, check_output
from flowprep.train.runs import load_run

# Each module has `predict(footage) -> (classes,) probabilities`. One that annotates frame by frame also has
# `annotate(footage, output)`, which returns the same.
PREDICTORS = {
    "mhi": "flowprep.train.mhi.prediction",
    "two-stream": "flowprep.train.networks.prediction",
    "i3d": "flowprep.train.networks.prediction",
    "idt": "flowprep.train.idt.prediction",
    "hal": "flowprep.train.hal.prediction",
}


def predict(
    run: str | os.PathLike[str],
    video: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    device: str = "auto",
    overwrite: bool = False,
    features: str | os.PathLike[str] | None = None,
) -> dict[str, float]:
    """Each class's probability for `video`, likeliest first. With `output`, also write the video annotated.

    The result is empty if a motion history run finds no motion.
    """
    loaded = load_run(run)
    if loaded.model not in PREDICTORS:
        raise FlowprepError(f"{run} holds a {loaded.model!r} run, and predict needs one of {', '.join(PREDICTORS)}")
    if features is not None and "rgb" not in loaded.settings:
        raise FlowprepError(f"{run} uses no RGB features; leave out --features")
    if output is not None:
        check_output(Path(output), Path(video), overwrite=overwrite)
    module = import_module(PREDICTORS[loaded.model])
    footage = Footage(loaded, Path(video), device, None if features is None else Path(features))
    if output is not None and hasattr(module, "annotate"):
        probabilities = module.annotate(footage, Path(output))
    else:
        probabilities = module.predict(footage)
        if output is not None:
            footage.write_captioned(Path(output), f"{loaded.classes[probabilities.argmax()]} {probabilities.max():.2f}")
    if not probabilities.any():
        return {}
    return {loaded.classes[n]: float(probabilities[n]) for n in np.argsort(-probabilities, kind="stable")}
