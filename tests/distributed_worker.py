"""Run by `accelerate launch`: each process saves its gradient, its random draws, and its weights after a few steps."""

import os
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from diffpost.runtime.processes import start_accelerator
from diffpost.training.cache import Cache
from diffpost.training.dataset import PatchDataset
from diffpost.training.loop import iterate_training_steps, make_training_state
from diffpost.training.settings import make_settings
from diffpost.workflows.train import make_objective


def flatten_tensors(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def train_four_steps(cache, micro_batch):
    """Train with a batch of 19, which no process count divides."""
    settings = make_settings(
        "tiny",
        network={"context_radius": 1},
        steps=4,
        batch=19,
        micro_batch=micro_batch,
        precision="float32",
        clip=1e9,
        checkpoint_every=1,
    )
    accelerator = start_accelerator()
    dataset = PatchDataset(Cache(cache), settings.data, 1, accelerator.device)
    state, objective, draws = make_training_state(settings, accelerator.device), make_objective(settings, dataset), []
    noise = torch.Generator().manual_seed(0)
    with torch.no_grad():  # A new network has zeros that would hide most of the gradient
        for weight in state.network.parameters():
            weight += 0.02 * torch.randn(weight.shape, generator=noise).to(weight)

    sample_batch = dataset.sample_batch

    def record_draws(streams):
        draws.append(streams.uniform(1)[:, 0].cpu())
        return sample_batch(streams)

    dataset.sample_batch = record_draws
    steps = iterate_training_steps(state, objective, dataset, settings, accelerator)
    next(steps)
    gradient = flatten_tensors(weight.grad for weight in state.network.parameters())
    list(steps)
    weights, average = flatten_tensors(state.network.parameters()), flatten_tensors(state.average.parameters())
    return accelerator, {"gradient": gradient, "weights": weights, "average": average, "draws": torch.cat(draws)}


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    accelerator, results = train_four_steps(directory, micro_batch=2)
    assert accelerator.num_processes == int(sys.argv[2])
    save_file(results, directory / f"rank-{accelerator.process_index}.safetensors")
    accelerator.wait_for_everyone()
    os._exit(0)
