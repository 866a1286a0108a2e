"""The index page of a cohort."""

from playwright.sync_api import expect

from diffpost.reporting.cohort_index import CohortRow, render_cohort_index


def test_index_links_finished_series_and_flags_the_others(browser, tmp_path):
    rows = [
        CohortRow("series-01", "done", 21.34, (), 3.0),
        CohortRow("series-02", "done", None, ("pixel size", "<b>"), 2.0),
        CohortRow("series-03", "failed", None, (), None, has_report=False),
    ]
    (tmp_path / "index.html").write_text(render_cohort_index(rows), encoding="utf-8")
    (tmp_path / "series-02").mkdir()
    (tmp_path / "series-02/report.html").write_text("<title>second</title>")
    page = browser.new_page()
    page.goto((tmp_path / "index.html").as_uri())

    expect(page.get_by_role("alert")).to_have_text("2 of 3 series denoised. 1 without a result. 1 with a failed check.")
    expect(page.locator("#series tr").nth(1).locator("td")).to_have_text(["series-01", "done", "21.3", "", "3.0"])
    expect(page.locator("#series tr").nth(2)).to_contain_text("pixel size; <b>")
    expect(page.get_by_role("link")).to_have_text(["series-01", "series-02"])
    page.get_by_role("link", name="series-02").click()
    expect(page).to_have_title("second")


def test_index_without_failures_has_no_alert():
    assert 'role="alert"' not in render_cohort_index([CohortRow("series-01", "done", 20.0, (), 1.0)])
