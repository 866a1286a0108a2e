"""Measure every sampler against exact posteriors, and repeat the tuning of `multistep`.

    python benchmarks/samplers.py

Prints Markdown and writes it to benchmarks/results/samplers.md. It needs no data, and takes a few minutes on one core.
"""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import common
import numpy as np
import torch
from scipy.optimize import minimize

from diffpost.diffusion.exact import (
    BIMODAL_PRIOR,
    GAUSSIAN_PRIOR,
    STANDARD_CASES,
    STANDARD_NOISE,
    GaussianField,
    Mixture,
    measure_std_ratios,
    measure_worst_error,
)
from diffpost.diffusion.exact_volume import GaussianVolumeField, measure_volume_std_ratios
from diffpost.diffusion.likelihoods import Laplace, Poisson, PoissonGaussian, StudentT
from diffpost.diffusion.noise import FREQUENCIES, Correlated, Purpose, RandomStreams, VolumeNoise
from diffpost.diffusion.samplers.multistep import (
    HYPERPARAMETERS,
    MultistepHyperparameters,
    fit_multistep_coefficients,
    integrate_probability_flow,
)
from diffpost.diffusion.sampling import generate, sample_posterior

PIXEL_COUNT, REDUCED_PIXEL_COUNT = 1_000_000, 100_000
SIGMA = STANDARD_NOISE.sigma
Case = tuple[Mixture, float]
table = partial(common.format_table, digits=3)


def measure_error(cases: list[Case], pixel_count: int, **settings: object) -> float:
    """The worst error over `cases`. The sampler gets a plain function, with no variance and no range."""
    return measure_worst_error(
        lambda prior, y, noise: sample_posterior(lambda x, sigma: prior(x, sigma), y, noise, seed=0, **settings),
        pixel_count,
        cases,
    )


def make_gaussian_prior(width: float) -> Mixture:
    return Mixture((1.0,), (0.5,), (width * SIGMA,))


def make_random_cases(seed: int, count: int) -> list[Case]:
    """Mixtures of two or three components, ¼ to 4 σ₀ wide and 1 to 5 σ₀ apart, observed anywhere among them."""
    rng, cases = np.random.default_rng(seed), []
    for _ in range(count):
        components = rng.choice([2, 2, 3])
        stds = SIGMA * 4 ** rng.uniform(-1, 1, components)
        if rng.random() < 0.6:
            stds[:] = stds.min()
        means = SIGMA * rng.uniform(1, 5, components).cumsum()
        weights = rng.dirichlet([3] * components)
        prior = Mixture(*(tuple(values.tolist()) for values in (weights, means, stds)))
        cases.append((prior, rng.uniform(means[0] - SIGMA, means[-1] + SIGMA)))
    return cases


def make_error_function(cases: list[Case], quantile_count: int):
    """Return (hyperparameters, calls) -> the error of `multistep` on each case, with z at evenly spaced quantiles."""
    z = torch.special.ndtri((torch.arange(quantile_count) + 0.5) / quantile_count).view(1, 1, 1, -1)
    posteriors = [prior.compute_posterior(y, SIGMA).tabulate() for prior, y in cases]
    targets, stds = (
        torch.stack([exact.compute_quantiles(quantile_count) for exact in posteriors]),
        torch.tensor([exact.std for exact in posteriors]),
    )

    def compute_errors(hyperparameters: MultistepHyperparameters, calls: int) -> torch.Tensor:
        coefficients = fit_multistep_coefficients(calls, hyperparameters.compute_lambda_max(calls), hyperparameters)
        samples = torch.cat(
            [
                integrate_probability_flow(coefficients, prior, torch.full_like(z, y), STANDARD_NOISE, z)
                for prior, y in cases
            ]
        )
        return (samples.flatten(1).sort().values - targets).abs().mean(1) / stds

    return compute_errors


def report_standard() -> Iterator[str]:
    yield "### Standard cases"
    yield (
        "Each pixel is N(0.5, 0.1²), or an even mixture of N(0.3, 0.05²) and N(0.6, 0.05²); σ₀ = 0.1; y is 0.5 or 0.7. "
        "The worst of the four errors, on a million pixels (`langevin`: 100,000)."
    )
    rows = [
        [
            f"`{name}`",
            *(measure_error(STANDARD_CASES, PIXEL_COUNT, sampler=name, calls=n) for n in (5, 10, 20, None)),
            default,
        ]
        for name, default in (("multistep", 5), ("sde", 150), ("guided_sde", 150))
    ]
    for epsilon in (1e-6, 2e-5):
        error = measure_error(STANDARD_CASES, REDUCED_PIXEL_COUNT, sampler="langevin", epsilon=epsilon)
        rows.append([f"`langevin`, ε = {epsilon:g}", "", "", "", error, 831])
    yield table(["Sampler", "5 calls", "10", "20", "At its defaults", "Calls by default"], rows)
    x = sample_posterior(
        GAUSSIAN_PRIOR, torch.full((1, 1, 1, PIXEL_COUNT), 0.7), STANDARD_NOISE, sampler="guided_sde", seed=0
    )
    yield (
        f"On the Gaussian, `guided_sde` has the variance {x.var() / SIGMA**2:.3f} σ₀² (closed form 3 − 4 ln 2 = "
        f"{3 - 4 * math.log(2):.3f}) and keeps {(x.mean() - 0.5) / 0.2:.3f} of y − μ (ln 2 = {math.log(2):.3f}). "
        "The posterior has 0.5 for both."
    )


