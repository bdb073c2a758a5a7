"""What a worker holds must not follow the number of videos. benchmarks/memory.py measures it."""

from flowprep.methods import method_spec
from flowprep.pipeline import balance
from flowprep.pipeline.jobs import Job, Recipe
from flowprep.store import StackKey, writer
from flowprep.video.geometry import Geometry
from flowprep.video.probe import Probe
from flowprep.video.sources import Source


def test_hdf5_does_not_keep_the_metadata_of_every_dataset(tmp_path):
    with writer._create_file(tmp_path / "shard.h5") as file:
        for number in range(3000):
            file[f"stacks/{number}"] = [number]
        *_, cached_objects = file.id.get_mdc_size()
    assert cached_objects < 600


def test_tasks_do_not_grow_with_the_number_of_videos():
    costs = balance.Costs(Recipe(Geometry(), {"tvl1": method_spec("tvl1")}), "cuda", cores=4, sharing=1)
    tiny = balance.Work(Job(Source("a.mp4", "a.mp4"), (StackKey("tvl1", 1),)), Probe(4, 32, 32, 32 * 32))
    for count in (5000, 20_000):
        sizes = [len(jobs) for jobs in balance.make_tasks([tiny] * count, costs, workers=2)]
        assert sum(sizes) == count and max(sizes) == 1000
