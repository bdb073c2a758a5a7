"""Motion figures: each field's are one row of a table that the shard compresses."""

import numpy as np

from flowprep.store.codecs.base import Codec, Crop, Encoded


class Figures(Codec):
    name = "table"
    is_lossless = True

    def encode(self, item: np.ndarray) -> bytes:
        return item.astype("<f4", copy=False).tobytes()

    def decode(self, data: Encoded, step_px: float, height: int, width: int, crop: Crop, out: np.ndarray) -> None:
        out[:] = np.frombuffer(data, "<f4")

    def check(self, data: Encoded) -> None:
        """HDF5 has checked the table's checksums in reading the row."""

    def bytes_per_pixel(self, detail: float) -> float:
        return 0.0
