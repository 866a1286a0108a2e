"""Truncated and corrupted files give a one-line refusal or a valid read, quietly and in bounded memory."""

import os
import resource
import subprocess
import sys
import warnings
from pathlib import Path

import nibabel as nib
import numpy as np
import SimpleITK as sitk
from dicom_cases import ENCODINGS, ct_slice, enhanced, phantom, save

from diffpost.errors import InputError
from diffpost.io.files import make_writer, read

HU = phantom(2, 32, 32)


def write_originals(directory):
    for encoding in ENCODINGS:
        yield save(
            ct_slice(HU[0], SOPInstanceUID="2.25.5", PixelPaddingValue=-2000), directory / f"{encoding}.dcm", encoding
        )
    for encoding in ("implicit", "jpeg-ls"):
        frames = enhanced([ct_slice(hu, (0, 0, z), SOPInstanceUID="2.25.5") for z, hu in enumerate(HU)])
        yield save(frames, directory / f"enhanced-{encoding}.dcm", encoding)
    np.save(directory / "a.npy", HU)
    np.savez_compressed(directory / "a.npz", hu=HU.astype(np.int16), spacing=[1, 1])
    for name in ("a.nii", "a.nii.gz"):
        nib.Nifti1Image(HU.T.astype(np.int16), np.eye(4)).to_filename(directory / name)
    for name in ("a.nrrd", "a.mha"):
        sitk.WriteImage(sitk.GetImageFromArray(HU.astype(np.int16)), directory / name, name == "a.nrrd")
    yield from sorted(directory.glob("a.*"))


def damage_bytes(data, rng):
    """Return whether the damage is a truncation, and the damaged bytes."""
    damage_type, data = rng.integers(5), bytearray(data)
    at = int(rng.integers(len(data) if rng.integers(2) else min(len(data), 1100)))
    if damage_type == 0:
        del data[at:]
    elif damage_type == 1:
        data[at] ^= 1 << int(rng.integers(8))
    elif damage_type == 2:
        data[at : at + 4] = [b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f", bytes(4)][rng.integers(3)]
    elif damage_type == 3:
        data[at : at + 8] = rng.bytes(8)
    else:
        del data[at : at + int(rng.integers(1, 40))]
    return damage_type == 0, data


def read_damaged_copies(directory, count, seed):
    rng, refused, valid = np.random.default_rng(seed), 0, 0
    for original in list(write_originals(directory)):
        expected, path = read(original).hu, directory / f"damaged-{original.name}"
        for _ in range(count):
            is_truncated, data = damage_bytes(original.read_bytes(), rng)
            path.write_bytes(data)
            try:
                scan = read(path)
                scan.verify()
            except InputError as error:
                assert str(error).startswith(f"{path}: "), error
                assert str(error).isprintable(), error
                assert "MemoryError" not in str(error), error
                assert "allocate" not in str(error), error
                refused += 1
                continue
            assert np.isfinite(scan.hu).all(), path
            assert not is_truncated or np.array_equal(scan.hu, expected), path
            output = make_writer(scan, directory / "out" / original.name / str(len(scan)), "mean", "mean")
            for i in range(len(scan)):
                output.write(i, scan.slice(i).hu)
            output.close()
            valid += 1
    print(refused, valid)


def test_damaged_copies_are_rejected_or_read(tmp_path):
    path_count = len(list(write_originals(tmp_path / "originals")))  # Skips here if dcmtk is missing
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    command = [sys.executable, __file__, tmp_path, "60", "0"]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (result.returncode, result.stderr) == (0, "")
    refused, valid = map(int, result.stdout.split())
    assert refused + valid == 60 * path_count
    assert min(refused, valid) > 100


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (300, 300))
    warnings.simplefilter("always")
    read_damaged_copies(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
