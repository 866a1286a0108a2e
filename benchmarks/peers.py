"""Posterior samplers of deepinv and diffusers beside ours: their error on exact priors, and their time on our network.

deepinv needs torchvision, so this runs in an environment of its own:

    pip install torch==2.14.1 torchvision==0.29.1 deepinv==0.5.0 ".[demo,diffusers,benchmarks]"
"""

from collections.abc import Callable
from functools import partial

import deepinv
import numpy as np
import torch
from common import format_table, measure_seconds, publish_results
from deepinv.sampling import DDRM, DDPMSolver, DiffPIR, EDMDiffusionSDE, HeunSolver
from diffusers import DDPMScheduler
from torch import Tensor, nn

import diffpost
from diffpost.adapters import to_deepinv
from diffpost.diffusion.exact import STANDARD_NOISE, measure_worst_error
from diffpost.io.example import load_example_scan
from diffpost.volume.units import to_model_units

SIGMA = STANDARD_NOISE.sigma
PHYSICS = deepinv.physics.Denoising(deepinv.physics.GaussianNoise(SIGMA))
Sampler = Callable[[nn.Module, Tensor, int], Tensor]  # Denoiser, y and the number of calls -> a sample


def run_solver(solver_class: Callable, calls_per_step: int, denoiser: nn.Module, y: Tensor, calls: int) -> Tensor:
    """A reverse-SDE solver, started at y by hand on a grid that is linear in σ: its best use."""
    grid = torch.linspace(SIGMA, SIGMA / 50 if calls_per_step == 2 else 0, calls // calls_per_step + 1)
    options = {"variance_exploding": True, "minus_one_one": False, "dtype": torch.float32}
    sde = EDMDiffusionSDE(lambda t: t, denoiser=denoiser, solver=solver_class(grid), **options)
    return sde.sample(y)


def run_diffusers_ddpm(denoiser: nn.Module, y: Tensor, calls: int) -> Tensor:
    """Its loop, likewise from y, with betas that make σ linear."""
    sigmas = np.linspace(0, SIGMA, calls + 1)
    betas = 1 - (1 + sigmas[:-1] ** 2) / (1 + sigmas[1:] ** 2)
    scheduler = DDPMScheduler(calls, trained_betas=betas, variance_type="fixed_large", clip_sample=False)
    x = y / (1 + SIGMA**2) ** 0.5
    for t in scheduler.timesteps:
        noisy, sigma = x * (1 + sigmas[t + 1] ** 2) ** 0.5, float(sigmas[t + 1])
        x = scheduler.step((noisy - denoiser(noisy, sigma)) / sigma, t, x).prev_sample
    return x


def run_diffpost(name: str, denoiser: nn.Module, y: Tensor, calls: int | None) -> Tensor:
    return diffpost.sample_posterior(denoiser, y, STANDARD_NOISE, sampler=name, calls=calls, seed=0)


CALL_COUNTS = (6, 8, 10, 12, 14, 16, 20, 24, 30, 40)
PEERS: dict[str, tuple[Sampler, tuple[int | None, ...]]] = {
    "deepinv Heun solver": (partial(run_solver, HeunSolver, 2), CALL_COUNTS),
    "deepinv DDPM solver": (partial(run_solver, partial(DDPMSolver, variance="large"), 1), CALL_COUNTS),
    "diffusers DDPM loop": (run_diffusers_ddpm, CALL_COUNTS),
    "deepinv DDRM": (lambda d, y, n: DDRM(d, np.linspace(1, 1e-4, n))(y, PHYSICS), (100,)),
    "deepinv DiffPIR": (lambda d, y, n: DiffPIR(d, deepinv.optim.L2(), SIGMA, n)(y, PHYSICS), (100,)),
    "Our `langevin`": (partial(run_diffpost, "langevin"), (831,)),
}


def measure_error(sampler: Sampler, calls: int) -> float:
    torch.manual_seed(0)
    return measure_worst_error(lambda prior, y, noise: sampler(to_deepinv(prior), y, calls), 100_000)


@torch.no_grad()
def main() -> None:
    noisy = diffpost.simulate(load_example_scan().hu[0], diffpost.White(400 * SIGMA), seed=0)
    prior = diffpost.load_prior(device="cpu")
    prior.sigma_range = (0, float("inf"))  # Some peers ask for levels that it has not learnt; here it is only timed
    y, network = to_model_units(torch.from_numpy(noisy))[None, None], to_deepinv(prior)
    draw_eight_samples = partial(diffpost.denoise, noisy, diffpost.White(400 * SIGMA), samples=8, device="cpu")
    target, reference = measure_error(partial(run_diffpost, "multistep"), 5), measure_seconds(draw_eight_samples, 5)
    rows = [["Our `multistep`", 5, f"{target:.3f}", reference, 1.0]]
    for name, (sampler, call_counts) in PEERS.items():
        for calls in call_counts:
            if (error := measure_error(sampler, calls)) <= target:
                break
        duration = 8 * measure_seconds(partial(sampler, network, y, calls), 3 if calls < 50 else 1)
        rows.append([name, calls, f"{error:.3f}", duration, duration / reference])
    publish_results(
        "peers",
        "Each peer gets the fewest calls at which it is as exact as `multistep` on the standard cases (100,000 "
        f"pixels), up to {CALL_COUNTS[-1]}. DDRM, DiffPIR and `langevin` have their default number. "
        "Then each draws from "
        "the shipped prior at 512 × 512 and 40 HU. Our time is that of `denoise` with eight samples; the others' is "
        "eight times that of one.",
        format_table(["Sampler", "Calls", "Error", "Eight samples (s)", "Times ours"], rows, 1),
    )


if __name__ == "__main__":
    main()
