"""Every flow model and HAL on the Weizmann actions, in three folds by person. Prints the tables of docs/weizmann.md.

    python -m benchmarks.weizmann --data DIR --work WORK [--jobs N]

DIR holds ACTION/PERSON_ACTION.avi. Run it again to resume: stores, features and trained models stay in WORK.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import flowprep
from flowprep.devices.hardware import count_cores
from flowprep.store.files import write_file
from flowprep.train.rgb import RgbSource, feature_key
from flowprep.train.workspace import open_workspace

PERSON, FOLDS, GAMMAS = "/([a-z]+)_", ("1", "2", "3"), (0.5, 1.0, 5.0)
UNTUNED = "/(daria|denis|eli)_"  # the small presets were chosen on the other six
MODELS = ("hal", "i3d", "two-stream", "idt")  # slowest first, so that parallel jobs end together
ROWS = {
    "IDT": ("idt", None),
    "I3D": ("i3d", None),
    "Two-stream, temporal": ("two-stream", "temporal"),
    "Two-stream, RGB": ("two-stream", "rgb"),
    "Two-stream, fused": ("two-stream", "fused"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--jobs", type=int, default=1, help="trainings that run at once")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto", help="where the networks train")
    parser.add_argument("--features", type=Path, help="an earlier run's WORK/rgb.npz, which saves the download")
    options = parser.parse_args()

    make_stores(options)
    if {"hal", "two-stream"} & set(options.only) and not options.features:
        options.features = write_rgb_features(options.work, options.device)
    jobs = [job for model in options.only for job in jobs_of(model, options)]
    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(lambda job: train(options, *job), jobs))
    tables = "\n".join(table_lines(options.work / "runs")) + "\n"
    write_file(options.work / "results.md", tables.encode())
    print(tables, end="")


def make_stores(options):
    """IDT and the RGB features use the videos' own 180x144; the networks use 90x72."""
    small = {"store": options.work / "90x72", "size": (90, 72)}
    wanted = [
        {"store": options.work / "180x144", "rgb": True},
        small | {"methods": "tvl1", "strides": 1, "gammas": GAMMAS},
    ]
    if "hal" in options.only:
        wanted.append(small | {"methods": ["tvl1", "ldof", "deepflow", "epicflow"], "strides": [1, 2, 4], "gammas": 1})
    for request in wanted:
        report = flowprep.extract(options.data, preset="deep", **request)
        print(f"{request['store'].name}: {report.pairs:,} new pairs in {report.seconds:.0f} s", file=sys.stderr)
        if report.failures:
            sys.exit(f"{report.failures[0].key}: {report.failures[0].reason}")


def write_rgb_features(work, device):
    space = open_workspace(work / "180x144", work / "runs", device=device)
    features = RgbSource.choose("small").load(space)
    np.savez(work / "rgb.npz", **{feature_key(each): row for each, row in zip(space.protocol.samples, features)})
    return work / "rgb.npz"


def jobs_of(model, options):
    """Each independent training's name and arguments."""
    if model == "idt":  # one run follows the tracks once for all folds and gammas
        return [("idt", ["idt", options.work / "180x144", "--gamma", ",".join(map(str, GAMMAS))])]
    common = [model, options.work / "90x72", "--device", options.device, "--workers", 0]
    common += ["--features", options.features] if model != "i3d" else []
    if model == "hal":
        cheap = ["--variant", "all", "--frozen", "--network", "two-stream", "--steps", 400]
        return [(f"hal-{fold}", [*common, *cheap, "--split", fold]) for fold in FOLDS]
    return [(f"{model}-{g:g}-{fold}", [*common, "--gamma", g, "--split", fold]) for g in GAMMAS for fold in FOLDS]


def train(options, name, arguments):
    protocol = ["--model-size", "small", "--group-by", PERSON, "--folds", len(FOLDS)]
    command = ["-m", "flowprep", "train", *arguments, *protocol, "-o", options.work / "runs" / name, "--overwrite"]
    threads = {"OMP_NUM_THREADS": str(max(1, count_cores() // options.jobs))}
    began = time.monotonic()
    done = subprocess.run(
        [sys.executable, *map(str, command)], env=threads | os.environ, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{name} failed:\n{done.stderr}")
    print(f"{name}: {time.monotonic() - began:.0f} s", file=sys.stderr)


def table_lines(runs):
    """The tables, from whichever runs have finished."""
    finished = [json.loads(path.read_text()) for path in sorted(runs.glob("*/metrics.json"))]
    results = [result | {"model": metrics["model"]} for metrics in finished for result in metrics["results"]]

    def cell(**wanted):
        matching = [each for each in results if all(each.get(key) == value for key, value in wanted.items())]
        folds = {split["name"]: 100 * split["accuracy"] for each in matching for split in each["splits"]}
        if len(folds) < len(FOLDS):
            return "not run"
        return f"{statistics.mean(folds.values()):.1f} ({min(folds.values()):.0f} to {max(folds.values()):.0f})"

    yield "| Model | γ = 0.5 | γ = 1 (original) | γ = 5 |\n| --- | --- | --- | --- |"
    for name, (model, stream) in ROWS.items():
        cells = (cell(model=model, stream=stream, gamma=None if stream == "rgb" else gamma) for gamma in GAMMAS)
        yield f"| {name} | {' | '.join(cells)} |"
    yield "\n| HAL | Accuracy |\n| --- | --- |"
    for variant, name in {each["variant"]: each["name"] for each in results if each["model"] == "hal"}.items():
        yield f"| {name.capitalize()} | {cell(variant=variant)} |"
    tested = [each for metrics in finished if metrics["model"] == "hal" for each in metrics["predictions"]]
    right = [each["predicted"] in each["labels"] for each in tested if re.search(UNTUNED, each["video"])]
    yield f"\nOn the people who had no part in choosing settings, HAL's default gets {sum(right)} of {len(right)}."


if __name__ == "__main__":
    main()
