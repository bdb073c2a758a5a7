"""Labelling a video with a HAL run, from its frames alone: the mean over the models of its splits."""

import numpy as np

from flowprep.train.cache import load_model
from flowprep.train.footage import Footage
from flowprep.train.hal.model import Hal
from flowprep.train.networks.head import classify_features
from flowprep.train.networks.loop import restore, torch_device
from flowprep.train.rgb import footage_features


def predict(footage: Footage) -> np.ndarray:
    run, device, features = footage.run, torch_device(footage.device), footage_features(footage)
    model = Hal(features.shape[1:], classes=len(run.classes), **run.settings["hal"])
    models = (restore(model, load_model(run.path, name), device) for name in run.settings["models"])
    return np.mean([classify_features(each, features, run.multi_label)[0] for each in models], axis=0)
