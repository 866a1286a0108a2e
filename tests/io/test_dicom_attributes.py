"""Attributes that say what an image shows: inherited by outputs, scaled with the dose, or a reason to refuse."""

import numpy as np
import pydicom
import pytest
from dicom_cases import ct_slice, enhanced, phantom, save, validator_errors
from pydicom import Dataset, uid

from diffpost.errors import InputError
from diffpost.io.files import make_writer, read

HU = phantom(2)


def make_items(**attributes):
    """Return a sequence of one item."""
    dataset = Dataset()
    dataset.update(attributes)
    return [dataset]


def make_code(value, meaning, scheme="SCT"):
    return make_items(CodeValue=value, CodingSchemeDesignator=scheme, CodeMeaning=meaning)


def write_outputs(path, **options):
    scan = read(path)
    writer = make_writer(scan, path.parent, "mean", "mean", **options)
    for index in range(len(scan)):
        writer.write(index, scan.pixels(index))
    writer.close()
    return [pydicom.dcmread(file) for file in sorted(writer.path.iterdir())]


def make_multienergy_attributes():
    exposure = make_items(XRayTubeCurrentInmA=400.0, ExposureInmAs=200.0, ExposureTimeInms=500.0)
    exposure[0].private_block(0x0009, "ACME", create=True).add_new(1, "LO", "secret")
    return {
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL", "VMI"],
        "MultienergyCTAcquisition": "YES",
        "MultienergyCTAcquisitionSequence": make_items(CTExposureSequence=exposure),
        "MultienergyCTCharacteristicsSequence": make_items(MonoenergeticEnergyEquivalent=70.0),
    }


@pytest.mark.parametrize("encoding", ["explicit", "implicit", "big-endian"])
def test_single_image_attributes_are_inherited(tmp_path, encoding):
    attributes = {
        "ImageLaterality": "L",
        "NominalPercentageOfCardiacPhase": 75.0,
        "NominalPercentageOfRespiratoryPhase": 30.0,
        "VOILUTFunction": "SIGMOID",
        "ContrastBolusAgent": "Iohexol",
        "ContrastBolusAgentSequence": make_code("109218004", "Iohexol"),
        "AnatomicRegionSequence": make_code("72696002", "Knee"),
    }
    source = save(ct_slice(HU[0], **attributes, **make_multienergy_attributes()), tmp_path / "in", encoding)
    (output,) = write_outputs(source)
    assert {keyword: output[keyword].value for keyword in attributes} == attributes
    assert output.ImageType == ["DERIVED", "SECONDARY", "AXIAL", "VMI"]
    assert output.MultienergyCTCharacteristicsSequence[0].MonoenergeticEnergyEquivalent == 70
    assert not any(element.is_private for element in output.iterall())
    np.testing.assert_array_equal(read(tmp_path / "mean").hu, HU[:1])
    assert validator_errors("dciodvfy", output.filename) <= validator_errors("dciodvfy", source)


def test_enhanced_functional_groups_are_inherited(tmp_path):
    source = enhanced([ct_slice(hu, (0, 0, z)) for z, hu in enumerate(HU)])
    source.ContrastBolusAgentSequence = make_code("109218004", "Iohexol")
    source.SharedFunctionalGroupsSequence[0].update(
        {
            "FrameAnatomySequence": make_items(
                FrameLaterality="R", AnatomicRegionSequence=make_code("72696002", "Knee")
            ),
            "CTExposureSequence": make_items(XRayTubeCurrentInmA=399.6, ExposureInmAs=200.0, CTDIvol=16.0),
            "MultienergyCTCharacteristicsSequence": make_items(MonoenergeticEnergyEquivalent=70.0),
            "CTImageFrameTypeSequence": make_items(FrameType=["ORIGINAL", "PRIMARY", "VOLUME", "NONE", "VMI"]),
        }
    )
    for group, phase, contrast in zip(
        source.PerFrameFunctionalGroupsSequence, (40.0, 75.0), ("NO", "YES"), strict=True
    ):
        group.CardiacSynchronizationSequence = make_items(NominalPercentageOfCardiacPhase=phase)
        group.ContrastBolusUsageSequence = make_items(ContrastBolusAgentAdministered=contrast)
    outputs = write_outputs(save(source, tmp_path / "in"))
    assert [output.NominalPercentageOfCardiacPhase for output in outputs] == [40, 75]
    assert [output.get("ContrastBolusAgent") for output in outputs] == [None, "Iohexol"]
    output = outputs[1]
    assert (output.ImageLaterality, output.AnatomicRegionSequence[0].CodeMeaning) == ("R", "Knee")
    assert (output.XRayTubeCurrent, output.Exposure, output.CTDIvol) == (400, 200, 16)
    assert output.MultienergyCTCharacteristicsSequence[0].MonoenergeticEnergyEquivalent == 70
    assert output.ImageType[3] == "VMI"
    assert validator_errors("dciodvfy", output.filename) == set()


def test_dose_factor_scales_current_exposure_and_ctdi(tmp_path):
    dose = {"XRayTubeCurrent": 400, "Exposure": 200, "CTDIvol": 16.0, "ExposureTime": 500}
    source = save(ct_slice(HU[0], **dose, **make_multienergy_attributes()), tmp_path / "in")
    (output,) = write_outputs(source, dose_factor=0.25)
    assert [output[keyword].value for keyword in dose] == [100, 50, 4, 500]
    exposure = output.MultienergyCTAcquisitionSequence[0].CTExposureSequence[0]
    assert (exposure.XRayTubeCurrentInmA, exposure.ExposureInmAs, exposure.ExposureTimeInms) == (100, 50, 500)


def test_lossy_transfer_syntax_overrides_the_lossy_flag(tmp_path):
    source = ct_slice(HU[0], LossyImageCompression="00")
    source.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    source.compress(uid.JPEG2000, j2k_cr=[2], generate_instance_uid=False)
    source.save_as(tmp_path / "in", enforce_file_format=True)
    assert write_outputs(tmp_path / "in")[0].LossyImageCompression == "01"


@pytest.mark.parametrize("is_enhanced", [False, True])
def test_value_mapping_to_another_unit_is_rejected(tmp_path, is_enhanced):
    def save_with_unit(unit):
        source = enhanced([ct_slice(HU[0])]) if is_enhanced else ct_slice(HU[0])
        holder = source.SharedFunctionalGroupsSequence[0] if is_enhanced else source
        holder.RealWorldValueMappingSequence = make_items(MeasurementUnitsCodeSequence=make_code(unit, unit, "UCUM"))
        return save(source, tmp_path / "in")

    assert len(read(save_with_unit("[hnsf'U]"))) == 1
    with pytest.raises(InputError, match="mg/cm3, not HU"):
        read(save_with_unit("mg/cm3"))


def test_material_map_is_rejected(tmp_path):
    source = ct_slice(HU[0], ImageType=["DERIVED", "PRIMARY", "AXIAL", "MAT_SPECIFIC"], RescaleType="HU")
    with pytest.raises(InputError, match="material map"):
        read(save(source, tmp_path / "in"))
