"""Designs of the prior, each trained from scratch for the same short time."""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import typer
from common import format_table, load_validation_slices, publish_results

import diffpost
from diffpost.ct.denoiser_input import prepare_denoiser_input
from diffpost.diffusion.denoisers import Denoiser, predict_mean
from diffpost.evaluation.metrics import compute_psnr
from diffpost.io.files import read_scans
from diffpost.networks.model import NetworkDenoiser
from diffpost.runtime.devices import select_compute_dtype
from diffpost.runtime.processes import start_accelerator
from diffpost.training.cache import Cache, write_cache
from diffpost.training.ct_loss import CTDenoisingLoss
from diffpost.training.dataset import PatchDataset
from diffpost.training.loop import iterate_training_steps, make_training_state
from diffpost.training.settings import Settings, make_settings, merge_settings
from diffpost.volume.arrays import from_array
from diffpost.volume.units import to_hu

SHORT = {
    "network": {"widths": (32, 64, 128), "blocks": (2, 3, 4), "context_radius": 0},
    "data": {"patch": 48},
    "sigma_max": 0.625,
    "batch": 16,
    "learning_rate": 2e-3,
    "weight_decay": 0.25,
}
DESIGNS = {
    "Baseline": {},
    "Blind to the noise": {"network": {"sees": "nothing"}},
    "Wide and shallow": {"network": {"widths": (48, 96, 192), "blocks": (1, 1, 2)}},
    "Loss weighted by σ alone": {"network": {"variance": False}},
    "No augmentation": {"data": {"flips": False, "quarter_turns": False, "warp": 0, "contrast": 0, "lesions": 0}},
    "Quieter references, shrunk to 384²": {"data": {"size": 384}},
}
CPU = torch.device("cpu")


def train_design(settings: Settings, dataset: PatchDataset, steps: int) -> Denoiser:
    settings, accelerator = settings.model_copy(update={"steps": steps}), start_accelerator()
    state, loss = make_training_state(settings, CPU), CTDenoisingLoss((settings.sigma_min, settings.sigma_max))
    for _ in iterate_training_steps(state, loss, dataset, settings, accelerator):
        pass
    return NetworkDenoiser(settings.network, state.average, select_compute_dtype(CPU))


def main(data: Path, seconds: float = 120) -> None:
    """DATA holds ct/train and ct/calib. Each design gets about SECONDS of processor time."""
    clean = np.stack([ct_slice.hu[128:384, 96:416] for ct_slice in load_validation_slices(data, 1, "calib")])
    noises, rows = [diffpost.White(40), diffpost.White(160), diffpost.CTNoise(25)], []
    for name, changes in DESIGNS.items():
        settings = make_settings("ct", **merge_settings(SHORT, changes))
        with tempfile.TemporaryDirectory() as directory:
            write_cache(read_scans(data / "ct/train"), Path(directory), settings.data.size)
            dataset = PatchDataset(Cache(Path(directory)), settings.data)
            train = partial(train_design, settings, dataset)
            train(2)
            start_time = time.process_time()
            train(20)
            steps, start_time = round(20 * seconds / (time.process_time() - start_time)), time.process_time()
            denoiser = train(steps)
        rows.append([name, steps, round(time.process_time() - start_time)])
        for noise in noises:
            mean = compute_means(denoiser, diffpost.simulate(clean, noise, seed=0), noise)
            rows[-1].append(float(np.mean([compute_psnr(*pair) for pair in zip(mean, clean, strict=True)])))
        print(rows[-1], flush=True)
    publish_results(
        "designs",
        "Each is a single-slice U-Net trained from scratch on ct/train, on the same white and CT-like noise, "
        "with one seed. PSNR in dB "
        f"is on the middle 256 × 320 pixels of {len(clean)} slices of ct/calib.",
        format_table(["Design", "Steps", "CPU seconds", "White, 40 HU", "White, 160 HU", "CT noise, 25 HU"], rows),
    )


@torch.no_grad()
def compute_means(denoiser: Denoiser, noisy: np.ndarray, noise: diffpost.White | diffpost.CTNoise) -> list[np.ndarray]:
    """Return the means from one call per slice; `denoise` would sample for a design that predicts no variance."""
    scan = from_array(noisy)
    problems = (prepare_denoiser_input(scan.slice(i), noise, i, CPU) for i in range(len(scan)))
    means = (
        predict_mean(denoiser, y, slice_noise.sigma, slice_noise if denoiser.takes_correlated else None)
        for y, slice_noise in problems
    )
    return [to_hu(mean)[0, 0].numpy() for mean in means]


if __name__ == "__main__":
    typer.run(main)
