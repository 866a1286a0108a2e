"""The site shows stored outputs, so the pages that are made from the code must have been run since it changed."""

import json
from pathlib import Path

import pytest

REFERENCE = Path(__file__).parents[1] / "nbs" / "reference"


@pytest.mark.parametrize("name", ["commands", "api"])
def test_a_generated_page_is_current(name, capsys, monkeypatch):
    monkeypatch.chdir(REFERENCE)
    cells = json.loads(Path(f"{name}.ipynb").read_text(encoding="utf-8"))["cells"]
    stored, names = "", {}
    for cell in cells:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
            stored += "".join(line for output in cell["outputs"] for line in output["text"])
    assert "denoise" in stored
    assert capsys.readouterr().out == stored, f"run `nbdev-test nbs/reference/{name}.ipynb --save`, then `make export`"
