"""The caches of compiled kernels."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import flowprep
from flowprep.devices import caches
from flowprep.devices.cpu import kernel_cache
from flowprep.devices.cpu.jit import jit
from tests.support import extracted, panning, write_lossless


def doubled(values):
    return 2 * values[0]


def is_loaded(dtype=np.float32):
    """Whether a new process would find the kernel in the cache."""
    kernel = jit(doubled)
    assert kernel(np.array([3], dtype)) == 6
    return bool(kernel.stats.cache_hits)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def install(tmp_path):
    """A copy of the package, with nothing cached."""
    ignored = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(Path(flowprep.__file__).parent, tmp_path / "site/flowprep", ignore=ignored)


def run_in(install, code, **variables):
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    environment |= {"PYTHONPATH": str(install.parent)} | variables
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=install.parent, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_a_store_is_read_with_a_read_only_install_and_no_home(install, tmp_path):
    store = extracted(write_lossless(tmp_path / "a.mkv", panning(2, 16, 16)), tmp_path / "store", codec="packed")
    (install / "devices/cpu/__pycache__").touch()  # a file in a folder's place stops root, too
    code = f"import flowprep; print(flowprep.open_store({str(store.path)!r})['a.mkv'].flow()[0].sum())"
    assert run_in(install, code, HOME=os.devnull) == str(store["a.mkv"].flow()[0].sum())


def test_a_read_only_install_caches_in_the_home_and_an_upgrade_is_noticed(install, tmp_path):
    (install / "devices/cpu/__pycache__").touch()
    (install / "devices/cpu/example.py").write_text(
        "from flowprep.devices.cpu.jit import jit\nfrom flowprep.devices.cpu.lanes import LANES\n"
        "@jit\ndef lanes(): return LANES"
    )
    code = "from flowprep.devices.cpu.example import lanes; print(lanes(), len(lanes.stats.cache_hits))"
    home = str(tmp_path / "home")
    assert [run_in(install, code, HOME=home) for _ in range(2)] == ["16 0", "16 1"]
    with (install / "devices/cpu/lanes.py").open("a") as file:
        file.write("LANES = 17\n")
    assert run_in(install, code, HOME=home) == "17 0"


def test_every_file_that_kernels_take_code_from_is_watched(install, monkeypatch):
    monkeypatch.setattr(kernel_cache, "_HERE", install / "devices/cpu")
    files = [*install.glob("devices/cpu/*.py"), install / "devices/level.py", install / "train/idt/tracks.py"]
    digests = set()
    for file in files:
        file.write_text(file.read_text() + "\n")
        digests.add(kernel_cache._digest_of_sources.__wrapped__(install / "train/idt"))
    assert len(digests) == len(files)


def test_each_cpu_and_signature_has_a_file_that_no_other_writes(folder, monkeypatch):
    """So processes that compile at once, and see nothing of each other's files, cannot mix them up."""
    codegen = type(jit(doubled).targetctx.codegen())
    names = set()
    for cpu, dtype in [("+avx2", np.float32), ("+avx512f", np.float32), ("+avx2", np.int32)]:
        monkeypatch.setattr(codegen, "magic_tuple", lambda self, cpu=cpu: ("x86_64", "generic", cpu))
        assert not is_loaded(dtype) and is_loaded(dtype)
        (file,) = folder.iterdir()
        names.add(file.name)
        file.unlink()
    assert len(names) == 3


def test_a_damaged_file_is_compiled_anew(folder):
    assert not is_loaded()
    (file,) = folder.iterdir()
    file.write_bytes(file.read_bytes()[:-100])
    assert not is_loaded() and is_loaded()


@pytest.mark.parametrize("has_home", [True, False])
def test_cupy_keeps_its_kernels_in_memory_if_it_has_no_folder(tmp_path, monkeypatch, has_home):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path) if has_home else os.devnull})
    monkeypatch.setattr(caches, "find_spec", lambda name: True)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    caches.go_without_an_unwritable_cupy_cache()
    assert os.environ.get("CUPY_CACHE_IN_MEMORY") == (None if has_home else "1")
    assert os.path.isdir(os.environ.get("CUPY_CACHE_DIR", tmp_path / ".cupy/kernel_cache"))
