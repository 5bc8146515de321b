"""The wheel, built from the sdist, in a new environment away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import distribution
from pathlib import Path
from zipfile import ZipFile

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = PROJECT["tool"]["setuptools"]["package-dir"]

MAIN_JOB = """
import importlib.util, sys, torch, infiniops
assert infiniops.__file__.startswith(sys.prefix)
assert not any(map(importlib.util.find_spec, ("triton", "cupy", "transformers", "backends", "configs")))
model, x = torch.nn.Sequential(torch.nn.Linear(256, 64)), torch.randn(1, 256)
exact = model(x)
assert (infiniops.quantize_(model, "w4a16")(x) - exact).norm() < 0.2 * exact.norm()
print(infiniops.explain(model, x))

from infiniops.backend import Call, Gemm
from infiniops.device import Device
gpu = Device("cuda", "H100", "nvidia", 90, 132, 227 * 1024)
print(infiniops.runtime.dispatch.choose(Call("linear_w4", gpu, torch.bfloat16, 1, Gemm(64, 256)), None).backend)
"""


def run(*command, cwd):
    environment = os.environ | {"PYTHONPATH": "", "CUDA_VISIBLE_DEVICES": ""}
    ran = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran


def build_wheel(folder):
    """Build from a copy, because setuptools would ship whatever an earlier build left in the checkout."""
    for each in PACKAGES.values():
        shutil.copytree(ROOT / each, folder / each, ignore=shutil.ignore_patterns("__pycache__"))
    for each in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / each, folder)
    run(sys.executable, "-c", "from setuptools.build_meta import build_sdist; build_sdist('.')", cwd=folder)
    options = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")
    run(sys.executable, "-m", "pip", "wheel", *options, *folder.glob("*.tar.gz"), cwd=folder)
    return next(folder.glob("*.whl"))


def borrow(requirements, site):
    """Link these installed packages and all that they require, except Triton, which PyTorch may ask for."""
    for requirement in map(Requirement, requirements):
        if requirement.name == "triton" or (requirement.marker and not requirement.marker.evaluate({"extra": ""})):
            continue
        package = distribution(requirement.name)
        if new := {each.parts[0] for each in package.files} - {"..", *(each.name for each in site.iterdir())}:
            for name in new:
                (site / name).symlink_to(package.locate_file(name))
            borrow(package.requires or (), site)


def test_the_wheel_ships_every_file_and_works_with_only_what_it_requires(tmp_path):
    source, environment = tmp_path / "source", tmp_path / "environment"
    wheel = build_wheel(source)
    shipped = {name for name in ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert "infiniops/py.typed" in shipped
    assert shipped == {
        f"{package}/{path.relative_to(source / folder).as_posix()}"
        for package, folder in PACKAGES.items()
        for path in (source / folder).rglob("*")
        if path.is_file()
    }

    venv.create(environment, symlinks=True)
    python = environment / "bin/python"
    borrow(PROJECT["project"]["dependencies"], Path(sysconfig.get_path("purelib", "venv", {"base": environment})))
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel, cwd=tmp_path)
    assert "cpu        yes: quantize_int8" in run(environment / "bin/infiniops", "info", cwd=tmp_path).stdout
    job = run(python, "-c", MAIN_JOB, cwd=tmp_path)
    assert "runs on cpu" in job.stdout
    assert job.stdout.endswith("\nreference\n")
    assert "cupy: failed to import (ModuleNotFoundError" in job.stderr
    assert "nvidia: failed to import (ModuleNotFoundError" in job.stderr
