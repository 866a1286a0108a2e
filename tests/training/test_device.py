"""Training steps on the meta device, where reading a value or mixing in a CPU tensor raises an error."""

import pytest
import torch
from accelerate import Accelerator
from dicom_cases import phantom

from diffpost.diffusion.noise import RandomStreams
from diffpost.networks.model import NetworkDenoiser
from diffpost.training import loop
from diffpost.training.cache import Cache, write_cache
from diffpost.training.dataset import PatchDataset
from diffpost.training.settings import make_settings
from diffpost.volume.arrays import from_array
from diffpost.workflows.train import make_objective

META = torch.device("meta")


class MetaStreams(RandomStreams):
    def __init__(self, seed, step, batch_size, rows, device):
        self.row_count = len(rows)

    def normal(self, like):
        return torch.empty_like(like)

    def uniform(self, count):
        return torch.empty(self.row_count, count, device=META)


@pytest.mark.parametrize("preset", ["ct", "ddpm"])
def test_gradient_stays_on_device_and_reads_no_value(preset, tmp_path, monkeypatch):
    flags = ["network.widths=[4,4]", "network.blocks=[1,1]", "data.size=none", "data.patch=16", "batch=3"]
    settings = make_settings(preset, flags=flags)
    write_cache([from_array(phantom(4, 32, 32), (2, 0.7, 0.7))], tmp_path, None)
    dataset = PatchDataset(Cache(tmp_path), settings.data, settings.network.context_radius)
    dataset.table = type(dataset.table)(*(column.to(META) for column in dataset.table))
    dataset.cumulative_weights, dataset.pixels = dataset.cumulative_weights.to(META), dataset.pixels.to(META)
    dataset.device = META
    state = loop.make_training_state(settings, torch.device("cpu"))
    model = NetworkDenoiser(settings.network, state.network.to(META))
    monkeypatch.setattr(loop, "BatchStreams", MetaStreams)
    monkeypatch.setattr(Accelerator, "device", META)

    loss = loop.accumulate_gradient(
        model, make_objective(settings, dataset), dataset, settings, Accelerator(cpu=True), state
    )
    assert loss.device == META
    assert all(weight.grad is not None for weight in state.network.parameters())
