"""Linear inverse problems with exact posteriors: our sampler beside deepinv's DPS, DiffPIR and DDRM.

It needs deepinv, in an environment as `benchmarks/peers.py` describes.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import deepinv
import numpy as np
import torch
from common import format_table, publish_results
from deepinv.sampling import DDRM, DPS, DiffPIR
from torch import Tensor

import diffpost
from diffpost.adapters import to_deepinv
from diffpost.diffusion.exact import BIMODAL_PRIOR, Mixture

SIDE, SIGMA, CALL_COUNTS = 100, 0.05, (50, 200)
SHAPE = (1, 1, SIDE, SIDE)
DENOISER = to_deepinv(BIMODAL_PRIOR)
DPS_WEIGHTS = (3.0, 10.0, 30.0, 100.0)


class Problem(NamedTuple):
    """A measurement, and the function that gives the error of a sample."""

    physics: deepinv.physics.DecomposablePhysics
    y: Tensor
    measure_error: Callable[[Tensor], float]


class BlockAverage(deepinv.physics.DecomposablePhysics):
    """The mean of 2 x 2 blocks, with the singular value decomposition that DDRM needs."""

    basis = torch.tensor([[1.0, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]]) / 2

    def __init__(self) -> None:
        singular_values = torch.zeros(1, 4, SIDE // 2, SIDE // 2)
        singular_values[:, 0] = 0.5
        super().__init__(mask=singular_values, noise_model=deepinv.physics.GaussianNoise(SIGMA))

    def V_adjoint(self, x: Tensor) -> Tensor:
        return torch.einsum("ij,bjhw->bihw", self.basis.to(x), torch.pixel_unshuffle(x, 2))

    def V(self, x: Tensor) -> Tensor:
        return torch.pixel_shuffle(torch.einsum("ij,bihw->bjhw", self.basis.to(x), x), 2)

    def U(self, x: Tensor) -> Tensor:
        return x[:, :1]

    def U_adjoint(self, y: Tensor) -> Tensor:
        return torch.nn.functional.pad(y, (0, 0, 0, 0, 0, 3))


def make_mask_problem(value: float) -> Problem:
    """Return the problem in which half of the pixels are observed at `value`."""
    observed = torch.arange(SIDE) < SIDE // 2
    mask = observed.expand(SHAPE).float()
    physics = deepinv.physics.Inpainting(SHAPE[1:], mask, noise_model=deepinv.physics.GaussianNoise(SIGMA))
    posterior, prior = BIMODAL_PRIOR.compute_posterior(value, SIGMA).tabulate(), BIMODAL_PRIOR.tabulate()
    return Problem(
        physics,
        value * mask,
        lambda x: max(posterior.measure_error(x[..., observed]), prior.measure_error(x[..., ~observed])),
    )


def make_average_problem(value: float) -> Problem:
    """Return the problem in which each block's mean is observed at `value`: a mixture over 16 assignments of modes."""
    mode_means, variance = torch.cartesian_prod(*[torch.tensor(BIMODAL_PRIOR.means)] * 4), BIMODAL_PRIOR.stds[0] ** 2
    data_variance, residuals = variance / 4 + SIGMA**2, value - mode_means.mean(1)
    weights, gain = tuple((-(residuals**2) / (2 * data_variance)).softmax(0).tolist()), variance / 4 / data_variance
    pixel, block = (
        Mixture(weights, tuple((means + gain * residuals).tolist()), (math.sqrt(posterior_variance),) * 16).tabulate()
        for means, posterior_variance in (
            (mode_means[:, 0], variance * (1 - gain / 4)),
            (mode_means.mean(1), gain * SIGMA**2),
        )
    )
    physics, y = BlockAverage(), torch.full((1, 1, SIDE // 2, SIDE // 2), value)
    return Problem(physics, y, lambda x: max(pixel.measure_error(x), block.measure_error(physics.A(x))))


def sample_all(problem: Problem, calls: int) -> Iterator[tuple[str, Tensor]]:
    """Yield the name and one sample of each method; DPS has one for each of `DPS_WEIGHTS`."""
    physics, y, _ = problem
    noise = diffpost.White(SIGMA)
    yield "Ours", diffpost.sample_posterior(BIMODAL_PRIOR, y, noise, operator=physics, shape=SHAPE, calls=calls, seed=0)
    torch.manual_seed(0)
    yield "DDRM", DDRM(DENOISER, np.linspace(1, 1e-4, calls))(y, physics)
    yield "DiffPIR", DiffPIR(DENOISER, deepinv.optim.L2(), SIGMA, calls)(y, physics)
    for weight in DPS_WEIGHTS:
        yield "DPS", DPS(DENOISER, num_steps=calls, weight=weight, dtype=torch.float32)(y, physics).detach()


def main() -> None:
    problems = {
        f"{name}, y = {value}": make_problem(value)
        for name, make_problem in (("Mask", make_mask_problem), ("2 × 2 mean", make_average_problem))
        for value in (0.47, 0.6)
    }
    rows = []
    for name, problem in problems.items():
        for calls in CALL_COUNTS:
            errors = dict[str, float]()
            for method, x in sample_all(problem, calls):
                errors[method] = min(errors.get(method, math.inf), problem.measure_error(x))
            ours, *peers = errors.values()
            rows.append([name, calls, ours, *peers, ours / min(peers)])
            print(rows[-1], flush=True)
    publish_results(
        "operator_peers",
        f"Written by `python benchmarks/operator_peers.py`, with deepinv {deepinv.__version__}. Each of {SIDE} × "
        f"{SIDE} pixels is an even mixture of N(0.3, 0.05²) and N(0.6, 0.05²), with the exact denoiser, and the noise "
        f"is {SIGMA}. The error is the 1-Wasserstein distance to the exact distribution over its standard deviation: "
        "the larger of those of observed and missing pixels, or of pixels and block means. Exact samples have about "
        f"0.02. DDRM and DiffPIR have their default settings. DPS has the best weight of {DPS_WEIGHTS}, and its "
        "gradients are not counted. Our default is 200 calls.",
        format_table(["Problem", "Calls", "Ours", "DDRM", "DiffPIR", "DPS", "Ours over the best peer"], rows, 3),
    )


if __name__ == "__main__":
    main()
