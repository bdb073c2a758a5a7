import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import flowprep
from flowprep.correction import Correction


def by_the_formula(flow, gamma, scale, remove_dominant):
    flow = flow.astype(np.float64)
    speed = np.hypot(flow[:, 0], flow[:, 1])[:, None]
    z = (speed - remove_dominant * np.median(speed, axis=(2, 3), keepdims=True)) / scale
    bent = np.where(abs(z) < 1, np.sign(z) * (1 - (1 - np.minimum(abs(z), 1)) ** gamma), z)
    return flow * scale * bent / np.where(speed > 0, speed, 1)


def corrected_on(device, flow, *options):
    return device.download(Correction(*options).apply(device, device.upload(flow)))


def uniform(u, v):
    return np.broadcast_to(np.float32([u, v])[:, None, None], (1, 2, 4, 5)).copy()


@pytest.mark.parametrize(("gamma", "f"), [(0.1, 0.0670), (0.5, 0.2929), (5, 0.96875)])
def test_published_values(device, gamma, f):
    np.testing.assert_allclose(corrected_on(device, uniform(6, -8), gamma), uniform(12 * f, -16 * f), atol=1e-3)


@pytest.mark.parametrize("gamma", [0.05, 0.5, 1, 5, 300])
def test_still_and_fast_vectors_are_copied(device, gamma):
    for flow in (uniform(0, 0), uniform(30, -40), uniform(20, 0)):
        assert corrected_on(device, flow, gamma).tobytes() == flow.tobytes()


def test_gamma_one_is_the_identity(device):
    flow = np.random.default_rng(0).normal(0, 9, (3, 2, 7, 9)).astype(np.float32)
    assert corrected_on(device, flow, 1).tobytes() == flow.tobytes()


@pytest.mark.parametrize("gamma", [0.1, 5])
@pytest.mark.parametrize("length", [1e-6, 3])
def test_directions_survive(device, gamma, length):
    angles = np.arange(16) * np.pi / 8
    flow = (length * np.stack([np.cos(angles), np.sin(angles)]).round(9)).astype(np.float32).reshape(1, 2, 4, 4)
    result = corrected_on(device, flow, gamma)
    np.testing.assert_allclose(result / np.hypot(*result[0]), flow / length, atol=1e-5)


@pytest.mark.parametrize("gamma", [0.5, 1, 5])
def test_removing_dominant_motion_stills_a_uniform_field(device, gamma):
    assert not corrected_on(device, uniform(3.3, -1.7), gamma, 20, True).any()


@given(
    gamma=st.sampled_from([0.05, 0.5, 1, 2, 5, 300]),
    scale=st.sampled_from([1, 20, 64.5]),
    remove_dominant=st.booleans(),
    width=st.integers(4, 90),
    seed=st.integers(0, 99),
)
def test_matches_the_formula_and_quantises_to_the_nearest_step(device, gamma, scale, remove_dominant, width, seed):
    flow = np.random.default_rng(seed).normal(0, 0.4 * scale, (2, 2, 5, width)).astype(np.float32)
    result = corrected_on(device, flow, gamma, scale, remove_dominant)
    # Near z = 1 a small γ has an unbounded slope, which magnifies float32's rounding of the length.
    np.testing.assert_allclose(result, by_the_formula(flow, gamma, scale, remove_dominant), atol=3e-4 * scale)
    planes = device.download(Correction(gamma, scale, remove_dominant).quantise(device, device.upload(flow), 1 / 16))
    steps = planes[:, 0] + 256 * planes[:, 1].view(np.int8).astype(int)
    np.testing.assert_array_equal(steps, np.rint(result * 16))


def test_quantising_saturates(device):
    planes = device.download(Correction().quantise(device, device.upload(uniform(1e6, -1e6)), 1 / 16))
    assert planes[0, :, :, 0, 0].tolist() == [[0xFF, 0x01], [0x7F, 0x80]]


@pytest.mark.parametrize("shape", [(2, 1, 1), (2, 1, 2), (3, 2, 3, 3), (2, 3, 2, 8, 8)])
def test_any_shape_and_memory_order(shape):
    flow = np.asfortranarray(np.random.default_rng(0).normal(0, 5, shape))
    result = flowprep.correct(flow, 5, remove_dominant=True)
    assert result.shape == shape and result.dtype == np.float32
    fields = flow.reshape(-1, *shape[-3:])
    np.testing.assert_allclose(result.reshape(fields.shape), by_the_formula(fields, 5, 20, True), atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [((4, 4, 2), {}, r"\(\.\.\., 2, H, W\)"), ((2, 4, 4), {"gamma": -1}, "gamma"), ((2, 4, 4), {"scale": 0}, "scale")],
)
def test_bad_input_is_named(shape, options, message):
    with pytest.raises(ValueError, match=message):
        flowprep.correct(np.zeros(shape), **options)


def test_no_fields():
    assert flowprep.correct(np.zeros((0, 2, 4, 4)), 5).shape == (0, 2, 4, 4)
