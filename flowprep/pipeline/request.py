"""Reconciling what a run asks for with what its store has fixed. Omitted options take the stored values."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from itertools import product
from typing import Any

from flowprep.correction import Correction
from flowprep.errors import FlowprepError
from flowprep.limits import MAX_STACKS, MAX_STRIDE, positive_number, whole_number
from flowprep.methods import MethodSpec, method_spec, recorded_spec
from flowprep.store.codecs import DEFAULT_PRECISION_PX, FLOW_CODECS
from flowprep.store.records import RGB_STACK, StackKey
from flowprep.store.settings import Settings
from flowprep.video.geometry import Geometry

PAPER_STRIDES = (1, 2, 4, 6, 8, 12, 15, 30, 45)


@dataclass(frozen=True)
class Request:
    """A run's options as they were given; None is omitted."""

    strides: Iterable[int] | int | str | None = None
    gammas: Iterable[float] | float | None = None
    scale: float | None = None
    remove_dominant: bool | None = None
    methods: Iterable[str] | str | None = None
    preset: str | None = None
    overrides: Mapping[str, Any] | None = None
    geometry: Geometry = Geometry()  # noqa: RUF009
    rgb: bool | None = None
    codec: str | None = None
    precision: float | None = None

    def __post_init__(self) -> None:
        for name in ("strides", "gammas", "methods"):
            if isinstance(getattr(self, name), Iterator):
                object.__setattr__(self, name, list(getattr(self, name)))

    def resolve(self, stored: Settings | None) -> Settings:
        """The settings of this run. Its `requested` are the stacks that it wants."""
        stacks = self._stacks(stored.requested if stored else frozenset())
        names = sorted({stack.method for stack in stacks - {RGB_STACK}})
        overrides = self._overrides(names)
        fixed = stored.methods if stored else {}
        methods = {name: self._method(name, overrides[name], fixed.get(name)) for name in names}
        codec = self.codec or (stored.codec if stored else FLOW_CODECS[0])
        if codec not in FLOW_CODECS:
            raise FlowprepError(f"codec is {codec!r}; use {' or '.join(FLOW_CODECS)}")
        precision = stored.precision if stored else DEFAULT_PRECISION_PX
        precision = positive_number("precision", precision if self.precision is None else self.precision, 16)
        return Settings(self._geometry(stored), codec, precision, methods, stacks)

    def _stacks(self, earlier: frozenset[StackKey]) -> frozenset[StackKey]:
        """The stacks asked for earlier, with each given option put in place of theirs."""
        strides = PAPER_STRIDES if isinstance(self.strides, str) and self.strides == "paper" else self.strides
        given = (
            _listed("methods", self.methods),
            [whole_number("stride", stride, 1, MAX_STRIDE) for stride in _listed("strides", strides)],
            _listed("gammas", self.gammas),
            _listed("scale", self.scale),
            _listed("remove_dominant", self.remove_dominant),
        )
        models = earlier - {RGB_STACK} or {StackKey("tvl1", 1)}
        # Uncorrected stacks have no scale of their own to hand down to a new γ.
        scales = sorted({stack.scale for stack in models if stack.gamma != 1})
        choices = {tuple(None if new else old for new, old in zip(given, stack)) for stack in models}
        stacks = set()
        for kept in choices:
            options = [new or [old] for new, old in zip(given, kept)]
            options[3] = given[3] or (scales if given[2] else []) or options[3]
            for method, stride, *correction in product(*options):
                stacks.add(StackKey.of(method, stride, Correction(*correction)))
                if len(stacks) > MAX_STACKS:
                    raise FlowprepError(f"that is over {MAX_STACKS} stacks a video; give fewer strides or gammas")
        return frozenset(stacks | ({RGB_STACK} if self.rgb or (self.rgb is None and RGB_STACK in earlier) else set()))

    def _overrides(self, names: list[str]) -> dict[str, dict[str, Any]]:
        overrides: dict[str, dict[str, Any]] = {name: {} for name in names}
        for dotted, value in (self.overrides or {}).items():
            method, _, parameter = dotted.rpartition(".")
            method = method or (names[0] if len(names) == 1 else "")
            if method not in overrides:
                raise FlowprepError(f"--set {dotted} names no method of this run; write it like {names[0]}.{parameter}")
            overrides[method][parameter] = value
        return overrides

    def _method(self, name: str, overrides: dict[str, Any], stored: dict[str, Any] | None) -> dict[str, Any]:
        if not stored:
            method = method_spec(name, self.preset, overrides)
            return {"preset": method.preset, "params": _as_json(method)}
        preset = method_spec(name, self.preset).preset
        if preset == self.preset and preset != stored["preset"]:  # a preset that the method lacks asks nothing of it
            raise _contradiction(f"{name} preset", stored["preset"], preset)
        for key, value in _as_json(recorded_spec(name, stored, overrides)).items():
            if key in overrides and value != stored["params"].get(key):
                raise _contradiction(f"{name}.{key}", stored["params"].get(key), value)
        return stored

    def _geometry(self, stored: Settings | None) -> Geometry:
        if stored is None:
            return self.geometry
        for name in (field.name for field in fields(Geometry)):
            asked = getattr(self.geometry, name)
            if asked is not None and asked != getattr(stored.geometry, name):
                describe = Geometry.describe_rate if name == "fps" else Geometry.describe_size
                what = "frame rate" if name == "fps" else "frame size"
                raise _contradiction(what, describe(stored.geometry), describe(self.geometry))
        return stored.geometry


def method_specs(settings: Settings) -> dict[str, MethodSpec]:
    return {name: recorded_spec(name, record) for name, record in settings.methods.items()}


def _listed(name: str, values: Any) -> list[Any]:
    if values is None:
        return []
    listed = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    if not listed:
        raise FlowprepError(f"{name} is empty; give at least one, or leave it out")
    return listed


def _as_json(method: MethodSpec) -> dict[str, Any]:
    return json.loads(json.dumps(asdict(method.params), default=lambda number: number.item()))


def _contradiction(what: str, stored: object, asked: object) -> FlowprepError:
    return FlowprepError(
        f"the store's {what} is {stored}, and this run asks for {asked}; leave the option out or use another store"
    )
