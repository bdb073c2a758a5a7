"""An export's folder: claiming it, and its list files."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, TypedDict

from flowprep.errors import FlowprepError
from flowprep.store import Annotations, Sample
from flowprep.store.files import read_versioned_json, write_file, write_json

RECORD_FILE = "export.json"
_RECORD_VERSION = 1


class _RecordJson(TypedDict):
    settings: dict[str, Any]
    lists: list[str]


def claim(folder: Path, settings: dict[str, Any], lists: Collection[str]) -> None:
    """Take a new or empty folder, or one of an export with the same settings, whose lists go until it is whole."""
    record = folder / RECORD_FILE
    if folder.exists() and not folder.is_dir():
        raise FlowprepError(f"the output {folder} is a file; give -o a new or empty folder")
    if record.is_file():
        try:
            earlier = read_versioned_json(record, _RecordJson, _RECORD_VERSION)
        except FlowprepError:
            raise FlowprepError(
                f"{record} is not from this version of flowprep; give -o a new or empty folder"
            ) from None
        for name, value in settings.items():
            if earlier["settings"].get(name) != value:
                raise FlowprepError(
                    f"{folder} holds an export with {name} {earlier['settings'].get(name)}, and this one has {value}; "
                    "give -o another folder"
                )
        if theirs := [name for name in lists if name not in earlier["lists"] and (folder / name).exists()]:
            raise FlowprepError(f"{folder / theirs[0]} is not from the earlier export; move it, or use another folder")
        for name in earlier["lists"]:
            (folder / Path(name).name).unlink(missing_ok=True)
    elif folder.exists() and {path.name for path in folder.iterdir()} - {"lost+found", ".DS_Store"}:
        raise FlowprepError(f"the output {folder} is not an export and not empty; give -o a new or empty folder")
    write_json(record, {"format_version": _RECORD_VERSION, "settings": settings, "lists": sorted(lists)})


def list_files(rows: Iterable[tuple[Sample, str, int]], annotations: Annotations) -> dict[str, list[str]]:
    """The lines of each file, given each sample with its name and its number of fields."""
    files: dict[str, list[str]] = {"all.txt": []}
    for sample, name, count in rows:
        if annotations.multi_label and not sample.labels:  # mmaction2 refuses a line without a label
            continue
        line = " ".join(map(str, (name, count, *(sample.labels or [-1]))))
        names = (re.sub(r"\W", "_", f"{role}_{split}") + ".txt" for split, role in sample.splits.items())
        for file in ("all.txt", *names):
            files.setdefault(file, []).append(line)
    classes = [" ".join(name.splitlines()) for name in annotations.classes]  # a class is its line's number
    return dict(sorted(files.items())) | ({"classes.txt": classes} if classes else {})


def write_lists(folder: Path, files: dict[str, list[str]]) -> None:
    for name, lines in files.items():
        write_file(folder / name, "".join(f"{line}\n" for line in lines).encode(errors="replace"))
