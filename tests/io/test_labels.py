import tracemalloc
from itertools import permutations, product

import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from dicom_cases import ct_slice, phantom, save, write_series
from label_cases import AFFINE, SPACING, make_sphere, write_nifti, write_rtstruct, write_seg
from matplotlib.path import Path as Polygon
from nibabel.processing import resample_from_to
from scipy.spatial.transform import Rotation

import diffpost
from diffpost import InputError, SettingError, read_labels

SHAPE = (8, 35, 29)  # A frame of bits does not end on a byte
ORGAN = make_sphere(SHAPE, (3.6, 15, 13), 6.5) > 0
LESION = make_sphere(SHAPE, (4, 17.3, 11), 3) > 0
LABEL_MAP = np.where(LESION, 7, 2 * ORGAN).astype(np.uint8)


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    return diffpost.read(write_series(tmp_path_factory.mktemp("ct"), phantom(*SHAPE)))


def to_label_map(labels):
    return sum(label.number * np.asarray(label) for label in labels)


def compute_dice(first, second):
    return 2 * np.sum(first & second) / (first.sum() + second.sum())


def make_circle(radius, depth):
    angles = np.linspace(0, 2 * np.pi, 90, endpoint=False)
    return np.c_[10.1 + radius * np.cos(angles), 12.2 + radius * np.sin(angles), np.full(90, depth)]


@pytest.mark.parametrize("oversampling", [1, 2])
def test_all_48_orientations_give_the_same_labels(scan, oversampling, tmp_path):
    values = np.random.default_rng(0).integers(0, 3, np.multiply(SHAPE, oversampling), np.uint8)
    to_scan = nib.affines.from_matvec(np.eye(3) / oversampling, [(1 / oversampling - 1) / 2] * 3)
    image, results = nib.Nifti1Image(values.T, AFFINE @ to_scan), []
    for axes, signs in product(permutations(range(3)), product((1, -1), repeat=3)):
        nib.save(image.as_reoriented(np.c_[axes, signs]), tmp_path / "mask.nii")
        results.append(to_label_map(read_labels(tmp_path / "mask.nii", scan)))
    assert (
        np.array(results)
        == values[oversampling - 1 :: oversampling, oversampling - 1 :: oversampling, oversampling - 1 :: oversampling]
    ).all()


@pytest.mark.parametrize("grid", ["cropped", "padded", "shifted crop", "isotropic", "oblique"])
def test_other_grids_match_nibabel_resampling(scan, grid, tmp_path):
    rotation = Rotation.from_euler("xz", [20, 30], degrees=True).as_matrix()
    shape, affine = {
        "cropped": ((21, 22, 7), AFFINE @ nib.affines.from_matvec(np.eye(3), [3, 5, 1])),
        "padded": ((40, 40, 12), AFFINE @ nib.affines.from_matvec(np.eye(3), [-3, -2, -2])),
        "shifted crop": ((29, 35, 12), AFFINE @ nib.affines.from_matvec(np.eye(3), [0, 0, 3])),
        "isotropic": ((19, 23, 14), np.diag([-1.13, -1.13, 1.13, 1])),
        "oblique": ((50, 50, 50), nib.affines.from_matvec(0.5 * rotation, [-9, -10, 7] - rotation @ [12, 12, 12])),
    }[grid]
    image = resample_from_to(nib.Nifti1Image(LABEL_MAP.T, AFFINE), (shape, affine), order=0, mode="grid-constant")
    nib.save(image, tmp_path / "mask.nii.gz")
    expected = resample_from_to(image, (SHAPE[::-1], AFFINE), order=0, mode="grid-constant").get_fdata().T
    labels = read_labels(tmp_path / "mask.nii.gz", scan)
    assert [label.name for label in labels] == ["label 2", "label 7"]
    assert compute_dice(np.asarray(labels[2]), expected == 2) > 0.99


def test_directory_of_organ_masks_keeps_names_overlaps_and_empty_masks(scan, tmp_path):
    for name, mask in {"liver": 255 * ORGAN.astype(np.int16), "brain": 0.0 * ORGAN, "tumour": 0.99999 * LESION}.items():
        write_nifti(tmp_path / f"{name}.nii.gz", mask)
    (tmp_path / "statistics.json").write_text("{}")
    labels = read_labels(tmp_path, scan)
    assert [(label.number, label.name) for label in labels] == [(1, "brain"), (2, "liver"), (3, "tumour")]
    assert np.array_equal([np.asarray(label) for label in labels], [0 * ORGAN, ORGAN, LESION])
    with pytest.raises(SettingError, match="'spleen'"):
        labels["spleen"]


