"""The controls of the viewer, in Chromium with no network."""

import numpy as np
import pytest
from dicom_cases import phantom, write_series
from playwright.sync_api import expect
from report_pages import Viewer, make_posterior, write_report

import diffpost


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    hu = np.concatenate([phantom(1, 60, 70, sigma=10 * (index + 1), seed=index) for index in range(5)])
    return diffpost.read(write_series(tmp_path_factory.mktemp("series"), hu))


@pytest.fixture(scope="module")
def report_path(scan, tmp_path_factory):
    return write_report(tmp_path_factory.mktemp("report") / "report.html", scan, samples=2)


@pytest.fixture
def viewer(browser, report_path):
    with Viewer(browser, report_path) as viewer:
        yield viewer


def count_voxels_across(viewer, x=150, y=200, distance=160):
    """Return the number of columns of the axial view between two points."""
    columns = []
    for offset in (0, distance):
        viewer.move_mouse("axial", x + offset, y)
        columns.append(viewer.read_cursor()["index"][2])
    return columns[1] - columns[0]


def test_layers_and_windows_give_the_expected_grey_levels(viewer, scan):
    viewer.page.get_by_label("Crosshair").uncheck()
    viewer.move_mouse("axial", 200, 260)
    for _ in range(5):
        viewer.page.keyboard.press("+")  # Voxels become squares, with no interpolation
    posterior = make_posterior(scan, 2, 2)
    mean, hu = posterior.marginal.mean, posterior.input.hu
    removed_limit = 15  # The rounding to 16 HU has a standard deviation of 4.6 HU
    for label, preset, image, (lower, upper) in [
        ("Input", "Soft tissue", hu, (-160, 240)),
        ("Mean", "Liver", mean, (-5, 145)),
        ("Sample 1", "Bone", posterior.samples[1], (-500, 1300)),
        ("Removed", "Lung", hu - mean, (-removed_limit, removed_limit)),
    ]:
        viewer.page.get_by_label("Window").select_option(label=preset)
        viewer.select_layer(label)
        viewer.move_mouse("axial", 200.5, 260.5)
        index = viewer.read_cursor()["index"]
        expected = np.clip((np.rint(image[index[1:]]) - lower) / (upper - lower), 0, 1) * 255
        assert viewer.read_canvas("axial")[260, 200, 0] == pytest.approx(expected, abs=0.51)


def test_wheel_keys_and_slider_step_through_slices_on_fixed_scales(viewer):
    viewer.select_layer("Removed")
    scale = viewer.get_text("#scale")
    assert viewer.get_text("#axial .location") == "Axial, slice 3 of 5"
    viewer.move_mouse("axial", 200, 200)
    viewer.page.mouse.wheel(0, 120)
    expect(viewer.page.locator("#axial .location")).to_have_text("Axial, slice 4 of 5")
    assert viewer.read_cursor()["index"][0] == 3
    for _ in range(3):
        viewer.page.keyboard.press("ArrowDown")
    assert viewer.get_text("#axial .location") == "Axial, slice 5 of 5"
    viewer.page.get_by_label("Axial position").fill("0")
    assert viewer.read_cursor()["index"][0] == 0
    assert viewer.get_text("#scale") == scale
    viewer.page.keyboard.press("ArrowRight")
    assert viewer.get_text("#axial .title") == "Standard deviation"


def test_zoom_keeps_the_voxel_under_the_mouse_and_drag_pans(viewer):
    initial_count, initial_picture = count_voxels_across(viewer), viewer.read_canvas("axial")
    for _ in range(4):
        viewer.page.locator("#axial").get_by_label("Zoom in").click()
    assert count_voxels_across(viewer) == pytest.approx(initial_count / 4, abs=1)

    viewer.move_mouse("axial", 130, 170)
    index, picture = viewer.read_cursor()["index"], viewer.read_canvas("axial")
    viewer.page.keyboard.down("Control")
    viewer.page.mouse.wheel(0, -120)
    viewer.page.keyboard.up("Control")
    viewer.page.mouse.down()
    viewer.move_mouse("axial", 300, 250)
    viewer.page.mouse.up()
    viewer.move_mouse("axial", 300.1, 250)
    assert viewer.read_cursor()["index"] == index
    assert count_voxels_across(viewer, distance=300) < 300 / 160 * initial_count / 4 - 1
    assert not np.array_equal(viewer.read_canvas("axial"), picture)

    viewer.page.locator("#axial").get_by_text("Fit").click()
    np.testing.assert_array_equal(viewer.read_canvas("axial"), initial_picture)


