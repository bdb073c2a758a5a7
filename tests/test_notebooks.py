"""What people use when they work interactively: progress, pictures of flow, `dir` and `help`."""

import asyncio
import builtins
import sys
from types import SimpleNamespace

import pytest

import flowprep
from tests.support import extract, panning, write_lossless


@pytest.fixture
def video(tmp_path):
    return write_lossless(tmp_path / "a.mkv", panning(9, 32, 32))


def test_extract_is_silent_unless_asked_and_then_draws_a_bar_on_a_terminal(video, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")  # Rich then takes any stream for a terminal
    monkeypatch.setenv("TERM", "xterm")
    extract(video, tmp_path / "quiet")
    assert capsys.readouterr() == ("", "")
    extract(video, tmp_path / "loud", progress=True)
    output, errors = capsys.readouterr()
    assert not output and "Estimate: 1 of 1 videos" in errors and "━" in errors and "1/1 videos" in errors


def test_extract_runs_inside_a_notebooks_event_loop_and_updates_one_output(video, tmp_path, monkeypatch):
    outputs, updates = [], []

    def display(content, *, raw, display_id):
        outputs.append(content)
        return SimpleNamespace(update=lambda content, raw: updates.append(content))

    async def cell():
        return flowprep.extract(video, tmp_path / "store", device="cpu", progress=True)

    monkeypatch.setattr(builtins, "get_ipython", type("ZMQInteractiveShell", (), {}), raising=False)
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    assert asyncio.run(cell()).done == 1
    assert len(outputs) == 1 and outputs[0]["text/html"].startswith('<progress value="0" max="8">')
    assert updates[-1] == {"text/plain": ""}
