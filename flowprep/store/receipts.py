"""Which shards should exist. A receipt follows each shard that is published, and a retirement precedes its deletion."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from flowprep.store.files import names_in, read_json, write_file, write_json
from flowprep.store.keys import StackKey
from flowprep.store.records import Entry

RECEIPTS = "receipts"
_RECEIPT, _RETIREMENT = ".json", ".retired"


class Held(NamedTuple):
    """What a shard holds of one video."""

    key: str
    revision: int
    stacks: list[StackKey]


def list_receipts(store: Path) -> tuple[set[str], set[str]]:
    """The shards that should exist, and those that have been retired."""
    names = names_in(store / RECEIPTS)
    retired = {name.removesuffix(_RETIREMENT) for name in names if name.endswith(_RETIREMENT)}
    return {name.removesuffix(_RECEIPT) for name in names if name.endswith(_RECEIPT)} - retired, retired


def write_receipt(store: Path, shard: str, entries: Iterable[Entry]) -> None:
    computed = (entry for entry in entries if entry.parts or entry.facts)
    held = [Held(entry.key, entry.revision, sorted({part.stack for part in entry.parts})) for entry in computed]
    write_json(store / RECEIPTS / (shard + _RECEIPT), held, indent=None)


def read_receipt(store: Path, shard: str) -> list[Held]:
    return read_json(store / RECEIPTS / (shard + _RECEIPT), list[Held])


def retire(store: Path, shard: str) -> None:
    """From now on the shard is neither read nor missed."""
    write_file(store / RECEIPTS / (shard + _RETIREMENT), b"")
    (store / RECEIPTS / (shard + _RECEIPT)).unlink(missing_ok=True)
