import csv
import json

import numpy as np
import pytest
from commands import run
from dicom_cases import write_series

import diffpost
from diffpost import CTNoise, SettingError
from diffpost.evaluation.lesions import compute_patch_radii, make_lesion_profile

DETECTABILITY = "detectability d′"


def make_water_phantom(slice_count, side, spacing):
    return diffpost.simulate(
        np.full((slice_count, side, side), 60.0), CTNoise(20, unevenness=0, streaks=0), spacing=spacing, seed=0
    )


class LinearDenoiser(diffpost.Denoiser):
    """Halves every deviation from 60 HU, whatever the noise."""

    takes_correlated = True

    def moments(self, x, sigma, noise=None):
        return diffpost.Moments(0.55 + (x - 0.55) / 2, x * 0 + 0.001)


@pytest.fixture(scope="module")
def comparison():
    hu = make_water_phantom(12, 200, (3, 1, 1))
    return diffpost.compare_doses(hu, low_doses=[0.25, 0.5], spacing=(3, 1, 1), prior=LinearDenoiser(), seed=0)


@pytest.mark.parametrize(("method", "dose"), [("50% dose", 0.5), ("25% dose", 0.25)])
def test_detectability_and_noise_scale_with_square_root_of_dose(comparison, method, dose):
    groups = [row.group for row in comparison.rows if (row.method, row.measure) == ("routine", DETECTABILITY)]
    ratios = [
        comparison.value(method, DETECTABILITY, g) / comparison.value("routine", DETECTABILITY, g) for g in groups
    ]
    assert len(ratios) == 9
    noise_ratio = comparison.value(method, "noise (HU)") / comparison.value("routine", "noise (HU)")
    assert 1 <= noise_ratio * dose**0.5 < 1.15  # Electronic noise adds to the quantum noise
    assert np.mean(ratios) == pytest.approx(1 / noise_ratio, rel=0.1)
    assert comparison.get_difference(method, "routine", DETECTABILITY, "5 mm, 20 HU").upper < 0


def test_linear_denoiser_has_closed_form_transfer_and_unchanged_detectability(comparison):
    noisy, denoised = "25% dose", "25% dose, diffpost"
    for measure in ("task transfer function, 20 HU", "task transfer function, 300 HU"):
        assert comparison.value(noisy, measure, "0.20 cycles/mm") == pytest.approx(1, abs=1e-3)
        assert comparison.value(denoised, measure, "0.20 cycles/mm") == pytest.approx(0.5, abs=1e-3)
    powers = [comparison.value(method, "noise power (HU² mm²)", "0.20 cycles/mm") for method in (noisy, denoised)]
    assert powers[1] / powers[0] == pytest.approx(0.25, rel=1e-3)
    assert comparison.value(denoised, "bias (HU)", "soft tissue") == pytest.approx(0, abs=0.3)
    assert comparison.get_difference(denoised, noisy, DETECTABILITY, "5 mm, 20 HU").value == pytest.approx(0, abs=1e-3)
    assert "25% dose scan, the d′ of diffpost is not significantly different for" in repr(comparison)
    assert "lower for" not in repr(comparison)


class SliceAverager(LinearDenoiser):
    """Averages each slice with its two neighbours."""

    context_radius = 1

    def moments(self, x, sigma, noise=None):
        return diffpost.Moments((x.roll(1, 0) + x + x.roll(-1, 0)) / 3, x * 0 + 0.001)


def test_denoiser_with_context_sees_the_sphere_in_neighbouring_slices():
    hu, options = make_water_phantom(9, 64, (3, 1, 1)), {"spacing": (3, 1, 1), "lesions": 2, "seed": 0}
    comparison = diffpost.compare_doses(hu, [0.5], prior=SliceAverager(), **options)
    profile = make_lesion_profile(10, (1, 1), [-3, 0, 3], 3)[:, compute_patch_radii((1, 1)) <= 5]
    actual = comparison.value("50% dose, diffpost", "lesion contrast kept (%)", "10 mm, 20 HU")
    assert actual == pytest.approx(100 * profile.mean() / profile[1].mean(), abs=0.1)


def test_report_shows_summary_and_figures_without_overflow(comparison, browser, tmp_path):
    comparison.save(tmp_path / "out")
    page = browser.new_page(viewport={"width": 390, "height": 800})
    page.goto((tmp_path / "out/report.html").as_uri())
    assert [text.strip() for text in page.locator("#summary li").all_inner_texts()] == comparison.summary
    assert page.locator("#headline tbody tr").count() == 5
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 2
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_command_reports_too_few_sites_and_omits_patient_id(tmp_path):
    write_series(tmp_path / "in", make_water_phantom(2, 64, 1).round(), spacing=(1, 1), PatientID="ID77441")
    output = run(
        "compare-doses", tmp_path / "in", "-o", tmp_path / "out", "--low-dose", 0.5, "--lesions", 2, "--seed", 3
    )
    with (tmp_path / "out/table.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert "it needs 20 lesion sites in uniform soft tissue, and 2 were used" in output
    assert {row["method"] for row in rows} == {"routine", "50% dose", "50% dose, diffpost"}
    assert json.loads((tmp_path / "out/run.json").read_text())["seed"] == 3
    assert all("ID77441" not in file.read_text(encoding="utf-8") for file in (tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"low_doses": []}, "1 to 16 doses, got 0"),
        ({"low_doses": np.linspace(0.1, 0.9, 17)}, "1 to 16 doses, got 17"),
        ({"low_doses": [50]}, "below 1, such as 0.25, got 50"),
        ({"low_doses": [float("nan")]}, "got nan"),
        ({"low_doses": [0.5, 0.5]}, "distinct"),
        ({"low_doses": [0.5], "lesions": 10**9}, "lesions must be an integer from 0 to 10000"),
        ({"low_doses": [0.5], "sigma": 20}, "sigma has no effect"),
        ({"low_doses": [0.5], "sed": 0}, "did you mean seed"),
    ],
)
def test_invalid_arguments_are_refused(arguments, message):
    with pytest.raises(SettingError, match=message):
        diffpost.compare_doses(np.zeros((8, 8)), **arguments)
