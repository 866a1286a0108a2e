"""Build the site into _docs/ with nbdev and Quarto. `make docs` runs this.

nbdev stages the notebooks in _proc/. This script numbers the staged chapters and writes their sidebar, both from the
file names, so a new notebook needs no configuration.
"""

import html
import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

import yaml
from bs4 import BeautifulSoup
from fastcore.nbio import read_nb, write_nb
from nbdev.serve import proc_nbs

ROOT = Path(__file__).parents[1]
NOTEBOOKS, STAGING, SITE = ROOT / "nbs", ROOT / "_proc", ROOT / "_docs"
API_PAGE = "reference/api.html"

# The first chapter of each part of the book, named without its number, and the part's title
PARTS = {
    "forward": "I. Sampling",
    "unet": "II. Learning a prior",
    "ct_physics": "III. Real CT",
    "regions": "IV. Trusting the result",
}

type SidebarEntry = dict[str, Any]


def stage_page(path: Path, chapter_number: int | None = None) -> SidebarEntry:
    """Return the sidebar entry of `path`, relative to nbs/, and prefix its staged title with `chapter_number`."""
    notebook = read_nb(STAGING / path)
    front_matter = next(yaml.safe_load_all(notebook.cells[0].source))
    if chapter_number is not None:
        front_matter["title"] = f"{chapter_number}\N{EN SPACE}{front_matter['title']}"
        notebook.cells[0].source = f"---\n{yaml.safe_dump(front_matter)}---\n"
        write_nb(notebook, STAGING / path)
    return {"href": path.as_posix(), "text": front_matter["title"]}


def find_notebooks(pattern: str) -> list[Path]:
    """Return the sorted paths, relative to nbs/, that match the glob `pattern`."""
    return sorted(path.relative_to(NOTEBOOKS) for path in NOTEBOOKS.glob(pattern))


def stage_book() -> list[SidebarEntry]:
    """Return one sidebar section for each part. Raise ValueError if a key of `PARTS` names no chapter."""
    chapters = {path.stem.partition("_")[2]: path for path in find_notebooks("[0-9]*.ipynb")}
    if unknown_names := PARTS.keys() - chapters.keys():
        raise ValueError(f"PARTS must name chapters in {NOTEBOOKS}, got {sorted(unknown_names)}")
    parts: list[SidebarEntry] = []
    for number, (name, path) in enumerate(chapters.items(), 1):
        if name in PARTS:
            parts.append({"section": PARTS[name], "contents": []})
        parts[-1]["contents"].append(stage_page(path, number))
    return parts


def stage_section(title: str, directory: Path) -> SidebarEntry:
    """Return the sidebar section of `directory`, relative to nbs/, with a nested section for each subdirectory."""
    subdirectories = sorted({path.parent for path in find_notebooks(f"{directory}/[!.]*/*.ipynb")})
    sections = [stage_section(subdirectory.name, subdirectory) for subdirectory in subdirectories]
    return {"section": title, "contents": [*map(stage_page, find_notebooks(f"{directory}/*.ipynb")), *sections]}


def read_page(path: str) -> BeautifulSoup:
    """Return the parsed page at `path`, which is relative to _docs/."""
    return BeautifulSoup((SITE / path).read_text("utf-8"), "html.parser")


def extend_search_index() -> None:
    """Add what Quarto omits to search.json: each page's description, and the API page's headings below level 2."""
    entries = json.loads((SITE / "search.json").read_text("utf-8"))
    page_entries = {entry["href"]: entry for entry in entries if "#" not in entry["href"]}
    for path, entry in page_entries.items():
        if description := read_page(path).select_one("meta[name=description]"):
            entry["text"] = f"{html.escape(description['content'])}\n{entry['text']}"
    for section in read_page(API_PAGE).select("section.level3, section.level4"):
        href, heading = f"{API_PAGE}#{section['id']}", section.find(["h3", "h4"]).extract().get_text()
        text = html.escape(section.get_text())
        entries.append(page_entries[API_PAGE] | {"objectID": href, "href": href, "section": heading, "text": text})
    (SITE / "search.json").write_text(json.dumps(entries), "utf-8")


def stage_site() -> None:
    """Write _proc/ afresh: the processed notebooks and sidebar.yml."""
    proc_nbs(force=True, n_workers=0)
    contents = [
        *map(stage_page, find_notebooks("[!0-9]*.ipynb")),
        stage_section("How to", Path("howto")),
        *stage_book(),
        stage_section("Reference", Path("reference")),
        stage_section("Internals", Path("internals")),
    ]
    (STAGING / "sidebar.yml").write_text(yaml.safe_dump({"website": {"sidebar": {"contents": contents}}}))


if __name__ == "__main__":
    stage_site()
    # One pass over the project takes half the CPU time of nbdev-docs, whose workers render file by file.
    subprocess.run(["quarto", "render", "--no-cache"], cwd=STAGING, check=True)
    shutil.rmtree(SITE, ignore_errors=True)
    (STAGING / SITE.name).rename(SITE)
    extend_search_index()
