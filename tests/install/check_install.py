"""The last commit installs into a new environment with no compiler, and works there. `make check-install` runs this."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from commands import write_patients

ROOT = Path(__file__).parents[2]
UV = (sys.executable, "-m", "uv")


def run_process(*command, cwd=None):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, (result.stdout + result.stderr)[-3000:]
    return result


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clone")
    run_process("git", "clone", "--quiet", ROOT, directory)
    return directory


@pytest.fixture(scope="module")
def dist(clone):
    run_process(sys.executable, "-m", "build", cwd=clone)  # Builds the sdist, and then the wheel from the sdist
    return clone / "dist"


def test_twine_accepts_sdist_and_wheel(dist):
    files = sorted(dist.iterdir())
    assert [file.suffix for file in files] == [".whl", ".gz"]
    run_process(sys.executable, "-m", "twine", "check", "--strict", *files)


def test_wheel_contains_exactly_the_tracked_package_files(clone, dist):
    with zipfile.ZipFile(next(dist.glob("*.whl"))) as wheel:
        packaged = {name for name in wheel.namelist() if name.startswith("diffpost/")}
    assert packaged == set(run_process("git", "ls-files", "diffpost", cwd=clone).stdout.splitlines())


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_runs_demo_and_training(source, clone, dist, tmp_path):
    environment = tmp_path / "venv"
    scripts = environment / "bin"
    run_process(*UV, "venv", "--python", sys.executable, environment)
    url = next(dist.glob("*.whl")).as_uri() if source == "wheel" else f"git+file://localhost{clone}"
    # Every dependency must come as a wheel; only diffpost itself may be built.
    wheels_only = ["--only-binary", ":all:", *(["--no-binary", "diffpost"] if source == "git" else [])]
    install = (*UV, "pip", "install", "--python", environment, "--constraint", clone / "requirements.lock")
    run_process(*install, *wheels_only, f"diffpost[demo] @ {url}")
    packages = json.loads(run_process(*UV, "pip", "list", "--python", environment, "--format", "json").stdout)
    assert {package["name"] for package in packages} & {"diffpost", "nbdev", "fastcore", "execnb"} == {"diffpost"}

    run_process(scripts / "diffpost", "demo", "-o", "demo", cwd=tmp_path)
    assert (tmp_path / "demo" / "report.html").is_file()

    write_patients(tmp_path / "scans")
    train = ["-m", "diffpost", "train", "scans", "-o", "prior", "--preset", "tiny", "--steps", 4]
    training = run_process(scripts / "accelerate", "launch", "--num_processes", 1, *train, cwd=tmp_path)
    assert "nanobind" not in training.stderr
    assert json.loads((tmp_path / "prior" / "config.json").read_text())["training"]["step"] == 4