def test_layers_and_names_of_slicer_and_nifti_files(scan, tmp_path):
    image = sitk.GetImageFromArray(np.stack([ORGAN, LESION], -1).astype(np.uint8), isVector=True)
    image.SetSpacing(SPACING[::-1])
    for layer, name in enumerate(["liver", "tumour"]):
        for key, value in {"Name": name, "Layer": str(layer), "LabelValue": "1"}.items():
            image.SetMetaData(f"Segment{layer}_{key}", value)
    sitk.WriteImage(image, tmp_path / "mask.seg.nrrd", useCompression=True)
    assert np.array_equal(read_labels(tmp_path / "mask.seg.nrrd", scan)["tumour"], LESION)
    one_hot = read_labels(write_nifti(tmp_path / "one-hot.nii.gz", np.stack([ORGAN, LESION])), scan)
    assert np.array_equal([np.asarray(label) for label in one_hot], [ORGAN, LESION])
    named = nib.Nifti1Image(LABEL_MAP.T, AFFINE)
    named.header.extensions.append(nib.nifti1.Nifti1Extension(0, b'<Label Key="7" Red="1"><![CDATA[cyst]]></Label>'))
    nib.save(named, tmp_path / "named.nii.gz")
    assert np.array_equal(read_labels(tmp_path / "named.nii.gz", scan)["cyst"], LESION)


def test_arrays_and_numpy_files_match_a_scan_without_geometry(tmp_path):
    np.save(tmp_path / "mask.npy", LABEL_MAP)
    for source in (LABEL_MAP, tmp_path / "mask.npy"):
        assert np.array_equal(to_label_map(read_labels(source, phantom(*SHAPE))), LABEL_MAP)
    with pytest.raises(InputError, match="states no position"):
        read_labels(write_nifti(tmp_path / "mask.nii", LABEL_MAP), phantom(*SHAPE))


@pytest.mark.parametrize(
    ("kind", "encoding"),
    [("BINARY", "explicit"), ("BINARY", "deflated"), ("FRACTIONAL", "implicit"), ("LABELMAP", "explicit")],
)
def test_seg_segments_are_exact(scan, kind, encoding, tmp_path):
    masks = {"Leber ü": ORGAN & ~LESION if kind == "LABELMAP" else ORGAN, "tumour": LESION}
    labels = read_labels(write_seg(tmp_path / "seg", masks, kind, encoding), scan)
    assert [label.name for label in labels] == list(masks)
    assert np.array_equal([np.asarray(label) for label in labels], list(masks.values()))


def test_rtstruct_holes_points_and_coarser_planes(scan, tmp_path):
    rows, columns = np.ogrid[: SHAPE[1], : SHAPE[2]]
    radii = np.hypot(0.7 * rows - 12.2, 0.7 * columns - 10.1)
    structures = {
        "ring": [make_circle(radius, depth) for radius in (8, 3) for depth in (2, 4, 6)],
        "marker": [[[1, 1, 2]]],
    }
    (ring,) = read_labels(write_rtstruct(tmp_path / "fine.dcm", structures), scan)
    assert (ring.number, ring.name, list(ring.masks)) == (5, "ring", [1, 2, 3])
    assert compute_dice(np.asarray(ring)[2], (radii > 3) & (radii < 8)) > 0.995
    (rod,) = read_labels(
        write_rtstruct(tmp_path / "coarse.dcm", {"rod": [make_circle(4, z) for z in (3, 7, 11)]}, "bare"), scan
    )
    assert list(rod.masks) == [1, 2, 3, 4, 5, 6]


