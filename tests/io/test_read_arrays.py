"""Arrays, NumPy files and NIfTI: units, layouts and padding."""

import itertools
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import nibabel as nib
import numpy as np
import pytest
from dicom_cases import outside_circle, phantom, write_series
from scipy.ndimage import gaussian_filter

from diffpost.errors import InputError
from diffpost.io import raw_volumes
from diffpost.io.files import make_writer, read, read_scans
from diffpost.volume.arrays import from_array

HU = phantom(12, 40, 48)
NOISE = np.random.default_rng(1).normal(size=HU.shape)
UNIT = (HU - HU.min()) / np.ptp(HU)
LPS = np.diag([-0.5, -0.8, 2, 1])


def replace_one_voxel(value):
    hu = HU.astype(float)
    hu[2, 3, 4] = value
    return hu


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (UNIT, "0..1"),
        (UNIT + 0.3 * NOISE, "0..1"),
        (2 * UNIT - 1, "0..1"),
        (255 * UNIT, "0..255"),
        ((HU + 160).clip(0, 400) * 255 / 400, "0..255"),
        ((255 * UNIT).astype(np.uint8), "0..255"),
        ((HU + 1024).astype(np.uint16), "intercept"),
        (np.where(outside_circle(40, 48), -2000, HU + 1024), "intercept"),
        (HU + 1000 + 30 * NOISE, "intercept"),
        (replace_one_voxel(np.nan), "slice 2: holds NaN"),
        (replace_one_voxel(-np.inf), "slice 2: holds NaN or infinite"),
        (replace_one_voxel(1e9), "beyond"),
        (HU.astype(complex), "not real numbers"),
        (HU > 0, "not real numbers"),
        (HU[:0], "empty"),
        (HU[0, 0], "shape"),
        (HU[None], "shape"),
        (HU[:3].T, "last axis"),
        ([[1, 2], [3]], "cannot convert"),
        ("scan.npy", "not real numbers"),
    ],
)
def test_invalid_array_is_rejected(array, cause):
    with pytest.raises(InputError, match=cause):
        from_array(array)


@pytest.mark.parametrize(
    "array",
    [
        HU,
        HU[0].tolist(),
        HU[:, 14:20, 12:24],
        HU + 250 * NOISE,
        40 + 5 * NOISE,
        40 + 10 * NOISE,
        5 * NOISE,
        0 * HU + 40,
    ],
)
def test_valid_array_is_unchanged(array):
    scan = from_array(array)
    assert scan.single == (np.ndim(array) == 2)
    assert scan.spacing == (0.7, 0.7)
    np.testing.assert_array_equal(scan.hu.reshape(np.shape(array)), np.float32(array))
    assert not np.shares_memory(scan.slice(0).hu, array)


def test_spacing_is_parsed_and_validated():
    assert from_array(HU, 1).spacing == (1, 1)
    assert from_array(HU, (0.5, 2)).slice(0).spacing == (0.5, 2)
    for invalid in (0, -1, np.nan, (1, 1, 1, 1), "1", 700):
        with pytest.raises(InputError, match="spacing"):
            from_array(HU, invalid)


@pytest.mark.parametrize("fill", [-1000, -1024, -1500, -2000, -2048, -3024])
@pytest.mark.parametrize("sigma", [5, 250])
def test_undeclared_padding_is_detected(fill, sigma):
    outside = outside_circle(256, 256)
    found = from_array(np.where(outside, fill, phantom(1, 256, 256, sigma))).slice(0).padding
    assert found[outside].all()
    assert found[~outside].sum() <= 2


@pytest.mark.parametrize("sigma", [30, 100, 250])
@pytest.mark.parametrize("floor", [-1024, -1500, -np.inf])
def test_noisy_air_is_not_padding(sigma, floor):
    noise = gaussian_filter(np.random.default_rng(0).normal(size=(8, 256, 256)), (0, 0.7, 0.7), mode="wrap")
    hu = phantom(8, 256, 256, sigma=0) - 50 + sigma * noise / noise.std()
    scan = from_array(hu.round().clip(floor))
    assert not any(scan.slice(i).padding.any() for i in range(8))


def test_flat_air_inside_the_circle_is_not_padding():
    padding = from_array((phantom(1, 128, 128, sigma=0) - 90).clip(-1024)).slice(0).padding
    assert not padding[~outside_circle(128, 128)].any()


def test_real_padding_is_the_outside_of_the_circle(data):
    padding = read(data / "ct" / "val" / "crlm_CRLM-CT-1004.npz").slice(0).padding
    assert (padding != outside_circle(512, 512)).mean() < 0.005


@pytest.mark.parametrize("dtype", ["<i2", ">i2", "f2", "f8"])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("single", [False, True])
def test_numpy_dtypes_and_memory_orders(tmp_path, monkeypatch, dtype, order, single):
    monkeypatch.setattr(raw_volumes, "_BLOCK_BYTES", 9000)
    array = np.array(HU[0] if single else HU, dtype, order=order)
    np.save(tmp_path / "p1.npy", array)
    np.savez(tmp_path / "p1__2.npz", any_name=array)
    np.savez_compressed(tmp_path / "p2.npz", hu=array, spacing=[0.5, 0.8, 3], mask=array > 0)
    scans = read_scans(tmp_path)
    assert [scan.patient for scan in scans] == ["p1", "p1", "p2"]
    assert scans[2].spacing == (0.5, 0.8)
    for scan in scans:
        assert scan.single == single
        np.testing.assert_array_equal(scan.hu, HU[:1] if single else HU)


