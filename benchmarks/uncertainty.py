"""The coverage and length of pixel intervals on ct/val, with the other whole-slice measures of `evaluate`."""

from pathlib import Path

import numpy as np
import typer
from cases import Case, get_bm3d_estimate, make_quarter_dose_case, make_white_case
from common import Array, compute_coverage, format_table, load_validation_slices, publish_results

import diffpost
from diffpost.evaluation.confidence import Key, ScoreTable, Unit
from diffpost.evaluation.measures import OURS, Measure, format_coverage_measure
from diffpost.evaluation.metrics import BODY, TISSUE_RANGES_HU
from diffpost.evaluation.slice_scores import INTERVAL_LEVELS, Prediction, score_slice
from diffpost.volume.scan import select_spaced_indices
from diffpost.volume.units import BODY_THRESHOLD_HU

PEER, PEER_SLICE_COUNT = "BM3D", 9
COMPARED_MEASURES = (Measure.SSIM, Measure.RMSE, Measure.BIAS, Measure.CRPS, Measure.EDGE_SHARPNESS)
SAMPLE_COUNT, SAMPLED_SLICE_COUNT, SAMPLED_BOX = 64, 3, np.s_[208:304, 144:240]
type Errors = list[tuple[Array, Array]]  # The errors and the half-widths of each slice


def denoise_case(case: Case, box: tuple[slice, slice] = np.s_[:, :], samples: int = 0) -> diffpost.Posterior:
    """White noise is given. At quarter dose the noise is estimated, and the target is four times the dose."""
    options = {"noise": case.noise} if isinstance(case.noise, diffpost.White) else {"dose_factor": 4}
    return diffpost.denoise(case.noisy[box], spacing=case.ct_slice.spacing, samples=samples, seed=0, **options)


def compute_matched_length(parts: Errors) -> float:
    """Return the mean length of the intervals once they are scaled to cover exactly 90%."""
    errors, half_widths = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    return float(2 * half_widths.mean() * np.quantile(np.abs(errors) / half_widths.clip(min=1e-6), 0.9))


def measure_cases(cases: list[Case]) -> tuple[dict[Key, float], dict[Key, float], list[float]]:
    """Return our figures on all `cases`, ours and BM3D's on a subset, and the matched lengths of both."""
    table, peer_table, own_errors, peer_errors = ScoreTable(), ScoreTable(), [], []
    for index, case in enumerate(cases):
        posterior, truth = denoise_case(case), case.ct_slice.hu
        scores = score_slice(case.ct_slice, {OURS: Prediction(posterior.mean, marginal=posterior.marginal)})
        table.add(Unit(0), scores)
        if index in select_spaced_indices(len(cases), PEER_SLICE_COUNT):
            peer, body = get_bm3d_estimate(case), (truth > BODY_THRESHOLD_HU) & ~case.ct_slice.padding
            peer_table.add(Unit(0), scores + score_slice(case.ct_slice, {PEER: Prediction(peer)}))
            own_errors.append(((posterior.mean - truth)[body], (posterior.interval(0.9)[1] - posterior.mean)[body]))
            peer_errors.append(((peer - truth)[body], np.full(body.sum(), case.noise.sigma, np.float32)))
    values, peer_values = ({key: e.value for key, e in t.compute_estimates().items()} for t in (table, peer_table))
    return values, peer_values, [compute_matched_length(own_errors), compute_matched_length(peer_errors)]


def measure_sampled_lengths(cases: list[Case]) -> list[float]:
    """Return the matched lengths of the one-call intervals and of sample quantiles, on crops."""
    one_call, quantiles = [], []
    for case in (cases[index] for index in select_spaced_indices(len(cases), SAMPLED_SLICE_COUNT)):
        truth, posterior = case.ct_slice.hu[SAMPLED_BOX], denoise_case(case, SAMPLED_BOX, SAMPLE_COUNT)
        (lower, upper), body = np.quantile(posterior.samples, [0.05, 0.95], 0), truth > BODY_THRESHOLD_HU
        one_call.append(((posterior.mean - truth)[body], (posterior.interval(0.9)[1] - posterior.mean)[body]))
        quantiles.append((((lower + upper) / 2 - truth)[body], (upper - lower)[body] / 2))
    return [compute_matched_length(one_call), compute_matched_length(quantiles)]


