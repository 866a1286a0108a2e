"""Several processes give what one gives. DIFFPOST_PROCESSES sets how many: 2 unless given."""

import json
import os

import distributed_worker
import numpy as np
import pydicom
import torch
from commands import launch, write_patients
from dicom_cases import phantom, write_series
from report_pages import list_slice_indices
from safetensors.torch import load_file

import diffpost
from diffpost.io.files import read_scans
from diffpost.training.cache import write_cache
from diffpost.training.settings import make_settings
from diffpost.workflows.train import train_prior

PROCESSES = int(os.environ.get("DIFFPOST_PROCESSES", 2))


def test_ranks_share_one_gradient_and_one_average_but_no_noise(tmp_path):
    write_cache(read_scans(write_patients(tmp_path / "data")), tmp_path, None)
    launch(PROCESSES, distributed_worker.__file__, tmp_path, PROCESSES)
    ranks = [load_file(tmp_path / f"rank-{rank}.safetensors") for rank in range(PROCESSES)]
    _, alone = distributed_worker.train_four_steps(tmp_path, micro_batch=64)

    assert (ranks[0]["gradient"] - alone["gradient"].cpu()).norm() < 1e-4 * alone["gradient"].norm()
    for name in ("gradient", "weights", "average"):
        assert all(torch.equal(rank[name], ranks[0][name]) for rank in ranks)
    assert not torch.equal(ranks[0]["weights"], ranks[0]["average"])
    assert torch.cosine_similarity(ranks[0]["average"], alone["average"].cpu(), 0) > 0.9999
    draws = torch.cat([rank["draws"] for rank in ranks]).tolist()
    assert len(set(draws)) == 4 * 19
    assert sorted(draws) == sorted(alone["draws"].tolist())


def test_the_train_command_runs_under_accelerate_and_one_process_can_go_on(tmp_path):
    data, run = write_patients(tmp_path / "data"), tmp_path / "run"
    result = launch(PROCESSES, "-m", "diffpost", "train", data, "-o", run, "--preset", "tiny", "--steps", 6)
    assert result.stdout.count(f"world size {PROCESSES}") == 1
    train_prior(data, run, make_settings("tiny", steps=8))
    assert diffpost.load_prior(run).config.training["step"] == 8


def test_processes_share_a_series_and_give_the_same_result(tmp_path):
    series, out = write_series(tmp_path / "in", phantom(5, 64, 64, sigma=30)), tmp_path / "out"
    launch(PROCESSES, "-m", "diffpost", "denoise", series, "-o", out, "--samples", 2)
    record = json.loads((out / "run.json").read_text())
    alone = diffpost.denoise(diffpost.read(series), samples=2, seed=record["seed"], device="cpu")

    assert record["processes"] == PROCESSES
    for name, expected in {"mean": alone.mean, "sample-00": alone.samples[0], "sample-01": alone.samples[1]}.items():
        np.testing.assert_allclose(diffpost.read(out / name).hu, expected, atol=0.51)
    assert len({pydicom.dcmread(file).SeriesInstanceUID for file in (out / "std").iterdir()}) == 1
    assert list_slice_indices((out / "report.html").read_text(encoding="utf-8")) == [0, 1, 2, 3, 4]
