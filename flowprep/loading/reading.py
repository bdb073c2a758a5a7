"""Reading a clip's flow and occlusion masks at several strides and γ, with each stored field decoded once."""

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

import numpy as np

from flowprep.correction import correct
from flowprep.loading.framing import Placement
from flowprep.loading.timing import field_numbers
from flowprep.occluding import occlusion
from flowprep.store import StackKey, Video
from flowprep.store.codecs import WHOLE, Crop

Grid = Sequence[Sequence[StackKey]]  # a row for each stride, and a column for each γ


def read_fields(
    video: Video,
    stacks: Grid,
    fitting: Collection[int],
    frames: np.ndarray,
    placement: Placement,
    *,
    bound: float | None,
    with_masks: bool,
) -> dict[str, np.ndarray]:
    """The fields that start at `frames`, which are all different. Strides that are not among `fitting` get zeros.

    "flow" is (strides, gammas, N, 2, H, W), and "occlusion", `with_masks`, is (strides, N, 1, H, W).
    """
    first = stacks[0][0]
    if len(stacks) == len(stacks[0]) == 1 and fitting and not with_masks:  # nothing is shared, so work in place
        fields = video.stack(first).read(field_numbers(frames, first.stride).tolist(), placement.window)
        return {"flow": placement.of_flow(fields, bound)[None, None]}

    size = (placement.height, placement.width)
    flow = np.empty((len(stacks), len(stacks[0]), len(frames), 2, *size), np.float32)
    masks = np.zeros((len(stacks), len(frames), 1, *size), bool) if with_masks else None
    rows = {keys[0].stride: row for row, keys in enumerate(stacks)}
    flow[[row for stride, row in rows.items() if stride not in fitting]] = 0
    for _, both_ways in groupby(sorted(fitting, key=abs), key=abs):  # only s and -s have fields in common
        # A pixel's match may lie outside the window, and the dominant speed is the whole field's.
        decoder = _Decoder(video, placement.window, needs_whole=with_masks or first.remove_dominant)
        for stride in both_ways:
            row, numbers = rows[stride], field_numbers(frames, stride).tolist()
            for key, out in zip(stacks[row], flow[row]):
                placement.put_flow(decoder.flow(key, numbers), bound, out)
            if masks is not None:
                for mask, placed in zip(decoder.masks(stacks[row][0].uncorrected, numbers), masks[row]):
                    placement.put_mask(mask, placed[0])
    return {"flow": flow} if masks is None else {"flow": flow, "occlusion": masks}


class _Decoder:
    """Gives the window of fields and masks. It keeps what it decodes, so they must not be overwritten."""

    def __init__(self, video: Video, window: Crop, needs_whole: bool) -> None:
        self._video = video
        self._before, self._after = (WHOLE, window) if needs_whole else (window, WHOLE)
        self._fields: dict[tuple[StackKey, int], np.ndarray] = {}  # by stack and field number

    def flow(self, key: StackKey, numbers: list[int]) -> Iterator[np.ndarray]:
        is_stored = key in self._video.stacks
        for field in self._stored(key if is_stored else key.uncorrected, numbers):
            if not is_stored:
                field = correct(field, key.gamma, scale=key.scale, remove_dominant=key.remove_dominant)
            yield field[:, *self._after]

    def masks(self, key: StackKey, numbers: list[int]) -> Iterator[np.ndarray]:
        opposite = key._replace(stride=-key.stride)
        for there, back in zip(self._stored(key, numbers), self._stored(opposite, numbers)):
            yield occlusion(there, back)[self._after]

    def _stored(self, key: StackKey, numbers: list[int]) -> list[np.ndarray]:
        if missing := [number for number in numbers if (key, number) not in self._fields]:
            for number, field in zip(missing, self._video.stack(key).read(missing, self._before)):
                self._fields[key, number] = field
        return [self._fields[key, number] for number in numbers]
