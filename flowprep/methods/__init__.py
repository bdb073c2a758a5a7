"""Flow methods by name, and their parameters."""

import dataclasses
from collections.abc import Mapping
from importlib import import_module
from typing import Any, NamedTuple

from flowprep.errors import FlowprepError
from flowprep.methods.base import Method, Params
from flowprep.video.geometry import View

METHODS = {
    "tvl1": "flowprep.methods.tvl1:TvL1",
    "ldof": "flowprep.methods.ldof:Ldof",
    "deepflow": "flowprep.methods.deepflow:DeepFlow",
    "epicflow": "flowprep.methods.epicflow:EpicFlow",
    "farneback": "flowprep.methods.opencv:Farneback",
    "dis": "flowprep.methods.opencv:Dis",
}
PRESETS = ("track", "deep", "denseflow")


class MethodSpec(NamedTuple):
    name: str
    preset: str
    params: Params  # the preset's, with any overrides

    @property
    def cls(self) -> type[Method]:
        return method_class(self.name)

    @property
    def view(self) -> View:
        """The form in which it takes a video's frames."""
        return View(self.cls.colour, self.params.resize)


def method_class(name: str) -> type[Method]:
    if name not in METHODS:
        raise FlowprepError(f"method is {name!r}; use one of {', '.join(METHODS)}")
    module, attribute = METHODS[name].split(":")
    return getattr(import_module(module), attribute)


def method_spec(name: str, preset: str | None = None, overrides: Mapping[str, Any] | None = None) -> MethodSpec:
    """A method with the parameters of `preset` (or its default, if it has no such preset), and `overrides`."""
    presets = method_class(name).presets
    if preset is not None and preset not in PRESETS:
        raise FlowprepError(f"preset is {preset!r}; use one of {', '.join(PRESETS)}")
    if preset is None or preset not in presets:
        preset = next(iter(presets))
    params = presets[preset]
    known = [field.name for field in dataclasses.fields(params)]
    changes = {key: tuple(value) if isinstance(value, list) else value for key, value in (overrides or {}).items()}
    for key in changes:
        if key not in known:
            raise FlowprepError(f"{name} has no parameter {key!r}; it has {', '.join(known)}")
    return MethodSpec(name, preset, dataclasses.replace(params, **changes))


def recorded_spec(name: str, record: Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> MethodSpec:
    """A method as a store or a run folder records it. Its values stand even if the preset has been retuned since."""
    return method_spec(name, record["preset"], {**record["params"], **(overrides or {})})
