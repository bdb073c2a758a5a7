import os
import shutil
import subprocess
import sys
import zipfile

from tests.support import DATA

PROJECT = DATA.parents[1]


def test_a_wheel_built_from_the_sdist_has_all_code_and_finds_its_kernels(tmp_path):
    source = tmp_path / "source"
    for folder in ("flowprep", "kernels"):
        shutil.copytree(PROJECT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    files = {str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()}
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(PROJECT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert {name.replace("flowprep/kernels", "kernels") for name in wheel.namelist()} >= files
        wheel.extractall(tmp_path / "site")
    code = "from flowprep.devices.cuda.sources import kernel_dir; print(kernel_dir())"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    found = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert found.stdout.strip() == str(tmp_path / "site/flowprep/kernels")
