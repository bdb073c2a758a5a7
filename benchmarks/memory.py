"""Whether a worker's memory levels off as the number of videos grows."""

from benchmarks.common import Setup, copies, main, timed_command
from flowprep.video.encode import write_video
from flowprep.video.generated import generated_frames

COUNTS = (500, 4000, 14_000, 40_000)


def many_clips(setup: Setup) -> None:
    """The clips are tiny, so that what is kept for each shows beside what its frames take."""
    clip = setup.folder / "clip.mp4"
    write_video(clip, list(generated_frames("walk", 4, (32, 32))))
    options = ("--stride", "1,2", "--gamma", "1,5", "--device", setup.device)
    timed_command("extract", clip, "-o", setup.folder / "compiled", *options)  # the compiler's memory is not measured
    for count in COUNTS:
        videos = copies([clip], count, setup.folder / "videos")
        run = timed_command("extract", videos, "-o", setup.folder / f"store{count}", *options, watch_memory=True)
        print(f"{count:,} clips: the largest worker takes {run.worker_peak_bytes / 1e6:.0f} MB ({run.seconds:.0f} s)")


if __name__ == "__main__":
    main(__doc__, [many_clips])
