"""Methods that other packages add through an entry point. A package is imported only when its method is asked for."""

import inspect
import re
from importlib.metadata import entry_points
from typing import Any

from flowprep.errors import FlowprepError
from flowprep.methods.base import Method, Params

GROUP = "flowprep.methods"
_NAME = re.compile(r"[a-z][a-z0-9_-]{0,31}")  # it becomes part of file names, stack names and commands
_RESERVED_NAME = "rgb"  # a store's frames go by it

_loaded: dict[str, type[Method]] = {}


def installed_names() -> list[str]:
    return sorted(entry_points(group=GROUP).names)


def installed_method(name: str) -> type[Method] | None:
    """None if no package adds `name`. Raises FlowprepError if one does, and it cannot be used."""
    if name in _loaded:
        return _loaded[name]
    found = {entry.value: entry for entry in entry_points(group=GROUP, name=name)}
    if not found:
        return None
    if len(found) > 1:
        raise FlowprepError(f"method {name!r} is both {' and '.join(sorted(found))}; uninstall all but one")
    ((target, entry),) = found.items()
    what = f"method {name!r} ({target}) cannot be used"
    if not _NAME.fullmatch(name) or name == _RESERVED_NAME:
        raise FlowprepError(
            f"{what}: a name has up to 32 of a-z, 0-9, _ and -, starts with a letter, and is not {_RESERVED_NAME}"
        )
    try:
        method = entry.load()
    except (Exception, SystemExit) as error:
        raise FlowprepError(f"{what}: importing it raises {type(error).__name__}: {error}") from error
    if flaw := _flaw(method):
        raise FlowprepError(f"{what}: {flaw}")
    _loaded[name] = method
    return method


def _flaw(method: Any) -> str | None:
    if not (isinstance(method, type) and issubclass(method, Method)):
        return "it is not a subclass of flowprep.plugins.TorchMethod or NumpyMethod"
    if inspect.isabstract(method):
        return f"it does not define {', '.join(sorted(method.__abstractmethods__))}"
    presets = getattr(method, "presets", None)
    if not (isinstance(presets, dict) and presets and all(isinstance(each, Params) for each in presets.values())):
        return "its presets must be like {'default': Params()}"
    return None
