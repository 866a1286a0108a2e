"""Lesions inserted into real volumes: the coverage of `ask` and `measure`, and the time that `measure` takes."""

import copy
import math
import resource
import subprocess
import sys
import warnings
from collections import defaultdict
from itertools import count, cycle, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import nibabel as nib
import numpy as np
import typer
from common import format_table, measure_seconds, publish_results
from scipy import ndimage
from scipy.spatial import KDTree

import diffpost
from diffpost.inference.questions import Observation, ask_samples
from diffpost.volume.arrays import from_array
from diffpost.volume.labels import Label, Labels, pack_mask
from diffpost.volume.units import BODY_THRESHOLD_HU

app = typer.Typer()
TRIAL_COUNT = 200
WHITE_NOISE = diffpost.White(40)
NOISE_NAMES = ("White, 40 HU", "Quarter dose")
CELL_MM, SITE_EXTENT_MM, MAX_SITE_RANGE_HU = 3, (28, 36, 36), 60
CROP_EXTENT_MM, MAX_STEP_MM, MIN_SITE_VOLUME_ML = (60, 110, 110), 5, 10
MAX_OWN_NOISE_HU = 50


class Crop(NamedTuple):
    """The part of one series around its most uniform tissue."""

    hu: np.ndarray
    spacing: tuple[float, float, float]
    sites: np.ndarray  # [n, 3]: voxel coordinates around which `SITE_EXTENT_MM` of tissue are uniform


