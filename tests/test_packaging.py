"""Installed outside the checkout, from a wheel and from a git URL."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from support import export, mlp

ROOT = Path(__file__).parent.parent
FOLDERS = ["compiler", "frontends", "passes", "tools"]
PIP = [sys.executable, "-m", "pip", "-q"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


@pytest.fixture
def clone(tmp_path):
    clone = tmp_path / "clone"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, clone / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in [
        *ROOT.glob("*.py"),
        ROOT / "py.typed",
        ROOT / "pyproject.toml",
        ROOT / "README.md",
    ]:
        shutil.copy(file, clone)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "copy"]):
        subprocess.run(["git", *command], cwd=clone, check=True)
    return clone


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_runs_the_main_job(origin, clone, tmp_path):
    requirement = f"git+{clone.as_uri()}"
    if origin == "wheel":
        sources = {f"secateur/{file.relative_to(clone).as_posix()}" for file in clone.rglob("*.py")}
        subprocess.run([*PIP, "wheel", *OFFLINE, "-w", tmp_path, clone], check=True)
        requirement = next(tmp_path.glob("*.whl"))
        packed = {
            name for name in zipfile.ZipFile(requirement).namelist() if "dist-info" not in name
        }
        assert packed == sources | {"secateur/py.typed", "secateur/tools/page.html"}
    site = tmp_path / "site"
    subprocess.run([*PIP, "install", *OFFLINE, "--target", site, requirement], check=True)

    onnx.save(export(mlp(64, 1024, 1024, 10), (torch.randn(8, 64),)), tmp_path / "m.onnx")
    np.savez(tmp_path / "calib.npz", x0=torch.randn(128, 64).numpy())

    def output(*command):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    assert str(site) in output(sys.executable, "-c", "import secateur; print(secateur.__file__)")
    line = "compile m.onnx --speedup 1.5 --data calib.npz -o small.onnx --json"
    report = json.loads(output(site / "bin" / "secateur", *line.split()))
    assert report["parameters"]["after"] < report["parameters"]["before"]
    assert (tmp_path / "small.onnx").exists()