def measure_calibration(data: Path, cases: list[Case], method: str, risk: float) -> list[object]:
    """Return the table row of a calibration on ct/calib that is applied to `cases`."""
    calibration = diffpost.calibrate(data / "ct/calib", noise=cases[0].noise, method=method, risk=risk, seed=0)
    coverages, lengths = [], []
    for case in cases:
        lower, upper = diffpost.denoise(case.noisy, case.noise, calibration=calibration).interval()
        coverages.append(compute_coverage((lower, upper), case.ct_slice.hu))
        lengths.append((upper - lower)[case.ct_slice.hu > BODY_THRESHOLD_HU].mean())
    return [method, 100 * risk, float(100 - np.mean(coverages)), float(np.mean(lengths))]


def main(data: Path, per_scan: int = 6) -> None:
    """DATA holds ct/val and ct/calib. PER_SCAN slices of each validation scan are measured."""
    slices, tissues = load_validation_slices(data, per_scan), [BODY, *TISSUE_RANGES_HU]
    white = [make_white_case(ct_slice, 40, index) for index, ct_slice in enumerate(slices)]
    quarter = [make_quarter_dose_case(ct_slice, index) for index, ct_slice in enumerate(slices)]
    coverage_rows, length_rows, comparisons = [], [], []
    for name, cases in {"White, 40 HU": white, "Quarter dose": quarter}.items():
        values, peer_values, (own_length, peer_length) = measure_cases(cases)
        for level in INTERVAL_LEVELS:
            coverages = (values[Key(OURS, format_coverage_measure(level), tissue)] for tissue in tissues)
            coverage_rows.append([name, f"{100 * level:g}%", *coverages])
        length_rows.append(
            [name, own_length, peer_length, 100 * (1 - own_length / peer_length), *measure_sampled_lengths(cases)]
        )
        comparisons.append(peer_values)
    keys = [key[1:] for key in comparisons[0] if key.method == PEER and key.measure in COMPARED_MEASURES]
    measure_rows = [
        [*key, *(values[Key(method, *key)] for values in comparisons for method in (OURS, PEER))] for key in keys
    ]
    calibration_rows = [measure_calibration(data, white[::3], *setting) for setting in [("crc", 0.1), ("rcps", 0.25)]]
    publish_results(
        "uncertainty",
        f"{len(slices)} slices of ct/val, {per_scan} from each patient. White noise is given. At quarter dose the "
        "noise is estimated, with `dose_factor=4`. Coverage is in percent, pooled over pixels, with no calibration.",
        format_table(["Noise", "Level", *tissues], coverage_rows, 1),
        f"Mean length in HU of intervals scaled to cover exactly 90% of the body, on {PEER_SLICE_COUNT} of those "
        "slices. BM3D's have one width in each slice, in proportion to its true noise. The last two columns are on "
        f"96 × 96 pixels of {SAMPLED_SLICE_COUNT} slices.",
        format_table(
            ["Noise", "Ours", "BM3D", "Shorter by (%)", "Ours, one call", f"Quantiles of {SAMPLE_COUNT} samples"],
            length_rows,
            1,
        ),
        f"Other measures, on the same {PEER_SLICE_COUNT} slices:",
        format_table(
            ["Measure", "Of", "Ours, white", "BM3D, white", "Ours, quarter dose", "BM3D, quarter dose"], measure_rows, 3
        ),
        "Calibrated on the 12 patients of ct/calib at 40 HU of white noise, with δ = 0.1, and applied to "
        f"{len(white[::3])} slices of ct/val. Those 12 patients were also used for tuning, so this illustrates and "
        "does not certify.",
        format_table(["Method", "Risk (%)", "Missed (%)", "Mean length (HU)"], calibration_rows, 1),
    )


if __name__ == "__main__":
    typer.run(main)