def load_crop(path: Path) -> Crop | None:
    """Return the crop of the series at `path`, or None if its slices are too thick or it has too few sites."""
    with np.load(path) as archive:
        hu, spacing = archive["hu"], np.array([abs(archive["step"]), *archive["spacing"][:2]], float)
    cell = np.maximum(np.round(CELL_MM / spacing), 1).astype(int)
    cells = hu[tuple(slice(n) for n in hu.shape // cell * cell)]
    cells = cells.reshape(np.c_[hu.shape // cell, cell].ravel()).mean(1, dtype=np.float32).mean(2).mean(3)
    cells, window = ndimage.gaussian_filter(cells, 0.5), np.round(SITE_EXTENT_MM / (spacing * cell)).astype(int) | 1
    low, high = (
        ndimage.minimum_filter(cells, window, mode="constant", cval=-1000),
        ndimage.maximum_filter(cells, window),
    )
    is_site = (low > 10) & (high < 220) & (high - low < MAX_SITE_RANGE_HU)
    if spacing[0] > MAX_STEP_MM or is_site.sum() * np.prod(spacing * cell) < 1000 * MIN_SITE_VOLUME_ML:
        return None
    shape = np.minimum(np.round(CROP_EXTENT_MM / spacing).astype(int), hu.shape)
    density = ndimage.uniform_filter(is_site.astype(np.float32), shape // cell // 2 + 1, mode="constant")
    start = np.clip(
        np.multiply(np.unravel_index(density.argmax(), density.shape), cell) - shape // 2, 0, hu.shape - shape
    )
    sites = np.argwhere(is_site) * cell + (cell - 1) / 2 - start
    sites = sites[(np.minimum(sites, shape - 1 - sites) * spacing >= np.divide(SITE_EXTENT_MM, 2)).all(1)]
    return Crop(
        hu[tuple(map(slice, start, start + shape, strict=True))].astype(np.float32), tuple(spacing.tolist()), sites
    )


def compute_distances(shape, centre, spacing, oversampling=1) -> np.ndarray:
    """Return the distance from `centre`, in mm, of `oversampling` points along each axis of each voxel."""
    axes = [
        ((np.arange(n * oversampling) + 0.5) / oversampling - 0.5 - c) * s
        for n, c, s in zip(shape, centre, spacing, strict=True)
    ]
    return np.sqrt(sum(axis.astype(np.float32) ** 2 for axis in np.ix_(*axes)))


class Sphere(NamedTuple):
    """A lesion. Its arrays cover `box`."""

    box: tuple[slice, ...]
    distances: np.ndarray  # Of the voxel centres from its centre, in mm
    occupancy: np.ndarray  # The fraction of each voxel that it fills
    mask: np.ndarray  # The voxels whose centres it holds, or else the nearest one


def make_sphere(shape, centre, spacing, diameter) -> Sphere:
    radii = (diameter / 2 + 3) / np.array(spacing) + 1
    start, stop = np.clip([np.floor(centre - radii), np.ceil(centre + radii) + 1], 0, shape).astype(int)
    distances = compute_distances(stop - start, centre - start, spacing)
    is_inside = compute_distances(stop - start, centre - start, spacing, 4) <= diameter / 2
    occupancy = is_inside.reshape(np.c_[stop - start, [4] * 3].ravel()).mean((1, 3, 5), dtype=np.float32)
    return Sphere(
        tuple(map(slice, start, stop, strict=True)),
        distances,
        occupancy,
        distances <= max(diameter / 2, distances.min()),
    )


def load_crops(directory: Path) -> list[Crop]:
    """Return the crops that have sites, and are quiet enough to serve as the truth."""
    crops = [crop for path in sorted(directory.glob("*.npz")) if (crop := load_crop(path)) and len(crop.sites)]
    return [crop for crop in crops if diffpost.estimate_noise(crop.hu, crop.spacing).sigma <= MAX_OWN_NOISE_HU]


def describe_crops(crops: list[Crop]) -> str:
    steps = [crop.spacing[0] for crop in crops]
    return (
        f"uniform soft tissue of {len(crops)} validation series with slice steps of {min(steps):g} to {max(steps):g} "
        f"mm and at most {MAX_OWN_NOISE_HU} HU of their own noise"
    )


def add_noise(hu: np.ndarray, spacing, noise_name: str, seed: int) -> np.ndarray:
    options = {"noise": WHITE_NOISE} if noise_name == NOISE_NAMES[0] else {"dose_factor": 0.25}
    return diffpost.simulate(hu, spacing=spacing, seed=seed, **options)


def make_label(number: int, shape, box, mask: np.ndarray) -> Label:
    packed = {index: pack_mask(image, (box[1].start, box[2].start)) for index, image in enumerate(mask, box[0].start)}
    return Label(number, "lesion", shape, {index: image for index, image in packed.items() if image})


def perturb_mask(mask: np.ndarray, error: int) -> np.ndarray:
    """Return `mask` dilated (1) or eroded (−1) by a voxel along every axis, or in plane if that leaves nothing."""
    if error >= 0:
        return ndimage.binary_dilation(mask) if error else mask
    eroded = ndimage.binary_erosion(mask)
    return eroded if eroded.any() else ndimage.binary_erosion(mask, ndimage.generate_binary_structure(2, 1)[None])


def select_centres(crop: Crop, min_distance: float, random: np.random.Generator) -> list[np.ndarray]:
    """Return random positions at the sites of `crop`, at least `min_distance` mm apart."""
    candidates, centres = random.permutation(crop.sites + random.uniform(-0.5, 0.5, crop.sites.shape)), []
    while len(candidates):
        centres.append(candidates[0])
        candidates = candidates[np.linalg.norm((candidates - centres[-1]) * crop.spacing, axis=1) > min_distance]
    return centres


DIAMETERS, MASK_ERRORS, CONTRAST_HU = (10, 15, 20), (-1, 0, 1), 40
NOISE_DRAW_COUNT, MAX_LESIONS_PER_VOLUME = 2, 4


def score_measurements(
    post: diffpost.Posterior, crop: Crop, diameter: int, random: np.random.Generator
) -> list[list[float]]:
    """Return the mask error, the coverages and the widths for each mask of some lesions that are added to `post`."""
    lesions, cases = np.zeros_like(crop.hu), []
    for centre in select_centres(crop, diameter + 20, random)[:MAX_LESIONS_PER_VOLUME]:
        sphere, contrast = (
            make_sphere(crop.hu.shape, centre, crop.spacing, diameter),
            random.choice([-1, 1]) * CONTRAST_HU,
        )
        lesions[sphere.box] += contrast * sphere.occupancy
        cases += [(sphere.box, perturb_mask(sphere.mask, error), error, contrast) for error in MASK_ERRORS]
    labels = Labels(make_label(number, crop.hu.shape, box, mask) for number, (box, mask, _, _) in enumerate(cases, 1))
    # The intervals use the mean image only through what it removed, so one denoising serves many lesions.
    scan, marginal = from_array(post.scan.hu + lesions, crop.spacing), post.marginal._replace(mean=post.mean + lesions)
    rows, scores = diffpost.measure_regions(copy.replace(post, scan=scan, marginal=marginal), labels), []
    for row, (box, mask, error, contrast) in zip(rows, cases, strict=True):
        volume = math.pi / 6 * diameter**3 / 1000
        truths = {
            "mean_hu": (crop.hu[box] + lesions[box])[mask].mean(),
            "contrast_hu": contrast,
            "true_volume_ml": volume,
        }
        bounds = np.array([[row[f"{name}_lower"], row[f"{name}_upper"]] for name in truths], float)  # NaN is a miss
        is_covered = (bounds[:, 0] <= list(truths.values())) & (list(truths.values()) <= bounds[:, 1])
        scores.append([error, *(100 * is_covered), *np.diff(bounds)[:, 0] / (1, 1, volume / 100)])
    return scores


@app.command("measure")
def run_measure_trials(volumes: Path) -> None:
    """The coverage of the intervals in regions.csv. VOLUMES holds .npz series with a step."""
    crops, random, rows = load_crops(volumes), np.random.default_rng(0), []
    for noise_name in NOISE_NAMES:
        options = {"noise": WHITE_NOISE} if noise_name == NOISE_NAMES[0] else {"dose_factor": 4}
        posts = [
            (
                diffpost.denoise(add_noise(crop.hu, crop.spacing, noise_name, seed), spacing=crop.spacing, **options),
                crop,
            )
            for seed, crop in enumerate(crops * NOISE_DRAW_COUNT)
        ]
        scores = {diameter: [] for diameter in DIAMETERS}
        for diameter, trials in scores.items():
            for post, crop in cycle(posts):
                trials += score_measurements(post, crop, diameter, random)
                if len(trials) >= TRIAL_COUNT * len(MASK_ERRORS):
                    break
        pooled = np.concatenate(list(scores.values()))
        groups = {f"{diameter} mm": np.array(trials) for diameter, trials in scores.items()}
        groups |= {
            f"mask {error:+d} voxel" if error else "exact mask": pooled[pooled[:, 0] == error] for error in MASK_ERRORS
        }
        rows += [
            [noise_name, name, len(part), *part[:, 1:4].mean(0), *np.nanmedian(part[:, 4:], 0)]
            for name, part in groups.items()
        ]
    header = [
        "Noise",
        "Spheres",
        "Trials",
        "Mean (%)",
        "Contrast (%)",
        "Volume (%)",
        "Width: mean (HU)",
        "Contrast (HU)",
        "Volume (% of true)",
    ]
    publish_results(
        "measure",
        "How often the 90% intervals of `measure` hold the truth, and their median widths, for spheres of "
        f"±{CONTRAST_HU} HU in {describe_crops(crops)}. Each sphere is measured with its exact mask, and with that "
        "mask eroded and dilated by a voxel along every axis. White noise is given. At quarter dose the noise is "
        "estimated, with `dose_factor=4`, and the true mean is the routine scan's. Spheres lie at random positions in "
        f"{NOISE_DRAW_COUNT} noisy copies of each series.",
        format_table(header, rows, 1),
    )


QUESTION_EXTENT_MM, THIN_STEP_MM, MARGIN_MM = (30, 45, 45), 2, 3
# The pitch of each lattice in mm, and the diameters and contrasts that it holds
LATTICES = [(9, [(3, 20), (3, 40), (5, 20), (5, 40), (5, 0)]), (15, [(10, 20), (10, 40)])]


class Lesion(NamedTuple):
    diameter: int
    contrast: int
    mask: np.ndarray  # Flat voxel indices
    surroundings: np.ndarray  # The same, up to `MARGIN_MM` beyond the lesion
    threshold: float  # Half its contrast from the median of the tissue, in HU


def insert_lattice(
    clean: np.ndarray, spacing, pitch: int, kinds, random: np.random.Generator
) -> tuple[np.ndarray, list[Lesion]]:
    """Return the lesions as an image and as a list. If `spacing` has no step, they are discs in every slice."""
    added, lesions, indices = np.zeros_like(clean), [], np.arange(clean.size).reshape(clean.shape)
    is_planar, spacing = len(spacing) == 2, (1e-3, *spacing)[-3:]
    for part in [slice(index, index + 1) for index in range(len(clean))] if is_planar else [slice(None)]:
        shape = np.array(clean[part].shape)
        counts = np.maximum(np.round(shape * spacing / pitch), 1).astype(int)
        for cell in np.ndindex(*counts):
            diameter, magnitude = next(kinds)
            sign, centre = (
                random.choice([-1, 1]),
                np.add(cell, 0.5) * shape / counts - 0.5 + random.uniform(-0.5, 0.5, 3),
            )
            sphere = make_sphere(shape, centre, spacing, diameter)
            added[part][sphere.box] += sign * magnitude * sphere.occupancy
            mask = indices[part][sphere.box][sphere.mask]
            surroundings = indices[part][sphere.box][sphere.mask | (sphere.distances <= diameter / 2 + MARGIN_MM)]
            threshold = np.median(clean.ravel()[surroundings]) + (sign * magnitude or -20) / 2
            lesions.append(Lesion(diameter, sign * magnitude, mask, surroundings, threshold))
    return added, lesions


def make_lesion_function(lesions: list[Lesion]):
    """Return a function of a volume that gives the mean of each lesion, and then the thresholded volume of each."""
    masks, surroundings = ([getattr(lesion, name) for lesion in lesions] for name in ("mask", "surroundings"))
    mask_counts, counts = np.array(list(map(len, masks))), np.array(list(map(len, surroundings)))
    thresholds = np.repeat([lesion.threshold for lesion in lesions], counts)
    signs = np.repeat([np.sign(lesion.contrast) or -1 for lesion in lesions], counts)
    masks, surroundings = np.concatenate(masks), np.concatenate(surroundings)

    def measure_lesions(volume: np.ndarray) -> np.ndarray:
        means = np.add.reduceat(volume.ravel()[masks], mask_counts.cumsum() - mask_counts, dtype=float) / mask_counts
        is_beyond = signs * (volume.ravel()[surroundings] - thresholds) > 0
        return np.r_[means, np.add.reduceat(is_beyond, counts.cumsum() - counts, dtype=float)]

    return measure_lesions


def score_questions(crop: Crop, noise_name: str, pitch: int, kinds, is_planar: bool, seed: int):
    """Yield each lesion of one small volume, with the coverages of the samples and of `ask`, and the widths."""
    random, spacing = np.random.default_rng(seed), crop.spacing[is_planar:]
    shape = np.round(np.divide(QUESTION_EXTENT_MM, crop.spacing)).astype(int)
    shape[0] = 4 if is_planar else shape[0] // (2 if crop.spacing[0] < THIN_STEP_MM else 1)
    start = np.clip(np.round(random.choice(crop.sites) - shape / 2).astype(int), 0, crop.hu.shape - shape)
    clean = crop.hu[tuple(map(slice, start, start + shape, strict=True))]
    noisy, (added, lesions) = (
        add_noise(clean, spacing, noise_name, seed),
        insert_lattice(clean, spacing, pitch, kinds, random),
    )
    noise = WHITE_NOISE if noise_name == NOISE_NAMES[0] else diffpost.estimate_noise(noisy, spacing)
    post, function = (
        diffpost.denoise(noisy + added, noise, spacing=spacing, samples=19, seed=seed),
        make_lesion_function(lesions),
    )
    # This is `post.ask` for every lesion at once.
    answers = ask_samples(
        Observation(post.scan, range(len(clean)), post.mean, noise, None), post.samples, function, seed
    )
    truths = function(clean + added)[:, None]
    bounds = np.array([[diffpost.Answer(answer.values).interval(), answer.interval()] for answer in answers])
    coverages = (100.0 * (bounds[..., 0] <= truths) * (truths <= bounds[..., 1])).reshape(2, -1, 2)
    widths = np.diff(bounds[:, 1]).reshape(2, -1)
    for number, lesion in enumerate(lesions):
        (mask := np.zeros(clean.size, bool))[lesion.mask] = True
        lower, upper = post.region(mask.reshape(clean.shape)).interval()
        yield (
            lesion,
            [
                *coverages[:, number].ravel(),
                widths[0, number] / (upper - lower),
                100 * widths[1, number] / len(lesion.surroundings),
            ],
        )


@app.command("ask")
def run_question_trials(volumes: Path, planar: bool = False) -> None:
    """The coverage of `ask` for spheres or, with --planar, for discs in independent slices."""
    crops, seeds, scores = load_crops(volumes), count(), defaultdict(list)
    for noise_name, (pitch, kinds) in product(NOISE_NAMES, LATTICES):
        next_kinds, next_crops = cycle(kinds), cycle(crops)
        while min(len(scores[noise_name, *kind]) for kind in kinds) < TRIAL_COUNT:
            for lesion, score in score_questions(next(next_crops), noise_name, pitch, next_kinds, planar, next(seeds)):
                scores[noise_name, lesion.diameter, abs(lesion.contrast)].append(score)
        print(noise_name, [np.mean(scores[noise_name, *kind], 0).round(1) for kind in kinds], file=sys.stderr)
    rows = [
        [
            noise_name,
            f"{diameter} mm, ±{contrast} HU" if contrast else "none",
            len(trials),
            *np.mean(trials, 0)[:4],
            *np.median(trials, 0)[4:],
        ]
        for (noise_name, diameter, contrast), trials in scores.items()
    ]
    header = [
        "Noise",
        "Lesion",
        "Trials",
        "Mean: samples (%)",
        "`ask` (%)",
        "Volume: samples (%)",
        "`ask` (%)",
        "Width of mean / `region`'s",
        "Width of volume (% of region)",
    ]
    publish_results(
        "ask_2d" if planar else "ask",
        "How often the 90% interval from 19 samples holds a lesion's mean HU and its thresholded volume, and the "
        f"median widths of `ask`, for {'discs in independent slices' if planar else 'spheres'} in "
        f"{describe_crops(crops)}. The volume counts the voxels within {MARGIN_MM} mm of the lesion that are beyond "
        "half its contrast; with no lesion, 10 HU below the tissue. Lesions of random sign lie on a lattice with a "
        f"pitch of {LATTICES[0][0]} or {LATTICES[1][0]} mm, in crops {QUESTION_EXTENT_MM[1]} mm wide. White noise is "
        "given. At quarter dose it is estimated on the crop before the lesions are added, with no dose factor, and the "
        "truth is the routine scan.",
        format_table(header, rows, 1),
    )


SPEED_SLICE_COUNT, ORGAN_COUNT, LESION_COUNT = 300, 60, 40


def make_label_map(hu: np.ndarray, spacing) -> np.ndarray:
    """Return a partition of the body into `ORGAN_COUNT` labels, with `LESION_COUNT` spheres of 10 to 30 mm."""
    random, coarse = np.random.default_rng(0), np.argwhere(hu[::4, ::4, ::4] > BODY_THRESHOLD_HU)
    organs = np.zeros(hu[::4, ::4, ::4].shape, np.uint8)
    organs[*coarse.T] = 1 + KDTree(random.choice(coarse, ORGAN_COUNT) * spacing).query(coarse * spacing)[1]
    labels = organs.repeat(4, 0).repeat(4, 1).repeat(4, 2)[tuple(map(slice, hu.shape))]
    for number, centre in enumerate(4 * random.choice(coarse, LESION_COUNT), ORGAN_COUNT + 1):
        sphere = make_sphere(hu.shape, centre, spacing, random.uniform(10, 30))
        labels[sphere.box][sphere.mask] = number
    return labels


@app.command("speed")
def run_speed_trial(volume: Path) -> None:
    """The time of `measure` beside that of `denoise`. VOLUME is an .npz series with at least 300 slices."""
    with np.load(volume) as archive:
        hu, spacing = archive["hu"][:SPEED_SLICE_COUNT], np.array([abs(archive["step"]), *archive["spacing"][:2]])
    with TemporaryDirectory() as directory:
        scan, mask, rows = Path(directory, "ct.nii"), Path(directory, "labels.nii.gz"), []
        for path, values in [(scan, hu), (mask, make_label_map(hu, spacing))]:
            nib.save(nib.Nifti1Image(values.T, np.diag([*spacing[::-1], 1])), path)
        for name, *flags in (["denoise"], ["measure", "--mask", mask]):
            command = [sys.executable, "-m", "diffpost", name, scan, *flags, "-o", Path(directory, name)]
            before = resource.getrusage(resource.RUSAGE_CHILDREN)
            seconds = measure_seconds(lambda command=command: subprocess.run(command, check=True, capture_output=True))
            after = resource.getrusage(resource.RUSAGE_CHILDREN)
            rows.append([f"`diffpost {name}`", seconds, sum(after[:2]) - sum(before[:2])])
    publish_results(
        "measure_speed",
        f"One run each on a NIfTI series of {' x '.join(map(str, hu.shape))} voxels, start-up and report included. "
        f"The label map divides the body into {ORGAN_COUNT} labels, and has {LESION_COUNT} spheres of 10 to 30 mm.",
        format_table(["Command", "Seconds", "CPU seconds"], rows, 1),
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", diffpost.CheckWarning)  # Small crops with many lesions fail some self-checks
    app()
