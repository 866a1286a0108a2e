"""Pass settings.ini to setuptools. The rest of the metadata is in pyproject.toml, where nbdev reads it."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import setup

settings = ConfigParser()
settings.read(Path(__file__).with_name("settings.ini"), encoding="utf-8")


def read_lists(section: str) -> dict[str, list[str]]:
    """Return the lines of each value in `section` of settings.ini."""
    return {key: value.strip().splitlines() for key, value in settings[section].items()}


setup(
    author=settings["metadata"]["author"],
    license_expression=settings["metadata"]["license"],
    keywords=settings["metadata"]["keywords"].split(),
    install_requires=read_lists("options")["install_requires"],
    extras_require=read_lists("options.extras_require"),
    entry_points=read_lists("options.entry_points"),
)
