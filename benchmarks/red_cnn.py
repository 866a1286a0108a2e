"""RED-CNN, trained on the shipped prior's data for as long as it was, on the quarter-dose scans of low_dose.py."""

import itertools
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import typer
from cases import Case, cache_on_disk, make_quarter_dose_case
from common import format_table, load_validation_slices, publish_results
from torch import Tensor, nn

import diffpost
from diffpost.diffusion.denoisers import Denoiser, Moments, predict_mean
from diffpost.diffusion.losses.denoising import DenoisingLoss, compute_image_losses
from diffpost.diffusion.noise import GaussianNoise
from diffpost.evaluation.metrics import compute_psnr
from diffpost.io.files import read_scans
from diffpost.runtime.devices import select_compute_dtype
from diffpost.training.cache import Cache, write_cache
from diffpost.training.dataset import PatchDataset
from diffpost.training.noise import add_shaped_noise, sample_noise_shape
from diffpost.training.optimiser import compute_rate_factor
from diffpost.training.settings import make_settings
from diffpost.training.streams import BatchStreams
from diffpost.volume.units import to_hu, to_model_units

BATCH, RATE = 8, 4e-4
CPU = torch.device("cpu")


class RedCNN(nn.Module, Denoiser):
    """Chen et al. (2017): five 5 x 5 convolutions of 96 channels, five transposed ones, and three shortcuts.

    Our values can be negative, so its last ReLU is left out. Its last layer starts at zero, which speeds it up.
    """

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(nn.Conv2d(96 if i else 1, 96, 5) for i in range(5))
        self.up = nn.ModuleList(nn.ConvTranspose2d(96, 96 if i < 4 else 1, 5) for i in range(5))
        for weight in self.up[-1].parameters():
            nn.init.zeros_(weight)
        self.to(memory_format=torch.channels_last)

    __call__ = Denoiser.__call__

    def moments(self, x: Tensor, sigma: Tensor, noise: GaussianNoise | None = None) -> Moments:
        with torch.autocast("cpu", select_compute_dtype(CPU), enabled=select_compute_dtype(CPU) != torch.float32):
            seen = [x - 0.5]
            for layer in self.down:
                seen.append(layer(seen[-1]).relu())
            h = self.up[1]((self.up[0](seen[5]) + seen[4]).relu()).relu()
            h = self.up[3]((self.up[2](h) + seen[2]).relu()).relu()
            return Moments(x + self.up[4](h))


@cache_on_disk
def train_red_cnn(scans: Path, minutes: float) -> tuple[dict[str, Tensor], int]:
    """The weights and the number of steps. The rate follows our schedule, over processor time."""
    torch.manual_seed(0)
    network, loss = RedCNN(), DenoisingLoss((0.025, 0.2))
    optimiser, settings = torch.optim.Adam(network.parameters()), make_settings("ct", data={"patch": 55}).data
    with tempfile.TemporaryDirectory() as directory:
        write_cache(read_scans(scans), Path(directory), settings.size)
        dataset, start_time = PatchDataset(Cache(Path(directory)), settings), time.process_time()
        for step in itertools.count():
            if (elapsed := time.process_time() - start_time) >= 60 * minutes:
                break
            optimiser.param_groups[0]["lr"] = RATE * compute_rate_factor(int(elapsed), round(60 * minutes))
            streams = BatchStreams(0, step, BATCH, range(BATCH))
            clean, sigma = dataset.sample_batch(streams).stacks, loss.sample_sigmas(streams)
            noisy = add_shaped_noise(clean, sigma[:, None], sample_noise_shape(clean, streams), streams)
            optimiser.zero_grad()
            error = compute_image_losses(network.moments(noisy, sigma), clean, sigma).mean()
            error.backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1)
            optimiser.step()
            if step % 100 == 0:
                print(f"{elapsed / 60:.1f} min, step {step}, loss {error.item():.3f}", flush=True)
    return network.state_dict(), step


@torch.no_grad()
def measure_case(network: RedCNN, case: Case) -> list[float]:
    peer = to_hu(predict_mean(network, to_model_units(torch.from_numpy(case.noisy))[None, None], 0.0))[0, 0].numpy()
    ours = (diffpost.denoise(case.noisy, spacing=case.ct_slice.spacing, dose_factor=f).mean for f in (None, 4))
    return [
        compute_psnr(image, case.ct_slice.hu) for image in (np.where(case.ct_slice.padding, case.noisy, peer), *ours)
    ]


def main(data: Path, minutes: float = 135) -> None:
    """DATA holds ct/train and ct/val. RED-CNN gets MINUTES of processor time, on one core."""
    torch.set_num_threads(1)
    network, (weights, steps) = RedCNN(), train_red_cnn(data / "ct/train", minutes)
    network.load_state_dict(weights)
    scores = np.array(
        [measure_case(network, make_quarter_dose_case(s, i)) for i, s in enumerate(load_validation_slices(data))]
    )
    rows = [["RED-CNN", scores[:, 0].mean(), ""]] + [
        [name, ours.mean(), 100 * np.mean(ours > scores[:, 0])]
        for name, ours in zip(("Ours, blind", "Ours, blind, F = 4"), scores.T[1:], strict=True)
    ]
    publish_results(
        "red_cnn",
        f"The same {len(scores)} slices. RED-CNN had {minutes:g} minutes on one core: {steps:,} steps of Adam, on "
        f"{BATCH} patches of 55 × 55 from ct/train, with our augmentation and our training noise at 10 to 80 HU.",
        format_table(["Method", "PSNR (dB)", "Slices won from RED-CNN (%)"], rows),
    )


if __name__ == "__main__":
    typer.run(main)
