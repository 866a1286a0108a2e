"""The viewer draws every file in the radiological orientation, and its cursor reads the saved arrays."""

from itertools import permutations, product

import nibabel
import numpy as np
import pytest
from dicom_cases import ct_slice, phantom, save
from report_pages import Viewer, decode_picture, write_report

import diffpost
from diffpost.reporting.images import ReportImages
from diffpost.reporting.orientation import compute_display_planes

MARKER_LPS, MARKER_RADIUS, BODY_RADIUS = np.array([14.0, -10.0, 8.0]), 5.0, 27.0  # mm: left, anterior and superior
EXPECTED_VIEWS = {  # The marks at the left, right, top and bottom; the marker's offset rightward and downward in mm
    "axial": ("RLAP", (14, -10)),
    "coronal": ("RLSI", (14, -8)),
    "sagittal": ("APSI", (-10, -8)),
}
SHAPE, SPACING = (30, 50, 44), np.array([2.0, 1.2, 1.4])


def make_volume(directions):
    """Return a spherical body with a dense marker, and its affine to LPS. Each array axis has a direction."""
    vectors = np.array(directions, float) * SPACING[:, None]
    affine = np.eye(4)
    affine[:3] = np.column_stack([vectors.T, -(np.array(SHAPE) - 1) / 2 @ vectors])
    points = nibabel.affines.apply_affine(affine, np.moveaxis(np.indices(SHAPE), 0, -1))
    hu = np.where(np.linalg.norm(points, axis=-1) < BODY_RADIUS, 0, -1000)
    hu = np.where(np.linalg.norm(points - MARKER_LPS, axis=-1) < MARKER_RADIUS, 900, hu)
    return (hu + np.random.default_rng(0).normal(0, 20, SHAPE)).round().astype(np.float32), affine


def write_dicom(directory, hu, affine):
    orientation = np.concatenate([affine[:3, 2] / SPACING[2], affine[:3, 1] / SPACING[1]])
    for index, image in enumerate(hu):
        position = (affine @ [index, 0, 0, 1])[:3]
        dataset = ct_slice(image, position, orientation=orientation, PixelSpacing=SPACING[1:].tolist())
        save(dataset, directory / f"dicom/{index}.dcm")
    return directory / "dicom"


def write_nifti(directory, hu, affine):
    nibabel.save(nibabel.Nifti1Image(hu, np.diag([-1, -1, 1, 1]) @ affine), directory / "scan.nii")
    return directory / "scan.nii"


def find_centroid(mask):
    return np.argwhere(mask).mean(0)[::-1] + 0.5


COS, SIN = np.cos(0.35), np.sin(0.35)
CASES = {
    "dicom-supine": (write_dicom, [(0, 0, 1), (0, 1, 0), (1, 0, 0)]),
    "dicom-prone": (write_dicom, [(0, 0, -1), (0, -1, 0), (-1, 0, 0)]),
    "dicom-decubitus": (write_dicom, [(0, 0, 1), (-1, 0, 0), (0, 1, 0)]),
    "dicom-gantry-tilt": (write_dicom, [(0, 0, 1), (0, COS, -SIN), (1, 0, 0)]),
    "nifti-ras": (write_nifti, [(-1, 0, 0), (0, -1, 0), (0, 0, 1)]),
    "nifti-slp": (write_nifti, [(0, 0, 1), (1, 0, 0), (0, 1, 0)]),
    "nifti-pir": (write_nifti, [(0, 1, 0), (0, 0, -1), (-1, 0, 0)]),
    "nifti-rotated": (write_nifti, [(COS, SIN, 0), (SIN, -COS, 0), (0, 0, -1)]),
}


@pytest.mark.parametrize("case", CASES)
def test_marker_is_drawn_at_its_anatomical_position(browser, tmp_path, case):
    write_scan, directions = CASES[case]
    scan = diffpost.read(write_scan(tmp_path, *make_volume(directions)))
    hu, marker_index = scan.hu, np.argwhere(scan.hu > 500).mean(0).round().astype(int)
    masks, regions = {1: hu > 500}, [{"label": 1, "name": "marker", "voxel_count": 1}]
    with Viewer(browser, write_report(tmp_path / "report.html", scan, masks, regions)) as viewer:
        viewer.page.get_by_role("button", name="marker").click()
        assert np.abs(viewer.read_cursor()["index"] - marker_index).max() <= 1
        viewer.page.get_by_label("Crosshair").uncheck()
        viewer.page.get_by_label("Outlines").uncheck()
        for pane, (marks, expected_offset) in EXPECTED_VIEWS.items():
            assert "".join(viewer.page.locator(f"#{pane} .mark").all_inner_texts()) == marks
            picture = viewer.read_canvas(pane)[..., 0]
            body = picture > 20
            marker, centre = find_centroid(picture > 240), find_centroid(body)
            assert np.ptp(np.argwhere(body), 0)[0] == pytest.approx(np.ptp(np.argwhere(body), 0)[1], rel=0.1)
            if "tilted" not in viewer.get_text(f"#{pane} .location"):
                direction = (marker - centre) / np.linalg.norm(marker - centre)
                np.testing.assert_allclose(direction, expected_offset / np.linalg.norm(expected_offset), atol=0.08)
            np.testing.assert_array_equal(np.sign(marker - centre), np.sign(expected_offset))
            viewer.move_mouse(pane, *marker)
            cursor = viewer.read_cursor()
            assert cursor["input"] == hu[cursor["index"]] > 500