def test_invalid_numpy_files_are_rejected(tmp_path):
    np.save(tmp_path / "pickle.npy", np.array([[{}, {}]]))
    np.savez(tmp_path / "spacing.npz", hu=HU, spacing=np.array([{}, {}]))
    np.savez(tmp_path / "two.npz", a=HU, b=HU)
    np.save(tmp_path / "nan.npy", replace_one_voxel(np.nan))
    with (tmp_path / "huge.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (9, 10**6, 10**6)})
    causes = {"pickle": "object", "spacing": "spacing must", "two": "a, b", "nan": "NaN", "huge": "exceed the limit"}
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match=f"{path.name}: .*{causes[path.stem]}"):
            read(path).verify()


def test_temporary_copies_are_bounded_and_thread_safe(tmp_path):
    for i in range(20):
        np.savez_compressed(tmp_path / f"{i:02d}.npz", hu=HU[:2] + i)
    scans = read_scans(tmp_path)
    assert len(raw_volumes._copies) < len(scans)
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(lambda scan: scan.hu, scans)), [HU[:2] + i for i in range(20)])


@pytest.mark.parametrize("axes", list(itertools.permutations(range(3))))
def test_nifti_round_trip_in_every_orientation(tmp_path, monkeypatch, axes):
    monkeypatch.setattr(raw_volumes, "_BLOCK_BYTES", 9000)
    oblique = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.1, 0.2, -0.3), [5, 6, 7]) @ LPS
    for k, flips in enumerate(itertools.product([1, -1], repeat=3)):
        image = nib.Nifti1Image(HU.T, oblique).as_reoriented(np.transpose([axes, flips]))
        kind = nib.Nifti2Image if k % 3 == 0 else nib.Nifti1Image
        stored = (2 * (image.get_fdata() + 1024)).astype(np.uint16)
        source = kind(stored, image.affine, kind.header_class(endianness="<>"[k // 4]), dtype=np.uint16)
        source.header.set_slope_inter(0.5, -1024)
        source.to_filename(path := tmp_path / f"case__{k}.nii{'.gz' * (k % 2)}")
        scan = read(path)
        np.testing.assert_array_equal(scan.hu, np.moveaxis(image.get_fdata().T, 2 - axes[2], 0))
        assert scan.patient == "case"
        output = make_writer(scan, tmp_path, "mean", "posterior mean")
        for i in reversed(range(len(scan))):
            output.write(i, scan.pixels(i) + 0.25)
        output.close()
        before, after = nib.load(path), nib.load(tmp_path / "mean.nii.gz")
        np.testing.assert_array_equal(after.get_fdata(), before.get_fdata() + 0.25)
        for key in set(before.header) - {"datatype", "bitpix", "descrip"}:
            np.testing.assert_array_equal(after.header[key], before.header[key], key)


def test_nifti_shapes_and_units(tmp_path):
    def write_and_read(array, affine=LPS, units="mm"):
        image = nib.Nifti1Image(array, affine)
        image.header.set_xyzt_units(units)
        image.to_filename(tmp_path / "a.nii")
        return read(tmp_path / "a.nii")

    assert write_and_read(HU.T[..., None]).shape == HU.shape
    assert write_and_read(HU[0].T).shape == (1, 40, 48)
    assert write_and_read(HU.T[:, 20:21]).shape == (1, 12, 48)
    assert write_and_read(HU.T, np.diag([50, 80, 200, 1]), "micron").spacing == pytest.approx((0.08, 0.05))
    with pytest.raises(InputError, match="one 3-D volume"):
        write_and_read(np.stack([HU.T] * 2, -1))
    with pytest.raises(InputError, match=r"0\.\.1"):
        write_and_read(UNIT.T)


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.nii.gz", "dicom"])
def test_peak_memory_is_independent_of_slice_count(tmp_path, monkeypatch, name):
    monkeypatch.setattr(raw_volumes, "_BLOCK_BYTES", 1 << 16)
    savers = {
        "a.npy": np.save,
        "a.npz": lambda path, hu: np.savez_compressed(path, hu=hu),
        "a.nii.gz": lambda path, hu: nib.Nifti1Image(hu, LPS[:, [2, 1, 0, 3]]).to_filename(path),
        "dicom": write_series,
    }
    peaks = []
    for n in (10, 60):
        (directory := tmp_path / str(n)).mkdir()
        savers[name](directory / name, phantom(n, 128, 128))
        read(directory)
        tracemalloc.start()
        scan = read(directory)
        output = make_writer(scan, directory, "mean", "mean")
        for i in range(n):
            output.write(i, scan.slice(i).hu)
        output.close()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert (peaks[1] - peaks[0]) / 50 < 5000  # Bytes for each further slice, whose pixels take 65,536
