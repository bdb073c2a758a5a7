"""Full batches and no waiting, as far as the emulator can count them."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowprep.devices import get_device
from flowprep.methods import method_spec
from flowprep.methods.stream import FlowStream
from flowprep.pipeline.engine import run_jobs
from flowprep.pipeline.jobs import Job, Recipe
from flowprep.pipeline.request import Request
from flowprep.pipeline.shard_sink import open_shard_sink
from flowprep.store.codecs import FLOW_CODECS
from flowprep.store.writing import open_for_writing
from flowprep.video.geometry import Geometry
from flowprep.video.inputs import find_sources
from tests.conftest import open_device
from tests.support import contents, extract, flow_on, panning, write_lossless

QUICK = {"scales": 2, "warps": 1, "iterations": 4}
SET_QUICK = {f"tvl1.{name}": value for name, value in QUICK.items()}
TVL1 = method_spec("tvl1", None, QUICK)


def launches_for(sizes):
    """For a thousand clips of 20 frames, in batches of an H100's 607 pairs. Kernels are counted, and not run."""
    device, launches = open_device("emulated"), []
    device.batch_pixels = 607 * 32 * 43
    device.runtime.launch = lambda kernel, *_: launches.append(kernel)
    order = np.random.default_rng(0).integers(len(sizes), size=1000)
    clips = ([np.zeros((20, *sizes[index]), np.uint8)] for index in order)
    assert sum(len(batch.flow) for batch in FlowStream(device, [TVL1], [1]).solve(clips)) == 19_000
    return len(launches)


def test_twelve_sizes_take_few_more_launches_than_one():
    assert launches_for([(32, width) for width in range(32, 56, 2)]) <= 1.2 * launches_for([(32, 43)])


@given(
    clips=st.lists(st.tuples(st.integers(1, 12), st.integers(16, 19)), min_size=1, max_size=9),
    most_sizes=st.integers(1, 4),
    batch=st.integers(1, 30),
    free_bytes=st.sampled_from([150_000, 1 << 30]),
)
def test_mixing_sizes_changes_no_field(clips, most_sizes, batch, free_bytes):
    device = get_device("cpu", threads=1)
    device.most_frame_sizes, device.free_bytes = most_sizes, lambda: free_bytes
    videos = [panning(count, 16, width, seed=seed) for seed, (count, width) in enumerate(clips)]
    found = {(number, stride): [] for number in range(len(videos)) for stride in (1, 3)}
    for solved in FlowStream(device, [TVL1], [1, 3], batch).solve([[video[:5], video[5:]] for video in videos]):
        fields = iter(solved.flow)
        for span in solved.spans:
            assert span.start == len(found[span.wanted.clip, span.stride])
            found[span.wanted.clip, span.stride] += [next(fields) for _ in range(span.length)]
    for (number, stride), fields in found.items():
        is_long_enough = len(videos[number]) > stride
        expected = flow_on(get_device("cpu"), videos[number], stride, **QUICK) if is_long_enough else []
        np.testing.assert_array_equal(fields, expected)


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    for number, (height, width) in enumerate([(70, 100), (20, 30), (70, 100), (24, 20), (20, 30)]):
        write_lossless(folder / f"{number}.mkv", panning(4, height, width, seed=number))
    return folder


@pytest.mark.parametrize("codec", FLOW_CODECS)
def test_a_task_waits_for_the_gpu_only_at_its_end(videos, tmp_path, codec):
    device = open_device("emulated")
    device.batch_pixels = 3 * 70 * 100
    settings = Request(strides=[1, 2], gammas=[1, 5], codec=codec).resolve(None)
    jobs = [Job(source, tuple(sorted(settings.requested))) for source in find_sources([videos])]
    with open_for_writing(tmp_path / "store", print) as destination:
        sink = partial(open_shard_sink, destination, settings)
        outcomes = run_jobs(jobs, Recipe(Geometry(), {"tvl1": TVL1}), sink, device, cores=1)
    assert [outcome.pairs for outcome in outcomes] == [5] * 5
    assert device.runtime.traffic.waits == 1


def test_optical_flow_waits_for_the_gpu_only_at_its_end():
    device, frames = open_device("emulated"), panning(30, 20, 30)
    device.batch_pixels = 8 * 20 * 30
    flow = flow_on(device, frames, **QUICK)
    assert device.runtime.traffic.waits == 1
    np.testing.assert_array_equal(flow, flow_on(open_device("emulated"), frames, **QUICK))


@pytest.mark.parametrize("stalls", [False, True])
def test_a_store_holds_nothing_from_a_kernel_that_gave_up(videos, tmp_path, monkeypatch, stalls):
    monkeypatch.setattr("flowprep.store.writer.MOST_SHARD_SECONDS", 0)  # whatever is written is published at once
    options = {"strides": [1, 2], "overrides": SET_QUICK}
    one_size_at_a_time = open_device("emulated")
    one_size_at_a_time.most_frame_sizes = 1
    extract([videos], tmp_path / "expected", one_size_at_a_time, **options)
    device = open_device("emulated", resident=1 if stalls else None)
    device.levels.patience = 50 if stalls else device.levels.patience
    with pytest.warns(RuntimeWarning, match="tiled kernel") if stalls else nullcontext():
        assert extract([videos], tmp_path / "store", device, **options).done == 5
    assert contents(tmp_path / "store") == contents(tmp_path / "expected")