def test_all_48_nifti_orientations_give_the_radiological_convention(tmp_path):
    for order, signs in product(permutations(range(3)), product([1, -1], repeat=3)):
        scan = diffpost.read(write_nifti(tmp_path, *make_volume(np.eye(3)[list(order)] * np.array(signs)[:, None])))
        offset = np.argwhere(scan.hu > 500).mean(0) - (np.array(scan.shape) - 1) / 2
        planes = compute_display_planes(scan, scan.runs[0])
        assert sorted(plane.name.lower() for plane in planes) == list(EXPECTED_VIEWS)
        for plane in planes:
            actual = plane.matrix @ np.delete(offset, plane.normal_axis)
            np.testing.assert_allclose(actual, EXPECTED_VIEWS[plane.name.lower()][1], atol=0.5)


def denoise_by_shrinkage(x, sigma):
    return 0.4 + (x - 0.4) / (1 + (sigma.view(-1, 1, 1, 1) / 0.3) ** 2)


@pytest.mark.filterwarnings("ignore:Check failed")
@pytest.mark.parametrize("case", ["dicom-prone", "nifti-pir"])
def test_cursor_values_equal_saved_outputs(browser, tmp_path, case):
    write_scan, directions = CASES[case]
    scan, output_directory = diffpost.read(write_scan(tmp_path, *make_volume(directions))), tmp_path / "out"
    posterior = diffpost.denoise(scan, noise=diffpost.White(20), prior=denoise_by_shrinkage, samples=4, calls=2, seed=0)
    posterior.save(output_directory, interval=0.8)
    suffix = ".nii.gz" if case.startswith("nifti") else ""
    saved = {
        name: diffpost.read(output_directory / f"{name}{suffix}").hu for name in ("mean", "sample-01", "lower", "upper")
    }
    with Viewer(browser, output_directory / "report.html") as viewer:
        assert "80% interval" in viewer.get_text("#cursor")
        viewer.select_layer("Sample 1")
        indices = set()
        for pane, shift in product(EXPECTED_VIEWS, [-45, 0, 60]):
            box = viewer.page.locator(f"#{pane} canvas").bounding_box()
            viewer.move_mouse(pane, box["width"] / 2 + shift, box["height"] / 2 - shift / 2)
            cursor = viewer.read_cursor()
            indices.add(index := cursor["index"])
            assert cursor["input"] == scan.hu[index]
            assert cursor["mean"] == np.rint(saved["mean"][index])
            assert cursor["sample"] == np.rint(saved["sample-01"][index])
            assert cursor["removed"] == cursor["input"] - cursor["mean"]
            assert cursor["interval"] == (np.rint(saved["lower"][index]), np.rint(saved["upper"][index]))
            assert cursor["std"] == pytest.approx(posterior.std[index], abs=0.051)
        assert len(indices) >= 7


@pytest.mark.parametrize("case", ["dicom-prone", "dicom-decubitus", "nifti-slp"])
def test_still_picture_is_oriented(tmp_path, case):
    write_scan, directions = CASES[case]
    hu, affine = make_volume(directions)
    scan = diffpost.read(write_scan(tmp_path, np.broadcast_to(hu.max(0), SHAPE).copy(), affine))
    html = write_report(tmp_path / "report.html", scan).read_text(encoding="utf-8")
    picture = decode_picture(html.split("data:image/jpeg;base64,")[1].split('"')[0])[..., 0]
    offset_mm = (find_centroid(picture > 240) - np.array(picture.shape[::-1]) / 2) * SPACING[1]
    np.testing.assert_allclose(offset_mm, EXPECTED_VIEWS["axial"][1], atol=1.5)


def test_unknown_orientation_has_no_marks(browser, tmp_path):
    np.savez(tmp_path / "scan.npz", hu=phantom(4), step=2.0)
    with Viewer(browser, write_report(tmp_path / "report.html", diffpost.read(tmp_path / "scan.npz"))) as viewer:
        assert "orientation is unknown" in viewer.get_text("#orientation")
        assert not any(viewer.page.locator(".mark").all_inner_texts())
        assert viewer.get_text("#coronal .location") == "Coronal (assumed)"


def test_phases_and_gaps_are_separate_stacks(browser, tmp_path):
    layout = [(1, z, 0) for z in (0, 2, 4)] + [(2, z, 160) for z in (0, 2, 4, 6)] + [(2, 40, 160)]
    for number, (acquisition, z, offset_hu) in enumerate(layout):
        hu = np.where(phantom(1)[0] > -500, offset_hu, -1000) + phantom(1, seed=number)[0] % 5
        save(
            ct_slice(hu, (0, 0, z), AcquisitionNumber=acquisition, InstanceNumber=number), tmp_path / f"in/{number}.dcm"
        )
    scan = diffpost.read(tmp_path / "in")
    stacks = ReportImages(scan, 0, 0.9).stacks
    assert sorted((stack.stop - stack.start, len(stack.planes)) for stack in stacks) == [(1, 1), (3, 3), (4, 3)]
    with Viewer(browser, write_report(tmp_path / "report.html", scan)) as viewer:
        viewer.page.get_by_label("Crosshair").uncheck()
        for stack in stacks:
            viewer.page.get_by_label("Axial position").fill(str(stack.start))
            grey_levels, counts = np.unique(viewer.read_canvas("coronal"), return_counts=True)
            expected = [0, round((scan.hu[stack.start, 16, 16] // 16 * 16 + 160) * 255 / 400)][: len(stack.planes)]
            assert grey_levels[counts > 0.02 * counts.sum()].tolist() == expected
            assert viewer.page.locator("#coronal .absent").is_visible() == (len(stack.planes) == 1)


def test_independent_slices_have_no_reformats(browser, tmp_path):
    np.save(tmp_path / "scan.npy", phantom(4))
    with Viewer(browser, write_report(tmp_path / "report.html", diffpost.read(tmp_path / "scan.npy"))) as viewer:
        assert viewer.page.locator("canvas:visible").count() == 1
        assert "no coronal and sagittal views" in viewer.get_text("body")
