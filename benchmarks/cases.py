"""The noisy scans that the benchmarks share, and BM3D's estimates of them.

BM3D takes seconds a slice, so its images are kept in out/cache. Delete that directory to compute them again.
"""

import math
from pathlib import Path
from typing import NamedTuple

import bm3d
import numpy as np
import torch
from common import Array
from joblib import Memory

import diffpost
from diffpost.ct.physics import Kernel, simulate_counting_noise
from diffpost.diffusion.noise import FREQUENCIES, interpolate_radially
from diffpost.volume.scan import Slice

np.trapz = np.trapezoid  # bm3d needs the old name for coloured noise
cache_on_disk = Memory(Path(__file__).parent.parent / "out" / "cache", verbose=0).cache
BEST_SCALE = 1.1  # Of the level, for BM3D on CT noise; low_dose.py checks it
KERNELS: dict[str, Kernel] = {"Hann": lambda f: (math.pi * f).cos() ** 2, "Shepp–Logan": lambda f: f.sinc()}


class Case(NamedTuple):
    """A slice with noise added, and what that noise was."""

    ct_slice: Slice
    noisy: Array
    noise: diffpost.White | diffpost.CTNoise
    kind: str


def make_white_case(ct_slice: Slice, sigma: int, index: int) -> Case:
    added = np.random.default_rng([sigma, index]).normal(0, sigma, ct_slice.hu.shape).astype(np.float32)
    return Case(ct_slice, ct_slice.hu + added, diffpost.White(sigma), f"White, {sigma} HU")


def compute_kernel_spectrum(kernel: Kernel) -> tuple[float, ...]:
    """Of the scanner's noise: the ramp, the kernel and linear interpolation, with the alias of the last."""
    f, folded = FREQUENCIES, FREQUENCIES.minimum(1 - FREQUENCIES)
    return tuple(((folded * kernel(folded) * f.sinc() ** 2) ** 2 / f.clamp(min=1e-6) + 1e-5).tolist())


@cache_on_disk
def _simulate_scanner_noise(hu: Array, spacing: float, kernel: str, seed: int) -> Array:
    return simulate_counting_noise(torch.from_numpy(hu), spacing, 2e5, kernel=KERNELS[kernel], seed=seed).numpy()


@cache_on_disk
def estimate_own_noise(hu: Array, spacing: tuple[float, float]) -> float:
    return diffpost.estimate_noise(hu, spacing).sigma


def make_quarter_dose_case(ct_slice: Slice, index: int) -> Case:
    """Noise from the projection-domain scanner, √3 times the slice's own. The kernels take turns."""
    clean, kernel = ct_slice.hu, list(KERNELS)[index % len(KERNELS)]
    sigma, added = (
        math.sqrt(3) * estimate_own_noise(clean, ct_slice.spacing),
        _simulate_scanner_noise(clean, ct_slice.spacing[0], kernel, index),
    )
    added = added * np.float32(sigma / added[(clean > -200) & (clean < 300)].std())
    noise = diffpost.CTNoise(sigma, compute_kernel_spectrum(KERNELS[kernel]), unevenness=1, streaks=1)
    return Case(ct_slice, np.where(ct_slice.padding, clean, clean + added), noise, kernel)


def run_bm3d(noisy: Array, sigma: float, spectrum: tuple[float, ...] | None = None) -> Array:
    """BM3D's estimate in HU, on as many threads as torch has."""
    power, profile = sigma / 400, bm3d.BM3DProfile()
    profile.num_threads = torch.get_num_threads()
    if spectrum is not None:
        half = interpolate_radially(torch.tensor(spectrum), *noisy.shape).numpy()
        whole = np.concatenate([half, half[:, -2:0:-1]], 1)
        power = whole * (noisy.size * power**2 / whole.mean())
    return (400 * bm3d.bm3d((noisy + 160) / 400, power, profile) - 160).astype(np.float32)


_run_cached_bm3d = cache_on_disk(run_bm3d)


def get_bm3d_estimate(case: Case, scale: float | None = None) -> Array:
    """BM3D's estimate, given the true spectrum and `scale` times the true level; its best unless given."""
    spectrum = getattr(case.noise, "spectrum", None)
    return _run_cached_bm3d(case.noisy, (scale or (BEST_SCALE if spectrum else 1.0)) * case.noise.sigma, spectrum)
