"""Real steps of every training preset: its weight count, its step time and its memory."""

import tempfile
import time
from pathlib import Path

import torch
import typer
from common import format_table, publish_results

from diffpost.io.files import read_scans
from diffpost.runtime.processes import start_accelerator
from diffpost.training.cache import Cache, write_cache
from diffpost.training.dataset import PatchDataset
from diffpost.training.loop import iterate_training_steps, make_training_state
from diffpost.training.settings import PRESETS, make_settings
from diffpost.workflows.train import make_objective

MAX_CPU_PIXELS = 1 << 18  # Per step; a CPU measures a larger preset on part of its batch


def measure_preset(preset: str, data: Path, directory: Path) -> list[object]:
    """Return the table row of `preset`, from one step after a first one that records the saved tensors."""
    full, accelerator = make_settings(preset), start_accelerator()
    batch_size = pass_size = min(full.batch, full.micro_batch)
    if accelerator.device.type == "cpu":
        batch_size = min(pass_size, MAX_CPU_PIXELS // (full.data.patch or full.data.size) ** 2)
    settings = make_settings(preset, steps=2, batch=batch_size, checkpoint_every=1)
    write_cache(read_scans(data / "volumes/calib"), directory, settings.data.size)
    dataset = PatchDataset(Cache(directory), settings.data, settings.network.context_radius, accelerator.device)
    state, saved_bytes = make_training_state(settings, accelerator.device), {}
    groups = iterate_training_steps(state, make_objective(settings, dataset), dataset, settings, accelerator)

    def record_storage(tensor: torch.Tensor) -> torch.Tensor:
        saved_bytes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        next(groups)
    start_time = time.process_time()
    next(groups)
    seconds = time.process_time() - start_time
    weight_count = sum(weight.numel() for weight in state.network.parameters())
    image_bytes = sum(saved_bytes.values()) / batch_size
    gigabytes = (24 * weight_count + 1.5 * image_bytes * pass_size) / 1e9 + 1
    return [f"`{preset}`", weight_count / 1e6, batch_size, seconds, f"{image_bytes / 1e6:.0f}", f"{gigabytes:.1f}"]


def main(data: Path) -> None:
    """DATA holds volumes/calib."""
    with tempfile.TemporaryDirectory() as directory:
        rows = [measure_preset(preset, data, Path(directory, preset)) for preset in PRESETS]
    header = ["Preset", "M weights", "Images", "CPU s per step", "Saved per image (MB)", "GB per GPU, estimated"]
    publish_results(
        "presets",
        "Steps are real, with the given number of images. The tensors saved for the backward pass are measured in the "
        "same run, in float32 on a CPU without bfloat16. "
        "GPU memory is **estimated**: 24 bytes per weight (weights, gradients and their exchange buffer, "
        "optimiser, average), 1.5 times the saved tensors of one pass, and 1 GB for CUDA itself.",
        format_table(header, rows),
    )


if __name__ == "__main__":
    typer.run(main)
