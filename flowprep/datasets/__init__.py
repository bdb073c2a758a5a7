"""Annotation files of action data sets, read into labelled samples and splits. docs/datasets.md has the formats."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from flowprep.datasets import lists, plain, tables
from flowprep.datasets.attaching import attach
from flowprep.datasets.listing import Listing
from flowprep.errors import FlowprepError
from flowprep.paths import refuse_urls

__all__ = ["DATASETS", "Listing", "attach", "read_dataset"]

# name -> its reader, its other spellings (without punctuation), and what --annotations is
DATASETS: dict[str, tuple[Callable[[Path], Listing], str, str]] = {
    "hmdb51": (lists.read_hmdb51, "hmdb", "the folder of <class>_test_split<N>.txt"),
    "ucf101": (lists.read_ucf101, "ucf", "the folder of classInd.txt, trainlist0<N>.txt and testlist0<N>.txt"),
    "kinetics": (tables.read_kinetics, r"k(inetics)?[467]00(2020)?", "a Kinetics .csv file, or a folder of them"),
    "charades": (tables.read_charades, "charadesv1", "the folder of Charades_v1_train.csv and Charades_v1_test.csv"),
    "kth": (lists.read_kth, "kthactions?", "00sequences.txt"),
    "yup": (lists.read_yup, "yup(pp?|plusplus)", "10_90_randsplit_1.txt"),
    "mpii": (tables.read_mpii, "mpiicooking(activities)?", "detectionGroundtruth-1-0.csv"),
    "csv": (plain.read_plain, "tsv|plain|custom", "a .csv file with the columns video and label"),
}


def read_dataset(dataset: str | None, annotations: str | os.PathLike[str] | None) -> Listing:
    """Read and check a data set's annotation file or folder. With no `dataset`, it is a plain CSV."""
    spelled = re.sub(r"[^a-z0-9]", "", (dataset or "csv").lower())
    name = next((name for name, (_, others, _) in DATASETS.items() if re.fullmatch(f"{name}|{others}", spelled)), None)
    if name is None:
        raise FlowprepError(f"--dataset is {dataset!r}; use one of {', '.join(DATASETS)}")
    read, _, expected = DATASETS[name]
    if not annotations:
        raise FlowprepError(f"--dataset {name} needs --annotations: {expected}")
    refuse_urls(annotations)
    path = Path(annotations)
    if not path.exists():
        raise FlowprepError(f"--annotations {path} does not exist; give {expected}")
    listing = read(path)
    if not listing.annotations.samples:
        advice = "" if dataset else ", or name the data set with --dataset"
        raise FlowprepError(f"{path} lists no {name} videos; give --annotations {expected}{advice}")
    return listing
