"""CITATION.cff matches the package metadata."""

import tomllib
from configparser import ConfigParser
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[1]


def test_citation_matches_package_metadata():
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_text(encoding="utf-8"))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    settings = ConfigParser()
    settings.read(ROOT / "settings.ini", encoding="utf-8")

    assert citation["title"] == f"{project['name']}: {project['description']}"
    assert citation["authors"] == [{"name": settings["metadata"]["author"]}]
    assert citation["license"] == settings["metadata"]["license"]
