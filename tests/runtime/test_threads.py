"""Concurrent slabs give the result of sequential ones."""

import threading

import numpy as np
import pytest
import torch
from commands import run as run_command
from dicom_cases import phantom, write_series

import diffpost
from diffpost import DenoiseOptions, White
from diffpost.errors import OutputError
from diffpost.inference.plan import make_inference_plan
from diffpost.inference.scheduling import count_workers
from diffpost.io.writer import SliceWriter
from diffpost.priors.storage import Prior
from diffpost.volume.arrays import from_array

HU = phantom(32, 48, 48, sigma=30)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def run_denoise(directory, prior):
    post = diffpost.denoise(HU, White(30), prior=prior)
    return np.stack([post.mean, post.std])


def run_denoise_command(directory, prior):
    write_series(directory / "in", HU)
    run_command("denoise", directory / "in", "-o", directory / "out", "--sigma", 30, "--device", "cpu")
    return diffpost.read(directory / "out/mean").hu


def run_calibrate(directory, prior):
    return diffpost.calibrate([HU, HU[::-1]], noise=White(30), risk=0.5, prior=prior, seed=0).factors


def run_evaluate(directory, prior):
    return [row.value for row in diffpost.evaluate(HU, noise=White(30), lesions=0, prior=prior, seed=0).rows]


@pytest.mark.parametrize("run", [run_denoise, run_denoise_command, run_calibrate, run_evaluate])
def test_result_is_independent_of_thread_count(run, threads, tmp_path, monkeypatch):
    prior, callers, moments, results = diffpost.load_prior(None, "cpu", torch.float32), set(), Prior.moments, []
    monkeypatch.setattr(Prior, "moments", lambda *given: callers.add(threading.get_ident()) or moments(*given))
    for count in (1, 4):
        threads(count)
        results.append(run(tmp_path / str(count), prior))
        assert torch.get_num_threads() == count
        assert (len(callers) > 1) == (count > 1)
    np.testing.assert_allclose(
        *results, rtol=1e-3, atol=1 if run is run_denoise_command else 0.01
    )  # DICOM rounds to whole HU


def test_user_callables_run_on_the_calling_thread(threads):
    threads(4)
    callers = set()

    def own(x, _):
        callers.add(threading.get_ident())
        return x

    diffpost.denoise(HU, White(30), prior=own)
    diffpost.evaluate(HU, noise=White(30), methods={"own": own}, lesions=0)
    assert callers == {threading.get_ident()}


def test_write_error_stops_workers_and_removes_output(threads, tmp_path, monkeypatch):
    def write(self, i, values, write=SliceWriter.write):
        if i == 5:
            raise OutputError("full")
        write(self, i, values)

    threads(4)
    write_series(tmp_path / "in", HU)
    monkeypatch.setattr(SliceWriter, "write", write)
    with pytest.raises(OutputError, match="full"):
        run_command("denoise", tmp_path / "in", "-o", tmp_path / "out", "--sigma", 30)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("ThreadPool")]
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
    assert torch.get_num_threads() == 4


@pytest.mark.parametrize(
    ("cores", "side", "slices", "workers"),
    [(1, 512, 300, 1), (2, 512, 300, 2), (2, 512, 3, 1), (12, 512, 300, 6), (64, 512, 300, 8), (64, 2048, 300, 1)],
)
def test_worker_count_respects_memory_budget(threads, cores, side, slices, workers):
    scan = from_array(phantom(1, side, side, sigma=30))
    plan = make_inference_plan(scan, DenoiseOptions(noise=White(30), device="cpu"))
    threads(cores)
    assert count_workers(plan, side**2, slices) == workers
    assert count_workers(plan.with_samples(1), side**2, slices) == 1
