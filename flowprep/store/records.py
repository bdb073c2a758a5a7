"""What a shard says about its content, and how the records of several shards add up to one video."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from flowprep.correction import DEFAULT_SCALE_PX, Correction
from flowprep.video.sources import Fingerprint


class StackKey(NamedTuple):
    """Names one of a video's stacks. Make it with `of`, which gives equal corrections equal keys."""

    method: str
    stride: int
    gamma: float = 1.0
    scale: float = DEFAULT_SCALE_PX
    remove_dominant: bool = False

    @classmethod
    def of(cls, method: str, stride: int, correction: Correction) -> "StackKey":
        return cls(method, stride, correction.gamma, correction.scale, correction.remove_dominant)

    @property
    def correction(self) -> Correction:
        return Correction(self.gamma, self.scale, self.remove_dominant)

    def __str__(self) -> str:
        if self == RGB_STACK:
            return "RGB frames"
        scale = f", scale {self.scale:g}" if self.scale != DEFAULT_SCALE_PX else ""
        removed = ", dominant motion removed" if self.remove_dominant else ""
        return f"{self.method} stride {self.stride}, gamma {self.gamma:g}{scale}{removed}"

    def options(self) -> str:
        """The options of `flowprep extract` that compute this stack."""
        if self == RGB_STACK:
            return "--rgb"
        # Nothing is left out, since an omitted option would take the store's value.
        scale = f" --scale {self.scale:g}" if self.gamma != 1 else ""
        dominant = "--remove-dominant" if self.remove_dominant else "--keep-dominant"
        return f"--method {self.method} --stride {self.stride} --gamma {self.gamma:g}{scale} {dominant}"


RGB_STACK = StackKey("rgb", 0)


class Part(NamedTuple):
    """The fields `start` to `stop` of a stack, in one dataset."""

    stack: StackKey
    codec: str
    step_px: float
    derived: bool  # corrected from stored flow, not from the solver's
    start: int
    stop: int
    dataset: str
    shard: str = ""

    def to_json(self) -> dict[str, Any]:
        return dict(zip((*StackKey._fields, *Part._fields[1:-1]), (*self.stack, *self[1:-1])))

    @classmethod
    def from_json(cls, p: dict[str, Any], shard: str) -> "Part":
        stack = StackKey(p["method"], p["stride"], p["gamma"], p["scale"], p["remove_dominant"])
        return cls(stack, p["codec"], p["step_px"], p["derived"], p["start"], p["stop"], p["dataset"], shard)


class Failure(NamedTuple):
    key: str
    stage: str  # "decode" is the video's own fault; "read", "solve", "hang" and "crash" are retried by the next run
    reason: str


class Facts(NamedTuple):
    """What is known of a video once it has been decoded to its end."""

    frames: int
    width: int
    height: int
    source_width: int
    source_height: int
    fps: float
    notes: Sequence[str]
    dropped_strides: Sequence[int]
    first_timestamp: int = 0  # where its rows begin in the shard's `timestamps` and `source_frames`


@dataclass
class Entry:
    """One shard's record of one video."""

    key: str
    path: str
    fingerprint: Fingerprint
    revision: int  # a run's time in ns, raised above every earlier revision of the key that it saw
    parts: list[Part] = field(default_factory=list)
    facts: Facts | None = None
    failure: Failure | None = None
    written_ns: int = 0
    shard: str = ""
    given: Sequence[str] = ()  # the arguments of `extract` that led to it

    def to_json(self) -> dict[str, Any]:
        return {
            "key": self.key,
            "path": self.path,
            "given": self.given,
            "fingerprint": self.fingerprint._asdict(),
            "revision": self.revision,
            "written_ns": self.written_ns,
            "video": self.facts and self.facts._asdict(),
            "failure": self.failure and {"stage": self.failure.stage, "reason": self.failure.reason},
            "stacks": [part.to_json() for part in self.parts],
        }

    @classmethod
    def from_json(cls, entry: dict[str, Any], shard: str) -> "Entry":
        return cls(
            entry["key"],
            entry["path"],
            Fingerprint(**entry["fingerprint"]),
            entry["revision"],
            [Part.from_json(part, shard) for part in entry["stacks"]],
            Facts(**entry["video"]) if entry["video"] else None,
            Failure(entry["key"], **entry["failure"]) if entry["failure"] else None,
            entry["written_ns"],
            shard,
            entry["given"],
        )


class History:
    """All the entries of one key. Only the newest fingerprint counts, and of each stack the newest whole version.

    Attributes
    ----------
    current : the entries of the newest fingerprint, newest first
    described : the newest of them that has the video's facts
    stacks : the parts that make up each whole stack, in order
    unfinished : the parts of stacks that are newer than those, but still have gaps
    """

    def __init__(self, entries: Iterable[Entry]) -> None:
        ordered = sorted(entries, key=lambda entry: (entry.revision, entry.written_ns, entry.shard), reverse=True)
        self.newest = ordered[0]
        # A source that could not even be read has no fingerprint, and must not hide what is stored.
        self.known = next((entry for entry in ordered if entry.fingerprint.digest), self.newest)
        self.current = [entry for entry in ordered if entry.fingerprint.digest in (self.known.fingerprint.digest, "")]
        self.described = next((entry for entry in self.current if entry.facts), None)
        self.facts = self.described.facts if self.described else None
        versions: dict[tuple[Any, ...], list[Part]] = {}
        for entry in self.current:
            for part in entry.parts:
                versions.setdefault(part[:4], []).append(part)
        self.stacks: dict[StackKey, list[Part]] = {}
        self.unfinished: list[Part] = []
        for (stack, *_), parts in versions.items():
            if stack not in self.stacks:
                chain = _chain(parts)
                if self.facts and chain and chain[-1].stop == self.facts.frames - stack.stride:
                    self.stacks[stack] = chain
                else:
                    self.unfinished += parts

    @property
    def failure(self) -> Failure | None:
        """The newest run's failure, unless a run has succeeded since."""
        # One piece of a long video may fail and a later one succeed, which leaves gaps.
        last_run = [entry for entry in self.current if entry.revision == self.newest.revision]
        return next((entry.failure for entry in (last_run if self.unfinished else last_run[:1]) if entry.failure), None)

    @property
    def dropped_strides(self) -> list[int]:
        return sorted({stride for entry in self.current if entry.facts for stride in entry.facts.dropped_strides})

    @property
    def is_visible(self) -> bool:
        """Whether readers see the video: it has a whole stack, or was too short for any."""
        return self.facts is not None and (bool(self.stacks) or bool(self.dropped_strides))


def _chain(parts: list[Part]) -> list[Part]:
    """Parts that reach as far from field 0 as they can without a gap. Among equals, the first listed is taken."""
    chain: list[Part] = []
    reached = 0
    for part in sorted(parts, key=lambda part: (part.start, -part.stop)):
        if part.start <= reached < part.stop:
            chain.append(part)
            reached = part.stop
    return chain
