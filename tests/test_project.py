"""The package is the export of the notebooks, and its declared requirements are the tested ones."""

import shutil
import subprocess
import sys
import tomllib
from configparser import ConfigParser
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]
LOCK = (ROOT / "requirements.lock").read_text(encoding="utf-8")
MAX_PRIOR_BYTES = 8_000_000


def read_modules(root):
    return {str(file.relative_to(root)): file.read_text(encoding="utf-8") for file in root.glob("diffpost/**/*.py")}


def read_requirements():
    """Return the dependencies in settings.ini, with those of every extra."""
    settings = ConfigParser()
    settings.read(ROOT / "settings.ini", encoding="utf-8")
    blocks = [settings["options"]["install_requires"], *settings["options.extras_require"].values()]
    requirements = [Requirement(line) for block in blocks for line in block.strip().splitlines()]
    return [requirement for requirement in requirements if requirement.name != "diffpost"]


def test_package_equals_fresh_export(tmp_path):
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=tmp_path, check=True)
    assert read_modules(tmp_path) == read_modules(ROOT), "run `make export`"


def test_shipped_priors_are_within_size_limit():
    assert 0 < sum(file.stat().st_size for file in ROOT.glob("diffpost/**/*.safetensors")) < MAX_PRIOR_BYTES


def test_required_python_matches_python_version_file():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert project["requires-python"] == ">=" + (ROOT / ".python-version").read_text().strip()


def test_lock_contains_no_url():
    assert "://" not in LOCK


def test_lower_bounds_are_the_locked_minor_versions():
    locked_versions = {
        pin.name: Version(next(iter(pin.specifier)).version) for pin in map(Requirement, LOCK.splitlines())
    }
    for requirement in read_requirements():
        name = canonicalize_name(requirement.name)
        assert name in locked_versions, f"{name} is not in requirements.lock; run `make lock`"
        version = locked_versions[name]
        assert version in requirement.specifier, f"{requirement} excludes the locked version {version}"
        for bound in requirement.specifier:
            assert Version(bound.version).release[:2] == version.release[:2], f"{requirement}: {version} is tested"