def test_each_phase_of_a_series_gets_its_own_label(tmp_path):
    for phase, index in product(range(2), range(SHAPE[0])):
        dataset = ct_slice(
            phantom(1, *SHAPE[1:], seed=phase)[0],
            (0, 0, 2 * index),
            AcquisitionNumber=phase + 1,
            PixelSpacing=[0.7, 0.7],
        )
        save(dataset, tmp_path / "ct" / f"{phase}-{index}.dcm")
    first, second = read_labels(write_nifti(tmp_path / "cyst.nii", LESION), diffpost.read(tmp_path / "ct"))
    assert (first.name, second.name) == ("cyst, phase 1", "cyst, phase 2")
    assert np.array_equal(second, np.concatenate([0 * LESION, LESION]))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: write_nifti(path, ORGAN, AFFINE @ nib.affines.from_matvec(np.eye(3), [0, 0, 3])), "shifted"),
        (lambda path: write_nifti(path, ORGAN, AFFINE @ nib.affines.from_matvec(np.eye(3), [4.4, 0, 0])), "shifted"),
        (lambda path: write_nifti(path, ORGAN, np.eye(4)), "without the scan's affine"),
        (lambda path: write_nifti(path, ORGAN, AFFINE * [0.9, 0.9, 1, 1]), "pixels of 0.63"),
        (lambda path: write_nifti(path, ORGAN, None), "no orientation"),
        (lambda path: write_nifti(path, 0.6 * ORGAN), "probability map"),
        (lambda path: write_nifti(path, phantom(*SHAPE)), "integers from 0"),
        (lambda path: write_nifti(path, 0.0 * ORGAN), "labels no voxel"),
        (lambda path: path, "no such file"),
        (lambda path: write_seg(path.with_name("seg"), {"a": ORGAN}, frame_of_reference="2.25.9"), "another scan"),
        (
            lambda path: write_rtstruct(path.with_name("rs"), {"a": [make_circle(4, 2)]}, "implicit", "2.25.9"),
            "another scan",
        ),
        (lambda path: write_rtstruct(path.with_name("rs"), {"a": [make_circle(4, 2)[:, ::-1]]}), "not parallel"),
        (lambda path: write_series(path.parent, phantom(1)), "modality CT"),
    ],
)
def test_invalid_masks_are_refused(scan, write, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_labels(write(tmp_path / "mask.nii.gz"), scan)


@pytest.mark.parametrize("name", ["mask.nii", "mask.nii.gz", "seg.dcm", "rs.dcm"])
def test_truncated_masks_are_refused(scan, name, tmp_path):
    path = tmp_path / name
    if name == "rs.dcm":
        write_rtstruct(path, {name: [make_circle(4, depth) for depth in (2, 4, 6)] for name in "ab"})
    else:
        write_seg(path, {"a": ORGAN}) if name == "seg.dcm" else write_nifti(path, LABEL_MAP)
    data = path.read_bytes()
    for length in np.linspace(0, len(data) - 24, 25).astype(int):
        path.write_bytes(data[:length])
        with pytest.raises(InputError, match=name):
            read_labels(path, scan)


def test_memory_does_not_grow_with_the_label_count(tmp_path):
    shape = (40, 128, 128)
    write_nifti(tmp_path / "ct.nii", phantom(*shape))
    write_nifti(
        tmp_path / "mask.nii.gz", np.broadcast_to(np.add.outer(*[np.arange(128, dtype=np.uint8)] * 2) % 101, shape)
    )
    scan = diffpost.read(tmp_path / "ct.nii")
    tracemalloc.start()
    labels = read_labels(tmp_path / "mask.nii.gz", scan)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(labels) == 100
    assert peak_bytes < 25 * np.prod(shape)  # One boolean volume for each label would take 100 bytes per voxel


def test_published_seg_matches_its_frames(data):
    scan, path = diffpost.read(data / "masks/liver_seg/ct"), data / "masks/liver_seg/mask.dcm"
    dataset, expected = pydicom.dcmread(path), np.zeros((7, *scan.shape), bool)
    indices = {frame.sop_instance: index for index, frame in enumerate(scan.frames)}
    for item, pixels in zip(dataset.PerFrameFunctionalGroupsSequence, dataset.pixel_array, strict=True):
        source = item.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID
        expected[item.SegmentIdentificationSequence[0].ReferencedSegmentNumber, indices[source]] = pixels
    assert all(np.array_equal(label, expected[label.number]) for label in read_labels(path, scan))
    with pytest.raises(InputError, match="another scan"):
        read_labels(data / "masks/lung_rtstruct/mask.dcm", scan)


def test_published_rtstruct_matches_point_in_polygon(data):
    scan, path = diffpost.read(data / "masks/lung_rtstruct/ct"), data / "masks/lung_rtstruct/mask.dcm"
    indices = {frame.sop_instance: index for index, frame in enumerate(scan.frames)}
    centres = scan.geometry.positions[0, :2] + np.argwhere(np.ones(scan.shape[1:]))[:, ::-1] * scan.spacing[::-1]
    expected = np.zeros(scan.shape, bool)
    for contour in pydicom.dcmread(path).ROIContourSequence[0].ContourSequence:
        polygon = Polygon(np.reshape(contour.ContourData, (-1, 3))[:, :2])
        index = indices[contour.ContourImageSequence[0].ReferencedSOPInstanceUID]
        expected[index] ^= polygon.contains_points(centres).reshape(scan.shape[1:])
    assert compute_dice(np.asarray(read_labels(path, scan)["Tumor_c40"]), expected) > 0.995
