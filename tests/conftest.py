"""Shared fixtures, and the rule for tests that need an external program.

A test that starts a missing program of `DEBIAN_PACKAGES` is skipped. With DIFFPOST_REQUIRE_PROGRAMS set, it fails.
"""

import errno
import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

DEBIAN_PACKAGES = {
    "chromium": "chromium",
    "dcm2niix": "dcm2niix",
    **dict.fromkeys(["dciodvfy", "dcentvfy"], "dicom3tools"),
    **dict.fromkeys(["dcmcjpeg", "dcmcjpls", "dcmcrle", "dcmconv", "dcmdjpeg", "dcmdjpls", "dcmdump"], "dcmtk"),
}
BROWSER_EXECUTABLES = ["chromium", "chromium-browser", "google-chrome"]
OFFLINE_FLAGS = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


def skip_on_missing_program():
    """Wrap one phase of a test, and convert the FileNotFoundError of a known program into a skip."""
    try:
        return (yield)
    except FileNotFoundError as error:
        if error.filename not in DEBIAN_PACKAGES or os.environ.get("DIFFPOST_REQUIRE_PROGRAMS"):
            raise
        pytest.skip(f"{error.filename} is not on PATH (Debian package {DEBIAN_PACKAGES[error.filename]})")


pytest_runtest_setup = pytest_runtest_call = pytest.hookimpl(wrapper=True)(skip_on_missing_program)


@pytest.fixture(scope="session")
def data():
    """The directory of real CT scans that DIFFPOST_DATA names."""
    if "DIFFPOST_DATA" not in os.environ:
        pytest.skip("DIFFPOST_DATA is not set")
    return Path(os.environ["DIFFPOST_DATA"])


@pytest.fixture(scope="module")
def browser():
    """A headless Playwright `Browser` that resolves no host other than 127.0.0.1."""
    executable_path = next(filter(None, map(shutil.which, BROWSER_EXECUTABLES)), None)
    if executable_path is None:
        raise FileNotFoundError(errno.ENOENT, f"none of {BROWSER_EXECUTABLES} is on PATH", "chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path, args=OFFLINE_FLAGS)
