"""Reading one shard."""

import json
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from flowprep.errors import DamagedStoreError, FlowprepError
from flowprep.store.records import Facts, Part
from flowprep.store.settings import check_version

SHARDS = "shards"
OFFSETS_SUFFIX = "_offsets"


@contextmanager
def reporting_damage(store: Path, shard: str) -> Iterator[None]:
    """Turn whatever a damaged shard makes HDF5 or a codec raise into one error that says what to do."""
    try:
        yield
    except FileNotFoundError:
        raise DamagedStoreError(f"{store / SHARDS / shard} is gone; open the store again") from None
    except PermissionError:
        raise FlowprepError(f"no permission to read {store / SHARDS / shard}") from None
    except (OSError, KeyError, RuntimeError, TypeError, ValueError, IndexError, OverflowError) as error:
        if type(error) is FlowprepError:
            raise
        advice = f"run: flowprep verify {shlex.quote(str(store))}"
        raise DamagedStoreError(f"{store / SHARDS / shard} is damaged ({error}); {advice}") from None


@contextmanager
def open_shard(store: Path, shard: str) -> Iterator[h5py.File]:
    """No handle outlives a read, so readers are safe across fork. Shards never change, so they need no lock."""
    with reporting_damage(store, shard), h5py.File(store / SHARDS / shard, "r", locking=False) as file:
        yield file


def read_manifest(store: Path, shard: str) -> list[dict[str, Any]]:
    with open_shard(store, shard) as file:
        check_version(file.attrs["format_version"], store / SHARDS / shard)
        return json.loads(file["manifest"][:].tobytes())


def read_times(store: Path, shard: str, facts: Facts) -> tuple[np.ndarray, np.ndarray]:
    """A video's timestamps and source frame numbers."""
    rows = slice(facts.first_timestamp, facts.first_timestamp + facts.frames)
    with open_shard(store, shard) as file:
        return file["timestamps"][rows], file["source_frames"][rows]


def read_encoded(store: Path, part: Part, indices: Sequence[int]) -> list[bytes]:
    """The encoded items at `indices` of the stack, which lie in `part`. They are decompressed outside HDF5's lock."""
    rows = [index - part.start for index in indices]
    with open_shard(store, part.shard) as file:
        if part.codec == "exact":
            dataset = h5py.h5d.open(file.id, part.dataset.encode())
            return [dataset.read_direct_chunk((row, 0, 0, 0))[1] for row in rows]
        first, data = min(rows), file[part.dataset]
        offsets = dict(enumerate(file[part.dataset + OFFSETS_SUFFIX][first : max(rows) + 2].tolist(), first))
        return [data[offsets[row] : offsets[row + 1]].tobytes() for row in rows]
