"""A rerun computes only what is missing or stale."""

import os
import shutil
from functools import partial

import numpy as np
import pytest

import flowprep
from flowprep.correction import Correction
from flowprep.devices import get_device
from flowprep.errors import FlowprepError
from flowprep.methods import method_spec
from flowprep.methods.tvl1 import TvL1
from flowprep.pipeline.engine import run_jobs
from flowprep.pipeline.jobs import Job, Recipe
from flowprep.pipeline.plan import make_plan, raced_keys
from flowprep.pipeline.recorrect import add_corrections
from flowprep.pipeline.request import Request
from flowprep.pipeline.runner import Observer, _record_crash
from flowprep.pipeline.shard_sink import ShardSink, open_shard_sink
from flowprep.store import RGB_STACK, StackKey, maintenance, writer
from flowprep.store.index import Index
from flowprep.store.runs import run_folder
from flowprep.store.settings import load_settings
from flowprep.video.geometry import Geometry
from flowprep.video.inputs import find_sources
from tests.support import contents, extract_here, panning, write_lossless


@pytest.fixture
def videos(tmp_path):
    write_lossless(tmp_path / "in/a.avi", panning(9, 20, 24))
    write_lossless(tmp_path / "in/b.avi", panning(4, 20, 24, seed=1))
    return tmp_path / "in"


@pytest.fixture
def store(videos, tmp_path):
    return extract_here([videos], tmp_path / "store", strides=[1, 4], geometry=Geometry(short_side=20)).path


def plan_for(videos, store, retry_failed=False, **options):
    settings = Request(**options).resolve(load_settings(store))
    return make_plan(find_sources([videos]), Index(store), settings, retry_failed=retry_failed, upgrade=True)


def missing(*arguments, **options):
    return {job.source.key: set(job.stacks) for job in plan_for(*arguments, **options).jobs}


def test_only_what_is_new_is_planned(videos, store):
    assert missing(videos, store) == {}
    assert missing(videos, store, strides=[1, 2]) == dict.fromkeys(["a.avi", "b.avi"], {StackKey("tvl1", 2)})  # noqa: RUF024
    assert missing(videos, store, rgb=True)["a.avi"] == {RGB_STACK}
    assert missing(videos, store, gammas=[1, 5]) == {
        "a.avi": {StackKey("tvl1", 1, 5.0), StackKey("tvl1", 4, 5.0)},
        "b.avi": {StackKey("tvl1", 1, 5.0)},
    }
    shutil.copy(videos / "a.avi", videos / "c.avi")
    assert missing(videos, store) == {"c.avi": {StackKey("tvl1", 1), StackKey("tvl1", 4)}}


def test_extending_equals_doing_it_at_once(videos, store, tmp_path):
    for options in ({"strides": [2]}, {"gammas": [5]}, {"methods": ["dis"]}, {"rgb": True}):
        extract_here([videos], store, **options)
    everything = {"strides": [1, 2, 4], "gammas": [1, 5], "methods": ["tvl1", "dis"], "rgb": True}
    assert contents(store) == contents(extract_here([videos], tmp_path / "whole", **everything).path)


def test_a_copied_data_set_is_unchanged_but_another_video_collides(videos, store, tmp_path):
    scratch = shutil.copytree(videos, tmp_path / "scratch", copy_function=shutil.copyfile)
    assert missing(scratch, store) == {}
    write_lossless(scratch / "a.avi", panning(9, 20, 24, seed=5))
    with pytest.raises(FlowprepError, match=r"has 'a\.avi' from .*in/a\.avi.* another video"):
        missing(scratch, store)


def test_a_changed_video_hides_its_old_stacks(videos, store):
    original = (videos / "a.avi").read_bytes()
    write_lossless(videos / "a.avi", panning(6, 20, 24, dx=-1))
    video = extract_here([videos], store, strides=[2])["a.avi"]
    assert video.stacks == [StackKey("tvl1", 2)] and video.frames == 6
    (videos / "a.avi").write_bytes(original)
    assert extract_here([videos], store, strides=[2])["a.avi"].flow(2).shape[0] == 7


def test_an_undecodable_video_is_retried_when_it_changes_or_on_request(videos, store):
    (videos / "c.avi").write_text("no video")
    assert [failure[:2] for failure in extract_here([videos], store).failures] == [("c.avi", "decode")]
    assert missing(videos, store) == {} and len(plan_for(videos, store).failures) == 1
    assert list(missing(videos, store, retry_failed=True)) == ["c.avi"]
    shutil.copy(videos / "a.avi", videos / "c.avi")
    repaired = extract_here([videos], store)
    assert "c.avi" in repaired.videos and repaired.failures == []


def test_a_source_that_has_gone_keeps_its_stacks(videos, store):
    (videos / "list.txt").write_text("a.avi\nb.avi")
    before = contents(store)
    os.rename(videos / "a.avi", videos / "away")
    assert extract_here([videos / "list.txt"], store, strides=[2]).failures[0].stage == "read"
    assert contents(store).items() >= before.items()
    os.rename(videos / "away", videos / "a.avi")
    assert extract_here([videos / "list.txt"], store).failures == []


