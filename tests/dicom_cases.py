"""Synthetic CT for the tests: a phantom, DICOM files of it in every encoding, and the independent validators."""

import subprocess
from pathlib import Path

import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from pydicom.valuerep import format_number_as_ds

AXIAL = (1, 0, 0, 0, 1, 0)
NATIVE = {
    "explicit": uid.ExplicitVRLittleEndian,
    "implicit": uid.ImplicitVRLittleEndian,
    "big-endian": uid.ExplicitVRBigEndian,
    "deflated": uid.DeflatedExplicitVRLittleEndian,
}
DCMTK = {"jpeg-lossless": "dcmcjpeg", "jpeg-ls": "dcmcjpls", "rle": "dcmcrle"}
ENCODINGS = [*NATIVE, "bare", *DCMTK, "jpeg-2000"]


def outside_circle(height, width):
    rows, columns = np.ogrid[:height, :width]
    return np.hypot((rows + 0.5) / height - 0.5, (columns + 0.5) / width - 0.5) > 0.5


def phantom(n=3, height=32, width=32, sigma=10, seed=0):
    """Whole HU, [n, height, width]: a noisy ellipse of soft tissue in air, with a bone off its centre."""
    rows, columns = np.ogrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
    clean = np.where(np.hypot(rows / 0.6, columns / 0.8) < 1, 40, -950)
    clean = np.where(np.hypot(rows - 0.2, columns - 0.3) < 0.2, 700, clean)
    return (clean + np.random.default_rng(seed).normal(0, sigma, (n, height, width))).round().astype(np.float32)


def format_decimals(values):
    return [format_number_as_ds(float(value)) for value in values]


def ct_slice(hu, position=(0, 0, 0), *, orientation=AXIAL, slope=1, intercept=0, signed=True, bits=16, **tags):
    """A valid CT image. Further keywords set attributes, or remove them if None."""
    stored = np.rint((np.asarray(hu, float) - intercept) / slope)
    assert -signed * 2 ** (bits - 1) <= stored.min()
    assert stored.max() < 2 ** (bits - signed)
    ds = Dataset()
    ds.file_meta = FileMetaDataset()
    attributes = {
        "SOPClassUID": uid.CTImageStorage,
        "SOPInstanceUID": uid.generate_uid(),
        "StudyInstanceUID": "2.25.1001",
        "SeriesInstanceUID": "2.25.1002",
        "FrameOfReferenceUID": "2.25.1003",
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "Modality": "CT",
        "Manufacturer": "Acme",
        "PatientName": "Roe^Jane",
        "PatientID": "ID-4711",
        "PatientBirthDate": "19610203",
        "PatientSex": "F",
        "PatientPosition": "HFS",
        "BodyPartExamined": "ABDOMEN",
        "StudyDate": "20200101",
        "StudyTime": "120000",
        "StudyID": "1",
        "AccessionNumber": "",
        "ReferringPhysicianName": "",
        "PositionReferenceIndicator": "",
        "SeriesNumber": 2,
        "AcquisitionNumber": 1,
        "InstanceNumber": 1,
        "KVP": 120,
        "ConvolutionKernel": "B30f",
        "SliceThickness": 2,
        "PixelSpacing": [0.7, 0.7],
        "ImagePositionPatient": format_decimals(position),
        "ImageOrientationPatient": format_decimals(orientation),
        "Rows": stored.shape[0],
        "Columns": stored.shape[1],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 16,
        "BitsStored": bits,
        "HighBit": bits - 1,
        "PixelRepresentation": int(signed),
        "RescaleSlope": slope,
        "RescaleIntercept": intercept,
    }
    for keyword, value in (attributes | tags).items():
        if keyword.startswith("PixelPadding") and value is not None:
            ds.add_new(keyword, "SS" if signed and value < 32768 else "US", value)
        elif value is not None:
            setattr(ds, keyword, value)
    ds.add_new("PixelData", "OW", stored.astype("<i2" if signed else "<u2").tobytes())
    return ds


def save(ds, path, encoding="explicit"):
    """Write `ds` in one of ENCODINGS. "bare" has no preamble and no file meta information."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if encoding == "bare":
        del ds.file_meta
        pydicom.dcmwrite(path, ds, implicit_vr=True, little_endian=True)
        return path
    ds.file_meta.TransferSyntaxUID = NATIVE.get(encoding, uid.ExplicitVRLittleEndian)
    if encoding == "big-endian":
        ds.PixelData = np.frombuffer(ds.PixelData, "<u2").byteswap().tobytes()
    if encoding == "jpeg-2000":
        ds.compress(uid.JPEG2000Lossless, generate_instance_uid=False)
    pydicom.dcmwrite(path, ds, enforce_file_format=True)
    if encoding in DCMTK:
        subprocess.run([DCMTK[encoding], path, path], check=True, capture_output=True)
    return path


def write_series(directory, hu, *, spacing=(0.7, 0.7), gap=2.0, encoding="explicit", **options):
    """Write `hu`, [n, h, w], as one axial series from feet to head; return `directory`. Options go to ct_slice."""
    options = {"SeriesInstanceUID": uid.generate_uid(), "PixelSpacing": format_decimals(spacing)} | options
    for i, image in enumerate(hu):
        ds = ct_slice(image, (0, 0, gap * i), **{"InstanceNumber": i + 1} | options)
        save(ds, Path(directory) / f"{i:04d}.dcm", encoding)
    return Path(directory)


def enhanced(slices):
    """The images of ct_slice as one Enhanced CT object, with geometry and rescale in its functional groups."""

    def move_to_groups(source, **sequences):
        group = Dataset()
        for sequence, keywords in sequences.items():
            entry = Dataset()
            for keyword in keywords:
                entry[keyword] = source[keyword]
                del source[keyword]
            setattr(group, sequence, [entry])
        return group

    ds = slices[0]
    own = {
        "PlanePositionSequence": ["ImagePositionPatient"],
        "PixelValueTransformationSequence": ["RescaleSlope", "RescaleIntercept"],
    }
    shared = {
        "PlaneOrientationSequence": ["ImageOrientationPatient"],
        "PixelMeasuresSequence": ["PixelSpacing", "SliceThickness"],
    }
    ds.PerFrameFunctionalGroupsSequence = [move_to_groups(source, **own) for source in slices]
    ds.SharedFunctionalGroupsSequence = [move_to_groups(ds, **shared)]
    ds.PixelData = b"".join(source.PixelData for source in slices)
    ds.SOPClassUID, ds.NumberOfFrames = uid.EnhancedCTImageStorage, len(slices)
    return ds


def validator_errors(tool, *files):
    """The Error lines that dciodvfy or dcentvfy prints."""
    result = subprocess.run([tool, *files], capture_output=True, text=True, errors="replace")
    return {line for line in (result.stdout + result.stderr).splitlines() if line.startswith("Error")}
