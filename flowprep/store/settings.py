"""A store's settings. Each is a file that the first run to need it writes, so that runs need no lock."""

import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from flowprep.errors import FlowprepError
from flowprep.store.files import PARTIAL_SUFFIX, read_json, write_json
from flowprep.store.records import StackKey
from flowprep.video.geometry import Geometry

FORMAT_VERSION = 1
SETTINGS_FILE = "flowprep.json"


@dataclass(frozen=True)
class Settings:
    geometry: Geometry
    codec: str  # what a run that names no codec or precision uses
    precision: float
    methods: dict[str, dict[str, Any]]  # name -> {"preset": ..., "params": {...}}
    requested: frozenset[StackKey]  # every stack that a run has asked for


def check_version(version: Any, where: Path) -> None:
    if version != FORMAT_VERSION:
        raise FlowprepError(f"{where} has format {version}, and this flowprep reads {FORMAT_VERSION}; upgrade flowprep")


def load_settings(store: Path) -> Settings:
    if not (store / SETTINGS_FILE).is_file():
        raise FlowprepError(f"{store} is not a flowprep store; make one with: flowprep extract VIDEOS -o STORE")
    stored = read_json(store / SETTINGS_FILE)
    check_version(stored.get("format_version"), store)
    return Settings(
        Geometry(stored["size"], stored["short_side"], stored["fps"]),
        stored["codec"],
        stored["precision"],
        {path.stem: read_json(path) for path in sorted(store.glob("methods/[!.]*.json"))},
        frozenset(StackKey(**stack) for path in store.glob("requests/[!.]*.json") for stack in read_json(path)),
    )


def existing_settings(store: Path) -> Settings | None:
    """The settings of `store`, or None if a store may be made there. Anything else in its place is refused."""
    if store.exists() and not store.is_dir():
        raise FlowprepError(f"the output {store} is a file; give -o a new or empty folder")
    # Listed first: another run may be making the store, and writes its settings before all else.
    names = [name for name in os.listdir(store) if not name.endswith(PARTIAL_SUFFIX)] if store.exists() else []
    if (store / SETTINGS_FILE).exists():
        return load_settings(store)
    if set(names) - {"lost+found", ".DS_Store"}:
        raise FlowprepError(f"the output {store} is not a store and not empty; give -o a new or empty folder")
    return None


def save_settings(store: Path, settings: Settings) -> Settings:
    """Record what is not recorded yet, except the requests, and return what the store then holds."""
    defaults = {"codec": settings.codec, "precision": settings.precision}
    files = {SETTINGS_FILE: {"format_version": FORMAT_VERSION, **asdict(settings.geometry), **defaults}}
    for name, content in (files | {f"methods/{name}.json": value for name, value in settings.methods.items()}).items():
        if not (store / name).exists():
            write_json(store / name, content, replace=False)
    return load_settings(store)


def record_request(store: Path, stacks: Iterable[StackKey]) -> None:
    listed = [stack._asdict() for stack in sorted(stacks)]
    path = store / "requests" / f"{hashlib.sha256(json.dumps(listed).encode()).hexdigest()[:16]}.json"
    if not path.exists():
        write_json(path, listed)