def test_a_finer_encoding_replaces_a_coarser_but_never_the_reverse(videos, store):
    assert missing(videos, store, codec="jpeg") == missing(videos, store, precision=0.5) == {}
    assert extract_here([videos], store, precision=1 / 64)["a.avi"].flow().step_px == 1 / 64
    assert missing(videos, store) == missing(videos, store, precision=1 / 64) == {}


def test_an_interrupted_video_is_hidden_and_goes_on_where_it_stopped(videos, tmp_path, monkeypatch):
    device, write = get_device("cpu"), ShardSink.write
    device.batch_pixels = 4 * 20 * 24

    def dying(self, clip, stack, start, encoded):
        if start >= 5:
            raise KeyboardInterrupt
        write(self, clip, stack, start, encoded)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writer, "MOST_SHARD_BYTES", 0)
        patch.setattr(ShardSink, "write", dying)
        extract_here([videos], tmp_path / "store", device, strides=[1, 2])
    assert flowprep.open_store(tmp_path / "store").videos == []
    assert [job.start for job in plan_for(videos, tmp_path / "store").jobs] == [4, 0]
    resumed = extract_here([videos], tmp_path / "store")
    assert contents(resumed.path) == contents(extract_here([videos], tmp_path / "whole", strides=[1, 2]).path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"geometry": Geometry((64, 48))}, "frame size is short side 20, and this run asks for 64x48"),
        ({"geometry": Geometry(fps=10)}, "frame rate is each video's own, and this run asks for 10 fps"),
        ({"preset": "denseflow"}, "tvl1 preset is track, and this run asks for denseflow"),
        ({"overrides": {"tvl1.tau": 0.1}}, r"tvl1\.tau is 0\.25, and this run asks for 0\.1"),
        ({"overrides": {"dis.x": 1}}, "names no method of this run"),
    ],
)
def test_contradicting_options_are_refused(videos, store, options, message):
    with pytest.raises(FlowprepError, match=message):
        missing(videos, store, **options)


def test_retuning_a_preset_locks_nobody_out(videos, store, monkeypatch):
    before = load_settings(store).methods
    monkeypatch.setitem(TvL1.presets, "track", method_spec("tvl1", None, {"warps": 9}).params)
    assert Request(preset="track").resolve(load_settings(store)).methods == before


def test_correcting_a_store_without_its_videos(videos, store):
    shutil.rmtree(videos)
    before = contents(store)
    with pytest.raises(FlowprepError, match=r"flowprep extract .* --gamma 50"):
        add_corrections(store, [Correction(2), Correction(50)], Observer())
    assert contents(store) == before
    assert add_corrections(store, [Correction(5), Correction(0.5)], Observer()).done == 2
    video = flowprep.open_store(store)["a.avi"]
    for gamma in (5, 0.5):
        stack = video.flow(4, gamma)
        assert StackKey("tvl1", 4, gamma) in video.stacks and stack.derived
        assert np.abs(stack[:] - flowprep.correct(video.flow(4)[:], gamma)).max() <= stack.step_px / 2
    assert add_corrections(store, [Correction(5)], Observer()).skipped == 2


def test_a_bare_rerun_keeps_each_stacks_own_scale(videos, store):
    extract_here([videos], store, gammas=[5])
    extract_here([videos], store, gammas=[0.5], scale=10)
    assert missing(videos, store) == {}


def test_a_filled_gap_clears_its_failure(videos, tmp_path):
    store = extract_here([videos / "b.avi"], tmp_path / "store").path
    job = Job(find_sources([videos])[0], (StackKey("tvl1", 1),), revision=1)
    with run_folder(store) as scratch:
        recipe = Recipe(
            Geometry(), {"tvl1": method_spec("tvl1")}, partial(open_shard_sink, store, scratch, "exact", 1 / 16)
        )
        run_jobs([job._replace(start=4)], recipe, get_device("cpu"), 1)
        _record_crash(job._replace(stop=4), "killed", recipe)
    assert [failure.stage for failure in flowprep.open_store(store).failures] == ["crash"]
    repaired = extract_here([videos], store)
    assert repaired.failures == [] and len(repaired["a.avi"].flow()) == 8


def test_two_runs_that_race_for_a_key_are_told_and_lose_nothing(videos, tmp_path):
    other = write_lossless(tmp_path / "other/a.avi", panning(3, 20, 24, seed=7))
    store, elsewhere = (extract_here([v], tmp_path / n).path for v, n in ((videos, "store"), (other, "elsewhere")))
    shutil.copytree(elsewhere / "shards", store / "shards", dirs_exist_ok=True)
    jobs = [Job(source, ()) for source in find_sources([videos])]
    assert [failure[:2] for failure in raced_keys(jobs, Index(store), since_ns=0)] == [("a.avi", "collision")]
    assert maintenance.compact(store) == 0