def report_held_out() -> Iterator[str]:
    yield "### `multistep` on other priors"
    yield (
        "The worst error over the observed values, on a million pixels. "
        "A width is a standard deviation over σ₀. "
        "None of the mixtures took part in the tuning; the weights are derived from Gaussians of every width."
    )
    groups = {f"Gaussian, width {w}": [(make_gaussian_prior(w), y) for y in (0.4, 0.8)] for w in (0.1, 0.25, 0.5, 2, 4)}
    for width in (0.25, 0.5, 1, 2, 4):
        prior = Mixture((0.35, 0.65), (0.32, 0.6 + width * SIGMA), (width * SIGMA,) * 2)
        groups[f"Two unequal modes, width {width}"] = [(prior, y) for y in (0.3, 0.45, 0.55)]
    spike = Mixture((0.8, 0.2), (0.5, 0.5), (0.025, 0.4))
    groups["A spike of width 0.25 on a slab of 4"] = [(spike, y) for y in (0.5, 0.7, 0.8)]
    rows = [[name, *(measure_error(cases, PIXEL_COUNT, calls=n) for n in (5, 10))] for name, cases in groups.items()]
    yield table(["Prior", "5 calls", "10"], rows)
    yield "On 200 random mixtures, 0.25 to 4 wide, with z at 4000 evenly spaced quantiles:"
    errors = partial(make_error_function(make_random_cases(seed=3, count=200), 4000), HYPERPARAMETERS)
    rows = [[n, *np.quantile(errors(n), [0.5, 0.9, 1]).tolist()] for n in (2, 3, 4, 5, 6, 10, 20, 50)]
    yield table(["Calls", "Median", "90th percentile", "Worst"], rows)


def report_field() -> Iterator[str]:
    yield "### Gaussian field"
    yield (
        "Standard deviation of the samples over the exact one, on 256 images of 64 x 64 at σ₀ = 0.1, with "
        "default calls: its range over ten frequency bands, and over the means of squares of 1 to 16 pixels a side."
    )
    prior, streams, rows = (
        GaussianField(),
        RandomStreams(0, Purpose.POSTERIOR_SAMPLE, [(image,) for image in range(256)]),
        [],
    )
    clean = prior.sample(torch.empty(256, 1, 64, 64), streams)
    for noise in (STANDARD_NOISE, Correlated(SIGMA, 0.02 + torch.exp(-((FREQUENCIES / 0.25) ** 2)))):
        y = noise.corrupt(clean, streams)
        for name in ("multistep", "sde", "guided_sde"):
            ratios = measure_std_ratios(prior, sample_posterior(prior, y, noise, sampler=name, seed=streams), y, noise)
            rows.append([f"`{name}`", type(noise).__name__, *(f"{s.min():.3f} to {s.max():.3f}" for s in ratios)])
    yield table(["Sampler", "Noise", "By frequency", "Of region means"], rows)


def report_volume_field() -> Iterator[str]:
    yield "### Gaussian field in three dimensions"
    yield (
        "The same ratio for `multistep` at 5 calls, on 64 volumes of 16 x 48 x 48 whose adjacent slices correlate at "
        "0.9: its range over all frequencies along the slices, and over the means of cubes of 1 to 8 voxels a side."
    )
    prior, rows = GaussianVolumeField(), []
    streams = RandomStreams(0, Purpose.SIMULATION, [(index,) for index in range(16)])
    clean = prior.sample(torch.empty(16, 64, 48, 48), streams)
    for in_plane in (STANDARD_NOISE, Correlated(SIGMA, 0.02 + torch.exp(-((FREQUENCIES / 0.25) ** 2)))):
        for slice_correlation in (0.0, 0.5, 0.8):
            noise = VolumeNoise(in_plane, slice_correlation)
            y = noise.corrupt(clean, streams)
            ratios = measure_volume_std_ratios(prior, sample_posterior(prior, y, noise, seed=0), y, noise)
            ranges = (f"{ratio.min():.3f} to {ratio.max():.3f}" for ratio in ratios)
            rows.append([type(in_plane).__name__, f"{slice_correlation:g}", *ranges])
    yield table(["Noise in a slice", "Slice correlation of the noise", "By frequency", "Of region means"], rows)


