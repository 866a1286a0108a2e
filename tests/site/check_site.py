"""The built site works in Chromium with no network, on a phone and a desktop. `make check-docs` runs this."""

import json
import re
import threading
from collections import Counter
from functools import cache, partial
from html import unescape
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from playwright.sync_api import expect

import diffpost

ROOT = Path(__file__).parents[2]
SITE = ROOT / "_docs"
PAGES = sorted(page.relative_to(SITE).as_posix() for page in SITE.rglob("*.html"))
PUBLIC_NAMES = [name for name in dir(diffpost) if not name.startswith("_")]
PHONE, DESKTOP = {"width": 390, "height": 844}, {"width": 1280, "height": 800}
FIND_FAULTS = Path(__file__).with_name("find_faults.js").read_text(encoding="utf-8")


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def site_url(tmp_path_factory):
    """The site's loopback URL. It is below the server's root, as on GitHub Pages."""
    directory = tmp_path_factory.mktemp("served")
    (directory / "diffpost").symlink_to(SITE)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/diffpost/"
        server.shutdown()


@pytest.fixture(scope="module")
def shared_page(browser):
    """One tab for all tests, so that scripts, styles and fonts load once."""
    return browser.new_page(reduced_motion="reduce")


@pytest.fixture
def page(shared_page):
    """The tab at desktop size. An exception or console error, which includes a failed request, fails the test."""
    errors = []

    def record_console_error(message):
        if message.type == "error":
            errors.append(f"{message.text} at {message.location['url']}")

    def record_exception(error):
        errors.append(error.message)

    shared_page.set_viewport_size(DESKTOP)
    shared_page.on("console", record_console_error)
    shared_page.on("pageerror", record_exception)
    yield shared_page
    shared_page.remove_listener("console", record_console_error)
    shared_page.remove_listener("pageerror", record_exception)
    assert not errors


@cache
def read_anchors(file):
    return set(map(unescape, re.findall(r'<[^<>]*\sid="([^"]*)"', file.read_text(encoding="utf-8"))))


def is_valid_link(link, site_url):
    parts = urlsplit(link.removeprefix(site_url))
    file = SITE / unquote(parts.path)
    file = file / "index.html" if file.is_dir() else file
    if not link.startswith(site_url) or not file.is_file():
        return False
    return not parts.fragment or unquote(parts.fragment) in read_anchors(file)


def read_sidebar(page, site_url):
    """Return (page path, label) for each link of the sidebar, in order."""
    page.goto(site_url + "start.html")
    links = page.locator("#quarto-sidebar a.sidebar-link[href]")
    pairs = links.evaluate_all("links => links.map(link => [link.href, link.textContent.trim()])")
    return [(href.removeprefix(site_url) or "index.html", label) for href, label in pairs]


def open_search(page, site_url):
    page.goto(site_url)
    page.locator("#quarto-search button").click()


def search_site(page, query):
    """Type `query` into the open search box, and return the first result as page path and fragment."""
    page.locator("input.aa-Input").fill(query)
    # A result's link carries its query, which tells it from the results of the previous query.
    result = page.locator(f".aa-Panel a[href$='?q={query}'], .aa-Panel a[href*='?q={query}#']").first
    expect(result, f"no result for {query!r}").to_be_visible()
    parts = urlsplit(result.get_attribute("href"))
    return parts.path.removeprefix("./"), parts.fragment


@pytest.mark.parametrize("path", PAGES)
def test_page_renders_at_both_widths_with_valid_links(path, page, site_url):
    page.goto(site_url + path)
    for viewport in (DESKTOP, PHONE):
        page.set_viewport_size(viewport)
        page.evaluate("document.fonts.ready.then(() => new Promise(requestAnimationFrame))")
        assert page.evaluate(FIND_FAULTS) == {}, viewport
    links = page.evaluate("[...document.links].filter(link => link.host === location.host).map(link => link.href)")
    assert links
    assert not [link for link in set(links) if not is_valid_link(link, site_url)]


def test_overprinted_equation_number_is_detected_without_the_stylesheet(page, site_url):
    """Fails if KaTeX renames the classes that styles.css and find_faults.js select."""
    page.set_viewport_size(PHONE)
    page.goto(site_url + "forward.html")
    page.locator("main").evaluate(
        """main => {
            const formula = main.appendChild(document.createElement("p"));
            formula.className = "math";
            katex.render("x + ".repeat(40) + "x \\\\tag{wide}", formula, {displayMode: true});
        }"""
    )
    assert page.evaluate(FIND_FAULTS) == {}
    page.locator("link[href$='styles.css']").evaluate("link => link.remove()")
    assert "(wide)" in page.evaluate(FIND_FAULTS)["overprintedEquationNumbers"]


def test_sidebar_lists_each_notebook_once(page, site_url):
    notebooks = [file for file in ROOT.glob("nbs/**/*.ipynb") if ".ipynb_checkpoints" not in file.parts]
    assert len(PAGES) == len(notebooks), "run `make docs`"
    assert sorted(path for path, _ in read_sidebar(page, site_url)) == PAGES


def test_chapters_are_numbered_in_file_order(page, site_url):
    chapters = [file.stem.partition("_")[2] + ".html" for file in sorted(ROOT.glob("nbs/[0-9]*.ipynb"))]
    numbered = [(path, label.split()[0]) for path, label in read_sidebar(page, site_url) if label[0].isdigit()]
    assert numbered == [(path, str(number)) for number, path in enumerate(chapters, 1)]


def test_titles_outside_internals_are_unique(page, site_url):
    labels = [label for path, label in read_sidebar(page, site_url) if not path.startswith("internals/")]
    title_counts = Counter(re.sub(r"^\d+\s", "", label) for label in labels)
    assert not [title for title, count in title_counts.items() if count > 1]


@pytest.mark.parametrize("viewport", [PHONE, DESKTOP], ids=["phone", "desktop"])
def test_start_here_is_on_the_first_screen(viewport, page, site_url):
    page.set_viewport_size(viewport)
    page.goto(site_url)
    expect(page.locator(".navbar").get_by_role("link", name="Start here")).to_be_in_viewport(ratio=1)


def test_search_for_public_name_leads_with_its_reference_entry(page, site_url):
    open_search(page, site_url)
    for name in [*PUBLIC_NAMES, "Posterior.region", "Posterior.ask"]:
        path, fragment = search_site(page, name)
        assert path in ("reference/api.html", "reference/commands.html"), name  # `denoise` is also a command
        assert name.partition(".")[0].lower() in fragment.lower(), name


@pytest.mark.parametrize("viewport", [PHONE, DESKTOP], ids=["phone", "desktop"])
def test_search_for_task_leads_with_howto_or_reference(viewport, page, site_url):
    page.set_viewport_size(viewport)
    open_search(page, site_url)
    for query in ["DICOM", "denoise DICOM folder", "NIfTI"]:
        path, _ = search_site(page, query)
        assert path.startswith(("howto/", "reference/")), query


def test_search_index_contains_page_descriptions():
    entries = {entry["href"]: entry["text"] for entry in json.loads((SITE / "search.json").read_bytes())}
    assert entries["start.html"].startswith("What to read first")


def test_search_for_chapter_title_leads_with_the_chapter(page, site_url):
    open_search(page, site_url)
    path, _ = search_site(page, "Langevin")
    assert path == "langevin.html"
