"""Every command and snippet of the README and the how-to pages runs, on small inputs."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from commands import write_patients
from dicom_cases import phantom, write_series
from label_cases import make_sphere, write_nifti
from typer.testing import CliRunner

import diffpost
from diffpost.cli import app

NOTEBOOKS = Path(__file__).parents[1] / "nbs"


def read_snippets(page):
    """Return the language and the code of each fenced block of a notebook."""
    text = "\n".join("".join(cell["source"]) for cell in json.loads(page.read_text(encoding="utf-8"))["cells"])
    return re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL)


@pytest.mark.parametrize("page", [NOTEBOOKS / "index.ipynb", *sorted(NOTEBOOKS.glob("howto/*"))], ids=lambda p: p.stem)
def test_snippets(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_series(tmp_path / "series", phantom(2, 96, 96, sigma=20))
    write_patients(tmp_path / "scans")
    for patient in range(9):
        hu = phantom(1, 96, 96, seed=patient) + 8 * patient
        write_series(tmp_path / "routine" / str(patient), hu, PatientID=str(patient))
        write_series(tmp_path / "theirs" / str(patient), hu + 1, PatientID=str(patient))
    (tmp_path / "organs").mkdir()
    for name in ("tumour.nii.gz", "organs/liver.nii.gz"):
        write_nifti(tmp_path / name, make_sphere((2, 96, 96), (0.5, 40, 40), 5) > 0)
    snippets, names = read_snippets(page), {}
    assert snippets
    for language, code in snippets:
        if language == "python":
            exec(code, names)
        elif language == "toml":
            Path("settings.toml").write_text(code)
        else:  # The launcher has tests of its own, and `make` is what runs these
            for line in re.findall(r"^(?:accelerate launch -m )?diffpost (.*)", code, re.MULTILINE):
                result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
                assert result.exit_code == 0, result.output


@pytest.mark.parametrize("name", ["denoise", "measure"])
def test_example_mask_avoids_the_padding_of_a_real_series(name, data):
    scan = diffpost.read(min((data / "masks/liver_seg/ct").iterdir()))
    assert scan.slice(0).padding.any()
    (code,) = (code for _, code in read_snippets(NOTEBOOKS / f"howto/{name}.ipynb") if "post.region(mask)" in code)
    names = {"np": np, "post": diffpost.denoise(scan)}
    exec(code[: code.index("post.region(mask)")] + "post.region(mask)", names)
    assert -200 < names["region"].mean < 400
