"""Masks for the tests: spheres, and NIfTI, DICOM SEG and RTSTRUCT files on the grid of `dicom_cases.write_series`."""

import nibabel as nib
import numpy as np
from dicom_cases import AXIAL, format_decimals, save
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset

from diffpost import Denoiser, Moments
from diffpost.volume.units import WINDOW_WIDTH_HU, to_model_units

SPACING = (2.0, 0.7, 0.7)  # Slice step, row and column spacing of `write_series`, in mm
AFFINE = np.diag([-0.7, -0.7, 2.0, 1.0])  # The same grid in RAS, for arrays of [column, row, slice]
FRAME_OF_REFERENCE = "2.25.1003"


class ShrinkingDenoiser(Denoiser):
    """The posterior mean of each pixel by itself under a prior of 40 ± `std_hu` HU. It fades every lesion alike."""

    takes_correlated = True

    def __init__(self, std_hu):
        self.variance = (std_hu / WINDOW_WIDTH_HU) ** 2

    def moments(self, x, sigma, noise=None):
        gain = (self.variance / (self.variance + sigma**2)).view(-1, 1, 1, 1)
        return Moments(to_model_units(40.0) * (1 - gain) + gain * x, (self.variance * (1 - gain)).expand_as(x))


def make_sphere(shape, centre, radius, spacing=SPACING, oversampling=1):
    """Return the fraction of each voxel within `radius` mm of the voxel index `centre`."""
    axes = [
        ((np.arange(n * oversampling) + 0.5) / oversampling - 0.5 - c) * s
        for n, c, s in zip(shape, centre, spacing, strict=True)
    ]
    is_inside = sum(axis**2 for axis in np.ix_(*axes)) <= radius**2
    return is_inside.reshape([size for n in shape for size in (n, oversampling)]).mean((1, 3, 5))


def write_nifti(path, values, affine=AFFINE):
    """Write `values`, [slice, row, column], and return `path`."""
    nib.save(nib.Nifti1Image(values.astype(np.uint8 if values.dtype == bool else values.dtype).T, affine), path)
    return path


def make_item(**attributes):
    item = Dataset()
    for keyword, value in attributes.items():
        setattr(item, keyword, value)
    return item


def make_object(sop_class, **attributes):
    dataset = make_item(
        SOPClassUID=sop_class, SOPInstanceUID=uid.generate_uid(), SpecificCharacterSet="ISO_IR 192", **attributes
    )
    dataset.file_meta = FileMetaDataset()
    return dataset


def write_seg(path, masks, kind="BINARY", encoding="explicit", frame_of_reference=FRAME_OF_REFERENCE):
    """Write the boolean volumes `masks`, by name, with their non-empty frames in reverse order."""
    segments = dict(enumerate(masks.values(), 1))
    volumes = {1: sum(number * mask for number, mask in segments.items())} if kind == "LABELMAP" else segments
    keys = [(number, index) for number, volume in volumes.items() for index in np.flatnonzero(volume.any((1, 2)))][::-1]
    frames = np.array([volumes[number][index] for number, index in keys], np.uint8)
    if kind == "FRACTIONAL":
        frames = np.where(frames, 60, 30).astype(np.uint8)
    data = (np.packbits(frames, bitorder="little") if kind == "BINARY" else frames).tobytes()
    bits = 1 if kind == "BINARY" else 8
    shared = make_item(
        PlaneOrientationSequence=[make_item(ImageOrientationPatient=list(AXIAL))],
        PixelMeasuresSequence=[make_item(PixelSpacing=format_decimals(SPACING[1:]), SliceThickness=2 * SPACING[0])],
    )
    dataset = make_object(
        uid.SegmentationStorage,
        Modality="SEG",
        FrameOfReferenceUID=frame_of_reference,
        SegmentationType=kind,
        MaximumFractionalValue=100,
        SegmentSequence=[make_item(SegmentNumber=number, SegmentLabel=name) for number, name in enumerate(masks, 1)],
        SharedFunctionalGroupsSequence=[shared],
        PerFrameFunctionalGroupsSequence=[
            make_item(
                PlanePositionSequence=[make_item(ImagePositionPatient=format_decimals([0, 0, SPACING[0] * index]))],
                SegmentIdentificationSequence=[make_item(ReferencedSegmentNumber=number)],
            )
            for number, index in keys
        ],
        NumberOfFrames=len(frames),
        Rows=frames.shape[1],
        Columns=frames.shape[2],
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        BitsAllocated=bits,
        BitsStored=bits,
        HighBit=bits - 1,
        PixelRepresentation=0,
        PixelData=data + bytes(len(data) % 2),
    )
    return save(dataset, path, encoding)


def write_rtstruct(path, structures, encoding="implicit", frame_of_reference=FRAME_OF_REFERENCE):
    """Write `structures`, which map each name to its contours, each [points, 3] in LPS mm."""
    dataset = make_object(
        uid.RTStructureSetStorage,
        Modality="RTSTRUCT",
        StructureSetROISequence=[
            make_item(ROINumber=number, ROIName=name, ReferencedFrameOfReferenceUID=frame_of_reference)
            for number, name in enumerate(structures, 5)
        ],
        ROIContourSequence=[
            make_item(
                ReferencedROINumber=number,
                ContourSequence=[
                    make_item(
                        ContourGeometricType="CLOSED_PLANAR" if len(points) > 1 else "POINT",
                        NumberOfContourPoints=len(points),
                        ContourData=format_decimals(np.ravel(points)),
                    )
                    for points in contours
                ],
            )
            for number, contours in enumerate(structures.values(), 5)
        ],
    )
    return save(dataset, path, encoding)
