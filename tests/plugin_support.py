"""Installing methods as a package would."""

import importlib
import re
import sys
from pathlib import Path

import pytest

from flowprep.methods import installed

PAGE = Path(__file__).parents[1] / "docs/own-method.md"


def documented(language):
    """The code blocks of the page on one's own method."""
    return re.findall(rf"```{language}\n(.*?)```", PAGE.read_text(), re.DOTALL)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Install a package that has this module's `code`, and methods as {name: "module:Class"}. Returns its metadata."""
    site, modules = tmp_path / "site", []
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(installed, "_loaded", {})

    def install(module, code, methods):
        (site / f"{module}.py").write_text(code)
        metadata = site / f"{module}-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
        lines = [f"{name} = {target}\n" for name, target in methods.items()]
        (metadata / "entry_points.txt").write_text("[flowprep.methods]\n" + "".join(lines))
        importlib.invalidate_caches()
        modules.append(module)
        return metadata

    yield install
    for module in modules:
        sys.modules.pop(module, None)
