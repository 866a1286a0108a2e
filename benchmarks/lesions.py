"""Faint lesions inserted into real scans: what the posterior mean keeps of them, and how detectable they remain."""

from functools import partial
from pathlib import Path

import numpy as np
import typer
from cases import cache_on_disk, run_bm3d
from common import format_table, publish_results

import diffpost
from diffpost.evaluation.confidence import Estimate, Key
from diffpost.evaluation.lesions import LESIONS
from diffpost.evaluation.measures import INPUT, OURS, Measure
from diffpost.evaluation.observer import MAX_MEASURED_DETECTABILITY
from diffpost.evaluation.pairing import Pair, SeedScope, make_pairs
from diffpost.evaluation.run import run_lesion_trials
from diffpost.evaluation.tiles import select_tiles
from diffpost.evaluation.trials import Arm, LesionTrials, denoise_crop
from diffpost.io.files import read_scans
from diffpost.volume.arrays import from_array
from diffpost.volume.scan import Scan

PEER, PEER_SITE_COUNT = "BM3D", 100
type Estimates = dict[Key, Estimate]


def make_case(
    references: list[Scan], noisy: list[Scan] | None = None, low_dose: float | None = None, **options
) -> list[Pair]:
    return make_pairs(references, noisy, diffpost.DenoiseOptions(seed=0, **options), SeedScope.EVALUATION, low_dose)


def measure_mean(pairs: list[Pair], site_count: int) -> Estimates:
    """Return the figures of the input and of our mean, without drawing samples."""
    trials = LesionTrials()
    for tile in select_tiles([pair.reference for pair in pairs], site_count):
        reference, noisy, plan = pairs[tile.scan_index]
        trials.run_tile(tile, 0, reference, {INPUT: Arm(noisy), OURS: Arm(noisy, partial(denoise_crop, plan))})
    return trials.compute_estimates()


def make_detectability_row(estimates: Estimates, group: str) -> list[object]:
    before, after = (estimates[Key(method, Measure.DETECTABILITY, group)] for method in (INPUT, OURS))
    snr_before, snr_after = (estimates[Key(method, Measure.OBSERVER_SNR, group)].value for method in (INPUT, OURS))
    lower, upper = (after - before).compute_interval()
    kept, kept_std = (
        estimates[Key(OURS, measure, group)].value for measure in (Measure.CONTRAST_KEPT, Measure.CONTRAST_KEPT_STD)
    )
    comparison = [after.value, f"{lower:+.2f} to {upper:+.2f}", f"{100 * after.value / before.value:.0f}"]
    if after.value > MAX_MEASURED_DETECTABILITY:
        comparison = [f"above {MAX_MEASURED_DETECTABILITY:g}", "", ""]
    return [before.value, *comparison, f"{100 * snr_after / snr_before:.0f}", f"{kept:.0f} ± {kept_std:.0f}"]


def main(data: Path, sites: int = 200) -> None:
    """DATA holds pairs, volumes/val and ct/val. Each case has up to SITES sites."""
    phantom = from_array(np.full((4, 256, 256), 60.0), 0.75)
    full, quarter = read_scans(data / "pairs/full"), read_scans(data / "pairs/quarter")
    cases = {
        "Real pairs, 4 × dose": make_case(full, quarter, dose_factor=4),
        "Real pairs": make_case(full, quarter),
        "Volumes": make_case(read_scans(data / "volumes/val"), low_dose=0.25),
        "Uniform phantom": make_case([phantom], noise=diffpost.CTNoise(35, unevenness=0, streaks=0)),
    }
    rows, site_counts = [], []
    for name, pairs in cases.items():
        estimates = measure_mean(pairs, sites)
        rows += [[name, lesion.group, *make_detectability_row(estimates, lesion.group)] for lesion in LESIONS]
        site_counts.append(next(iter(estimates.values())).unit_count)

    pairs, run_peer = make_case(read_scans(data / "ct/val"), noise=diffpost.White(40)), cache_on_disk(run_bm3d)
    methods = {PEER: lambda hu, noise: run_peer(hu, noise.sigma)}
    estimates = run_lesion_trials(pairs, range(len(pairs)), methods, PEER_SITE_COUNT).compute_estimates()
    columns = {
        "Kept, ours (%)": (OURS, Measure.CONTRAST_KEPT),
        "Kept, BM3D (%)": (PEER, Measure.CONTRAST_KEPT),
        "Invented (%)": (OURS, Measure.INVENTION),
        "d′, input": (INPUT, Measure.DETECTABILITY),
        "d′, ours": (OURS, Measure.DETECTABILITY),
        "d′, BM3D": (PEER, Measure.DETECTABILITY),
    }
    peer_rows = [
        [lesion.group, *(estimates[Key(*key, lesion.group)].value for key in columns.values())] for lesion in LESIONS
    ]
    publish_results(
        "lesions",
        "Dark spheres in the Mayo quarter-dose slices and in volumes/val at a simulated quarter dose, with the noise "
        "estimated; and discs in a uniform phantom with 35 HU of stationary CT noise, which is given. Only the first "
        f"case has a dose factor. Each has at least {min(site_counts)} sites. The interval is the paired 95% "
        "confidence interval of our d′ minus the input's. The two percentages are ours over the input's. Contrast is "
        "the mean ± the standard deviation over sites. A d′ above 5 is extrapolated.",
        format_table(
            ["Scans", "Lesion", "d′, input", "d′, ours", "Difference", "d′ (%)", "SNR (%)", "Contrast kept (%)"], rows
        ),
        f"Spheres at {PEER_SITE_COUNT} sites of ct/val under 40 HU of white noise, which both methods are given. "
        "*Invented* is how often a sample with no lesion is as dark in the outline as the lesion would have made it.",
        format_table(["Lesion", *columns], peer_rows, 1),
    )


if __name__ == "__main__":
    typer.run(main)
