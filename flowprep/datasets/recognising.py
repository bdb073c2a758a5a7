"""Which reader an annotation file or folder needs, when --dataset does not say."""

import re
from pathlib import Path

from flowprep.datasets import activitynet, path_lists, plain, something
from flowprep.datasets.text import find_files, read_json, read_text
from flowprep.errors import FlowprepError

# Their lines resemble `path label`, but their numbers mean something else.
_PUBLISHED_LISTS = {
    "hmdb51": r".+_test_split\d+\.txt",
    "ucf101": r"(train|test)list\d+\.txt|classInd\.txt",
    "kth": r"00sequences\.txt",
    "yup": r".*randsplit.*\.txt",
    "mpii": r"detectionGroundtruth.*\.csv",
}


def recognise(path: Path) -> str:
    """A name in DATASETS. What is not recognised is left to the plain CSV's reader, which says what it lacks."""
    if path.is_file() and path.suffix.lower() == ".json":
        return _json_dataset(path)
    if any(map(plain.has_header, find_files(path, plain.CSV_FILES))):
        return "csv"
    for dataset, pattern in _PUBLISHED_LISTS.items():
        if _files_named(path, pattern):
            raise FlowprepError(
                f"{path} is named like the annotations of {dataset}; add --dataset {dataset}, "
                "or --dataset list for lines of a path and its label"
            )
    if _files_named(path, something.ANSWER_FILE):
        return "ssv2"
    if path.is_dir() and activitynet.database_files(path):
        return "activitynet"
    if path.is_dir() and _files_named(path, something.ROLE_FILES):
        return "ssv2"
    lists = path_lists.list_files(path)
    return "list" if lists and all(map(path_lists.is_path_list, lists)) else "csv"


def _json_dataset(file: Path) -> str:
    if activitynet.has_database(file):
        return "activitynet"
    has_its_name = _files_named(file, f"{something.CLASS_FILE}|{something.ROLE_FILES}")
    is_among_its_files = all(find_files(file.parent, each) for each in (something.CLASS_FILE, something.ROLE_FILES))
    if '"template"' in read_text(file) or (has_its_name and is_among_its_files):
        return "ssv2"
    read_json(file)  # which says so if it is not JSON at all
    raise FlowprepError(
        f"{file} is JSON of no known data set; add --dataset activitynet or --dataset ssv2 to see what it lacks, "
        "or give a CSV with the columns video and label"
    )


def _files_named(path: Path, pattern: str) -> list[Path]:
    return [file for file in find_files(path, pattern) if re.fullmatch(pattern, file.name, re.IGNORECASE)]
