import numpy as np
import pytest
from commands import launch, run
from dicom_cases import outside_circle, write_series
from label_cases import make_sphere, write_nifti, write_seg

import diffpost
from diffpost.io.tables import read_csv

SHAPE = (16, 64, 64)
LESION = make_sphere(SHAPE, (7.4, 30.2, 33), 7, oversampling=3)
MASKS = {"=cmd|' /C calc'!A0": LESION > 0.5, "<b>body</b>": np.ones(SHAPE, bool)}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    hu = diffpost.simulate(60 - 50 * LESION, diffpost.CTNoise(25), seed=0).round()
    write_series(directory / "ct", np.where(outside_circle(*SHAPE[1:]), -2000, hu))
    write_seg(directory / "seg.dcm", MASKS)
    return directory


def parse_numbers(rows):
    columns = [name for name in rows[0] if name not in ("name", "note")]
    return np.array([[np.nan if row[name] in ("", None) else row[name] for name in columns] for row in rows], float)


def test_command_matches_python_and_keeps_text_inert(inputs, tmp_path):
    run("measure", inputs / "ct", "--mask", inputs / "seg.dcm", "-o", tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["regions.csv", "report.html", "run.json"]
    lesion, body = rows = read_csv(tmp_path / "out/regions.csv")
    assert list(lesion)[:7] == [
        "label",
        "name",
        "voxel_count",
        "volume_ml",
        "mean_hu",
        "mean_hu_lower",
        "mean_hu_upper",
    ]
    assert lesion["name"].startswith("'=cmd")
    assert float(lesion["volume_ml"]) == pytest.approx(np.sum(LESION > 0.5) * 2 * 0.49 / 1000)
    assert float(lesion["contrast_hu"]) == pytest.approx(-50, abs=7)
    assert float(lesion["true_volume_ml"]) == pytest.approx(4 / 3 * np.pi * 0.7**3, rel=0.2)
    assert "padding" in body["note"]
    assert float(body["mean_hu"]) == pytest.approx(60 - 50 * LESION[:, ~outside_circle(64, 64)].mean(), abs=1)
    assert "<b>body</b>" not in (tmp_path / "out/report.html").read_text(encoding="utf-8")
    post = diffpost.denoise(diffpost.read(inputs / "ct"))
    np.testing.assert_allclose(
        parse_numbers(rows), parse_numbers(diffpost.measure_regions(post, inputs / "seg.dcm")), 1e-4
    )
    run(
        "measure",
        inputs / "ct",
        "--mask",
        inputs / "seg.dcm",
        "--mask",
        write_nifti(tmp_path / "cyst.nii", LESION > 0.9),
        "-o",
        tmp_path / "out",
        "--overwrite",
        "--interval",
        0.5,
    )
    assert [(row["label"], row["interval_level"]) for row in read_csv(tmp_path / "out/regions.csv")] == [
        (n, "0.5") for n in "123"
    ]


def test_two_processes_give_the_same_table(inputs, tmp_path):
    arguments = "measure", inputs / "ct", "--mask", inputs / "seg.dcm", "-o"
    run(*arguments, tmp_path / "one")
    launch(2, "-m", "diffpost", *arguments, tmp_path / "two")
    np.testing.assert_allclose(
        *(parse_numbers(read_csv(tmp_path / name / "regions.csv")) for name in ("one", "two")), 2e-3
    )


def test_mask_of_another_scan_leaves_no_output(inputs, tmp_path):
    mask = write_seg(tmp_path / "seg.dcm", MASKS, frame_of_reference="2.25.9")
    with pytest.raises(diffpost.InputError, match="another scan"):
        run("measure", inputs / "ct", "--mask", mask, "-o", tmp_path / "out")
    assert not (tmp_path / "out").exists()
