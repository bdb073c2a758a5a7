"""Labelling a video with a two-stream or I3D run: the mean over the models of its splits."""

import numpy as np
import torch

from flowprep.errors import VideoError
from flowprep.store import StackKey
from flowprep.train.cache import load_model
from flowprep.train.footage import Footage
from flowprep.train.networks.head import Head, classify_features
from flowprep.train.networks.loop import restore, torch_device
from flowprep.train.networks.recipe import Recipe
from flowprep.train.networks.views import Clips, as_input, classify, plan_clips
from flowprep.train.rgb import footage_features


def predict(footage: Footage) -> np.ndarray:
    run, device = footage.run, torch_device(footage.device)
    key, frames = StackKey(**run.settings["stack"]), footage.count_frames()
    if not key.length(frames):
        raise VideoError("decode", f"{footage.path} has {frames} frames, too few for the run's stride of {key.stride}")
    features = footage_features(footage) if "rgb" in run.settings else None
    recipes = [Recipe.from_json(model["recipe"]) for model in run.settings["models"]]
    wanted, rows = plan_clips(recipes[0], key.length(frames), thorough=True)
    flows: dict[int, list[torch.Tensor]] = {recipe.short_side: [] for recipe in recipes}
    for chunk in footage.pick(footage.flow(key), wanted):
        for recipe in {each.short_side: each for each in recipes}.values():
            flows[recipe.short_side].append(as_input(recipe, chunk.copy()))
    scores = []
    for model, recipe in zip(run.settings["models"], recipes):
        network = restore(recipe.build(len(run.classes)), load_model(run.path, model["network"]), device)
        clips = Clips(torch.cat(flows[recipe.short_side]), torch.from_numpy(rows))
        scores.append(classify(network, recipe, clips, run.multi_label))
        if features is not None:
            head = restore(Head(features.shape[1], len(run.classes)), load_model(run.path, model["head"]), device)
            scores.append(classify_features(head, features, run.multi_label)[0])
    return np.mean(scores, axis=0)