def report_unconditional() -> Iterator[str]:
    yield "### Generation"
    yield "The error against the prior itself, at each sampler's defaults, on 100,000 pixels."
    rows = []
    for name, options in [
        ("multistep", {}),
        ("sde", {}),
        ("sde", {"correctors": 1}),
        ("ddpm", {"variance": "beta"}),
        ("ddpm", {"variance": "posterior"}),
        ("langevin", {}),
    ]:
        draw = partial(generate, shape=(10, 1, 100, 100), sampler=name, seed=0, **options)
        label = ", ".join([f"`{name}`", *(f"{key} = {value}" for key, value in options.items())])
        rows.append(
            [label, *(prior.tabulate().measure_error(draw(prior)) for prior in (GAUSSIAN_PRIOR, BIMODAL_PRIOR))]
        )
    yield table(["Sampler", "Gaussian", "Mixture"], rows)


def report_other_noise() -> Iterator[str]:
    yield "### Noise that is not Gaussian"
    yield "The error of `gibbs` against quadrature, at its default of 50 calls, on 100,000 pixels, for each y in turn."
    rows = []
    for noise, observed in [
        (Laplace(0.07), (0.5, 0.7, 1.0)),
        (StudentT(0.06, 3), (0.5, 0.7, 1.0)),
        (Poisson(0.02), (0.3, 0.5, 0.7)),
        (Poisson(0.1), (0.0, 0.2, 0.5)),
        (PoissonGaussian(0.02, 0.05), (0.3, 0.5, 0.7)),
        (PoissonGaussian(0.05, 0.02), (0.3, 0.5, 0.7)),
    ]:

        def format_error(prior: Mixture, y: float, noise=noise) -> str:
            exact = prior.tabulate(noise.bind_observation(torch.tensor(y, dtype=torch.float64)))
            return f"{exact.measure_error(sample_posterior(prior, torch.full((1, 1, 250, 400), y), noise, seed=0)):.3f}"

        errors = (", ".join(format_error(prior, y) for y in observed) for prior in (GAUSSIAN_PRIOR, BIMODAL_PRIOR))
        rows.append([f"`{noise}`", ", ".join(map(str, observed)), *errors])
    yield table(["Noise", "y", "Gaussian", "Mixture"], rows)


def report_tuning() -> Iterator[str]:
    yield "### Tuning of `multistep`"
    yield (
        "Nelder–Mead, from a plain start, on the 25 hardest of 150 further random mixtures and on a Gaussian of width "
        "0.1. The loss is the 8-norm of the errors at 5 calls and of twice those at 10."
    )
    start, cases = (
        MultistepHyperparameters(pivot=2.0, exponent=1.0, lambda_per_call=3.0, max_std=2.0, first_step_std=1.0),
        make_random_cases(2, 150),
    )
    hardest = make_error_function(cases, 600)(start, 5).topk(25).indices
    errors = make_error_function([*(cases[i] for i in hardest), (make_gaussian_prior(0.1), 0.5)], 600)

    def compute_loss(hyperparameters: MultistepHyperparameters) -> float:
        return float(torch.cat([errors(hyperparameters, 5), 2 * errors(hyperparameters, 10)]).pow(8).mean() ** (1 / 8))

    simplex = np.log(start) + np.vstack([np.zeros(5), 0.3 * np.eye(5)])
    options = {"initial_simplex": simplex, "maxfev": 250}
    best = minimize(
        lambda logs: compute_loss(MultistepHyperparameters(*np.exp(logs))),
        simplex[0],
        method="Nelder-Mead",
        options=options,
    )
    candidates = {"Start": start, "Fitted": MultistepHyperparameters(*np.exp(best.x)), "Shipped": HYPERPARAMETERS}
    yield table(
        ["", *MultistepHyperparameters._fields, "Loss"],
        ([name, *hyperparameters, compute_loss(hyperparameters)] for name, hyperparameters in candidates.items()),
    )


def main() -> None:
    parts = [
        "Written by `python benchmarks/samplers.py`. The error is the 1-Wasserstein distance to the exact "
        "distribution, over its standard deviation. "
        "Exact samples have an error of about 0.002 on a million pixels, and 0.005 on 100,000.",
    ]
    print(*parts, sep="\n\n", end="\n\n")
    for section in (
        report_standard,
        report_held_out,
        report_field,
        report_volume_field,
        report_unconditional,
        report_other_noise,
        report_tuning,
    ):
        for part in section():
            print(part, end="\n\n", flush=True)
            parts.append(part)
    (Path(__file__).parent / "results" / "samplers.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
