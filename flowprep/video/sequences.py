"""Which of a folder's images are a video's frames, and in which order."""

import fnmatch
import os
import re
from itertools import pairwise

from flowprep.errors import VideoError

IMAGE_SUFFIXES = frozenset((".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"))
_FRAMES_PREFIX = "img_"  # as denseflow, TSN and mmaction2 name frames
_FLOW_PREFIX = re.compile(r"flow_.*|[xy]_")  # and the flow that they keep beside them
_CLOCK_LETTERS = re.compile(r"(?<=\d)(T|h|m|s|.at.)(?=\d)")  # as in 2024-01-01T12h30m05
_SEQUENCE_NAME = re.compile(
    r""".* (
        [^\W\d_] \d+ (?= \D+ \d )              # up to a number that follows a letter, with another number to come
        | \d (?= [\W_]* [^\W\d_]+ [\W_]* \d )  # or up to one that has a word between it and the next
    )""",
    re.VERBOSE,
)
_MANY_IMAGES = 10
_ADVICE = "choose one with --frame-pattern, such as 'img_*.jpg'"


def is_image_name(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES and not name.startswith(".")


def images_in(folder: str, pattern: str = "") -> list[str]:
    """The names of the images that `pattern` fits or, without one, of all but those that are plainly no frames.

    They are sorted as text.
    """
    names = sorted(filter(is_image_name, os.listdir(folder)))
    return fnmatch.filter(names, pattern) if pattern else _without_other_sequences(names)


def _without_other_sequences(names: list[str]) -> list[str]:
    prefixes = [_prefix(name) for name in names]
    found = {prefix for prefix in prefixes if prefix is not None}
    not_flow = {prefix for prefix in found if not _FLOW_PREFIX.fullmatch(prefix)}
    wanted = {_FRAMES_PREFIX} if _FRAMES_PREFIX in found else not_flow or found
    return [name for name, prefix in zip(names, prefixes) if prefix is None or prefix in wanted]


def _prefix(name: str) -> str | None:
    """The text before its first number, in lower case; None if it has no number."""
    found = re.match(r"(\D*)\d", os.path.splitext(name)[0])
    return found[1].lower() if found else None


def look_like_frames(names: list[str], videos_beside: int) -> bool:
    """Whether a folder's images are frames, and not its videos' thumbnails or a few pictures such as screenshots."""
    if len(names) >= _MANY_IMAGES:
        return len(names) > 2 * videos_beside
    numbers = sorted(int(found[-1]) for name in names if (found := re.findall(r"\d+", os.path.splitext(name)[0])))
    steps = {later - earlier for earlier, later in pairwise(numbers)}
    return not videos_beside and bool(numbers) and (1 in steps or len(steps - {0}) <= 1)


def in_order(names: list[str]) -> tuple[list[str], list[str]]:
    """Image names by their numbers (2 before 10), and notes on what is odd. Raises VideoError if that is ambiguous."""
    by_prefix: dict[str | None, list[str]] = {}
    for name in names:
        by_prefix.setdefault(_prefix(name), []).append(name)
    left_out = by_prefix.pop(None, [])
    if not by_prefix:
        return names, []
    sequence, *others = sorted(by_prefix.values(), key=len, reverse=True)
    if others and (len(others[0]) > 1 or len(sequence) == 1):
        raise _mixed(sequence[0], others[0][0])
    left_out += [name for (name,) in others]

    stems = {name: os.path.splitext(name)[0] for name in sequence}
    numbers: dict[str, tuple[float, ...]]
    if all(re.fullmatch(r"\d+(\.\d+)?", stem) for stem in stems.values()):
        numbers = {name: (float(stem),) for name, stem in stems.items()}
    else:
        numbers = {name: tuple(map(int, re.findall(r"\d+", stem))) for name, stem in stems.items()}
    ordered = sorted(sequence, key=numbers.__getitem__)
    _refuse_repeated_counters(ordered, numbers)
    _refuse_numbered_sequences(ordered, stems)

    notes = [f"images left out: {name} is not numbered as the frames are" for name in left_out[:3]]
    steps = [numbers[later][-1] - numbers[earlier][-1] for earlier, later in pairwise(ordered)]
    if 1 in steps and max(steps) > 1:
        notes.append(f"missing frames: the frame numbers have a gap after {ordered[steps.index(max(steps))]}")
    return ordered, notes


def _refuse_repeated_counters(ordered: list[str], numbers: dict[str, tuple[float, ...]]) -> None:
    """The last number counts the frames, unless there are so many that they are a date and time, or the first does."""
    if len({numbers[name][0] for name in ordered}) == len(ordered):
        return
    first_with: dict[tuple[float, ...], str] = {}
    for name in ordered:
        counter = numbers[name] if len(numbers[name]) > 2 else numbers[name][-1:]
        if first_with.setdefault(counter, name) != name:
            raise _mixed(first_with[counter], name)


def _refuse_numbered_sequences(ordered: list[str], stems: dict[str, str]) -> None:
    """A number that some frames share names a sequence if it belongs to a word, as in cam1_007 or take_2_frame_5."""
    groups: dict[str, list[str]] = {}
    for name in ordered:
        found = _SEQUENCE_NAME.match(_CLOCK_LETTERS.sub("_", stems[name]))
        groups.setdefault(found[0] if found else "", []).append(name)
    first, *others = groups.values()
    has_own_first_number = len({re.findall(r"\d+", stems[name])[0] for name in ordered}) == len(ordered)
    if others and len(groups) < len(ordered) and not has_own_first_number:
        raise _mixed(first[0], others[0][0])


def _mixed(one: str, other: str) -> VideoError:
    return VideoError("decode", f"the folder mixes image sequences, such as {one} and {other}; {_ADVICE}")
