"""Reading one shard."""

import errno
import json
import os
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
_NOT_THE_FILES_FAULT = {
    errno.EACCES,
    errno.EPERM,
    errno.EIO,
    errno.ESTALE,
    errno.EMFILE,
    errno.ENFILE,
    errno.ENOMEM,
    errno.ENOTCONN,
    errno.ETIMEDOUT,
}
_UNLOCKED = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
_UNLOCKED.set_file_locking(False, False)


@contextmanager
def reporting_damage(store: Path, shard: str) -> Iterator[None]:
    """Turn whatever a damaged shard makes HDF5 or a codec raise into one error that says what to do."""
    try:
        yield
    except FileNotFoundError:
        raise DamagedStoreError(f"{store / SHARDS / shard} is gone; open the store again") from None
    except (OSError, KeyError, RuntimeError, TypeError, ValueError, IndexError, OverflowError) as error:
        if type(error) is FlowprepError:
            raise
        if isinstance(error, OSError) and error.errno in _NOT_THE_FILES_FAULT:
            raise FlowprepError(
                f"cannot read {store / SHARDS / shard} ({os.strerror(error.errno or 0).lower()}); "
                "if that lasts, move the file away and run extract again"
            ) from None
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
    # Loaders call this for every clip, and h5py's File and Dataset objects would cost as much as decoding a field.
    with reporting_damage(store, part.shard):
        file = h5py.h5f.open(os.fsencode(f"{store}/{SHARDS}/{part.shard}"), h5py.h5f.ACC_RDONLY, _UNLOCKED)
        dataset = h5py.h5d.open(file, part.dataset.encode())  # HDF5 closes the file when both are released
        if part.codec == "exact":
            return [dataset.read_direct_chunk((row, 0, 0, 0))[1] for row in rows]
        first, table = min(rows), h5py.h5d.open(file, (part.dataset + OFFSETS_SUFFIX).encode())
        offsets = dict(enumerate(_read_range(table, first, max(rows) + 2, np.int64).tolist(), first))
        return [_read_range(dataset, offsets[row], offsets[row + 1], np.uint8).tobytes() for row in rows]


def _read_range(dataset: Any, start: int, stop: int, dtype: type) -> np.ndarray:
    space = dataset.get_space()
    if not 0 <= start < stop <= space.shape[0]:
        raise IndexError(f"a dataset has no items {start} to {stop}")
    space.select_hyperslab((start,), (stop - start,))
    values: np.ndarray = np.empty(stop - start, dtype)
    dataset.read(h5py.h5s.create_simple(values.shape), space, values)
    return values
