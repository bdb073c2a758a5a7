import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import flowprep
from flowprep.errors import DamagedStoreError
from flowprep.export.images import grey_levels
from flowprep.store import codecs
from flowprep.store.stacks import WHOLE
from flowprep.video.decode import read_video


def encode(codec, steps):
    planes = steps.astype("<i2")[..., None].view(np.uint8).transpose(3, 0, 1, 2)
    return codecs.encode_field(codec, np.ascontiguousarray(planes))


def decode(codec, data, step, shape, crop=WHOLE):
    out = np.full(np.empty(shape)[:, *crop].shape, np.nan, np.float32)
    codecs.decode_field(codec, data, step, *shape[1:], crop, out)
    return out


SLICES = st.builds(slice, st.integers(0, 7), st.integers(8, 40), st.sampled_from([1, 1, 2])) | st.just(
    slice(None, None, -1)
)


@given(st.integers(0, 99), st.sampled_from([1 / 16, 0.00625, 1 / 3, 4]), st.tuples(SLICES, SLICES))
def test_exact_gives_each_int16_times_the_step_in_any_crop(seed, step, crop):
    steps = np.random.default_rng(seed).integers(-32768, 32768, (2, 17, 37), np.int16)
    steps[:, 7, 4:8] = -32768, 32767, -1, 0
    read = decode("exact", encode("exact", steps), step, steps.shape, crop)
    assert np.array_equal(read, steps[:, *crop] * np.float32(step))


@given(st.integers(1, 32767), st.tuples(SLICES, SLICES))
def test_jpeg_clips_nothing_and_keeps_the_components_apart(peak, crop):
    steps = np.zeros((2, 17, 37), np.int16)
    steps[0] = np.linspace(-peak, peak, 37)
    read = decode("jpeg", encode("jpeg", steps), 1, steps.shape, crop)
    assert np.abs(read[0] - steps[0][crop]).max() <= 3 * max(1, 2 * peak / 255) and not read[1].any()


@pytest.mark.parametrize("codec", codecs.FLOW_CODECS)
def test_a_changed_or_missing_byte_is_noticed(codec):
    steps = np.random.default_rng(0).integers(-99, 99, (2, 16, 16))
    data = encode(codec, steps)
    for damaged in (data[:-9], data[:50] + bytes([data[50] ^ 4]) + data[51:], encode("exact", steps[:, :8])):
        with pytest.raises(DamagedStoreError):
            decode(codec, damaged, 1, steps.shape)


def test_jpeg_is_smaller_and_closer_than_denseflows_files(shared_data):
    totals = np.zeros((2, 2))
    for path in sorted((shared_data / "clips").iterdir()):
        for field in flowprep.optical_flow(read_video(path, stop=22)[16:], device="cpu"):
            ours, theirs = (
                encode("jpeg", np.rint(16 * field)),
                [cv2.imencode(".jpg", q)[1] for q in grey_levels(field, 20)],
            )
            levels = np.stack([cv2.imdecode(each, cv2.IMREAD_GRAYSCALE) for each in theirs])
            totals[0] += len(ours), np.hypot(*(decode("jpeg", ours, 1 / 16, field.shape) - field)).mean()
            totals[1] += sum(map(len, theirs)), np.hypot(*(levels * (40 / 255) - 20 - field)).mean()
    assert (totals[0] / totals[1] <= (0.8, 0.5)).all()