def test_click_moves_the_other_views_and_enlarge_swaps_them(viewer):
    viewer.page.mouse.click(*viewer.move_mouse("axial", 150, 200))
    _, row, column = viewer.read_cursor()["index"]
    expect(viewer.page.get_by_label("Coronal position")).to_have_value(str(row))
    expect(viewer.page.get_by_label("Sagittal position")).to_have_value(str(column))
    main_box = viewer.page.locator("#axial").bounding_box()
    viewer.page.get_by_label("Enlarge the coronal view").click()
    assert viewer.page.locator("#coronal").bounding_box() == main_box


def test_pinch_zooms_and_tap_reads_values(browser, report_path):
    with Viewer(browser, report_path, 390, 800, has_touch=True, is_mobile=True) as viewer:
        session, box = (
            viewer.page.context.new_cdp_session(viewer.page),
            viewer.page.locator("#axial canvas").bounding_box(),
        )
        x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

        def tap_column(offset):
            viewer.page.touchscreen.tap(x + offset, y)
            return viewer.read_cursor()["index"][2]

        initial_count = tap_column(150) - tap_column(-150)
        for event, radius in [("touchStart", 30), ("touchMove", 60), ("touchMove", 90)]:
            points = [{"x": x + sign * radius, "y": y, "id": sign + 1} for sign in (-1, 1)]
            session.send("Input.dispatchTouchEvent", {"type": event, "touchPoints": points})
        session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        assert tap_column(150) - tap_column(-150) == pytest.approx(initial_count / 3, abs=1.5)


@pytest.mark.parametrize(("width", "height", "min_side"), [(390, 800, 360), (2560, 1400, 1100)])
def test_layout_fits_the_window(browser, report_path, width, height, min_side):
    with Viewer(browser, report_path, width, height) as viewer:
        assert viewer.page.evaluate("document.documentElement.scrollWidth") <= width
        assert min(viewer.read_canvas("axial").shape[:2]) >= min_side
        for selector in ("#verdict", "#layers", "#axial canvas", "#cursor-mean"):
            expect(viewer.page.locator(selector)).to_be_in_viewport(ratio=0.99)


def test_page_without_scripts_shows_stills(browser, report_path):
    page = browser.new_page(java_script_enabled=False)
    page.goto(report_path.as_uri())
    expect(page.get_by_alt_text("Input")).to_be_visible()
    expect(page.get_by_alt_text("Posterior mean")).to_be_visible()
    expect(page.locator("#viewer")).to_be_hidden()
    page.close()


def test_panels_state_the_dose_factor(browser, scan, tmp_path):
    with Viewer(browser, write_report(tmp_path / "report.html", scan, samples=1, dose_factor=4)) as viewer:
        assert "less noise than such a scan" in viewer.get_text("#description")
        for label in ("Mean", "Sample 0", "Removed", "SD", "Input"):
            viewer.select_layer(label)
            assert ("4 × the dose" in viewer.get_text("#coronal .title")) == (label != "Input")


def test_outlines_follow_the_edges_of_overlapping_masks(browser, scan, tmp_path):
    masks = {label: np.zeros(scan.shape, bool) for label in (3, 70_000)}
    masks[3][1:4, 20:40, 25:], masks[70_000][2, 28:33, 20:38] = True, True
    regions = [{"label": label, "name": f"<b>{label}", "voxel_count": int(mask.sum())} for label, mask in masks.items()]
    with Viewer(browser, write_report(tmp_path / "report.html", scan, masks, regions)) as viewer:
        assert viewer.get_text("#cursor-regions") == "<b>3, <b>70000"
        viewer.page.get_by_label("Crosshair").uncheck()
        for pane, axes in {"axial": [1, 2], "coronal": [0, 2], "sagittal": [0, 1]}.items():
            red, _, blue = viewer.read_canvas(pane).transpose(2, 0, 1)
            points = np.argwhere(red - blue > 120)[:, ::-1]  # The first label is orange
            corners = []
            for point in (points.min(0) + 3, points.max(0) - 2):
                viewer.move_mouse(pane, *point.tolist())
                corners.append(viewer.read_cursor()["index"])
            expected = np.array([[1, 20, 25], [3, 39, 69]])
            np.testing.assert_array_equal(np.sort(corners, 0)[:, axes], expected[:, axes])
        viewer.page.get_by_label("Outlines").uncheck()
        assert not np.ptp(viewer.read_canvas("axial"), 2).any()
