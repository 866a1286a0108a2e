import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import commands
import nibabel
import numpy as np
import pytest
import torch
import yaml
from commands import diffpost as command
from commands import write_patients
from dicom_cases import phantom, write_series
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import diffpost
from diffpost.diffusion.noise import VolumeNoise
from diffpost.errors import InputError, OutputError, PriorError, SettingError, TrainingError
from diffpost.priors.storage import SHIPPED_DIRECTORY
from diffpost.training.ct_loss import CTDenoisingLoss
from diffpost.training.settings import PRESETS, Settings, make_settings
from diffpost.workflows.train import train_prior

SMALL = ["network.widths=[8,16]", "network.blocks=[1,1]", "network.fold=2", "data.size=32", "batch=4"]

# The command line, killed at its n-th flush to disk with half of that file written.
KILL_DURING_SAVE = """
import os, signal, sys
from diffpost.cli import main
remaining = int(sys.argv.pop(1))
def fsync(file):
    global remaining
    remaining -= 1
    if not remaining:
        os.ftruncate(file, os.fstat(file).st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)
os.fsync = fsync
main()
"""


@pytest.fixture
def patients(tmp_path):
    return write_patients(tmp_path / "data")


def are_tensors_equal(first, second):
    first, second = load_file(first), load_file(second)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def test_resume_after_sigkill_is_bitwise_identical(patients, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    interrupted, uninterrupted = tmp_path / "interrupted", tmp_path / "uninterrupted"
    arguments = ["train", str(patients), "--preset", "tiny", "--steps", "60", "--checkpoint-every", "10"]
    arguments += ["--set", "network.context_radius=1", "--set", "data.reslice=0.3", "--batch", "4", "-o"]
    command(*arguments, uninterrupted)

    # The record and two cache tables come first, then three files a checkpoint: this is the second checkpoint's last.
    killed = subprocess.run([sys.executable, "-c", KILL_DURING_SAVE, "9", *arguments, interrupted], capture_output=True)
    assert killed.returncode == -signal.SIGKILL
    assert (interrupted / ".checkpoint.safetensors.partial").exists()

    before = (interrupted / "checkpoint.safetensors").stat().st_mtime_ns
    process = subprocess.Popen(
        [sys.executable, "-m", "diffpost", *arguments, interrupted], stdout=subprocess.PIPE, text=True
    )
    while process.poll() is None and (interrupted / "checkpoint.safetensors").stat().st_mtime_ns == before:
        time.sleep(0.01)
    process.kill()
    assert "resuming from step 10\n" in process.communicate()[0]
    assert process.returncode == -signal.SIGKILL

    assert "resuming from step" in command(*arguments, interrupted).stdout
    assert are_tensors_equal(interrupted / "model.safetensors", uninterrupted / "model.safetensors")
    assert are_tensors_equal(interrupted / "checkpoint.safetensors", uninterrupted / "checkpoint.safetensors")


def test_tiny_preset_denoises_and_logs_to_tensorboard(patients, tmp_path):
    train_prior(patients, tmp_path / "run", make_settings("tiny"))
    clean = phantom(1, 48, 48, sigma=0)[0]
    noisy = diffpost.simulate(clean, diffpost.White(60), seed=0)
    assert (diffpost.denoise(noisy, diffpost.White(60), prior=tmp_path / "run").mean - clean).std() < 35

    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert len(events.Scalars("train/loss")) == 150
    assert events.Scalars("validation/psnr at 0.1")
    assert events.Images("samples")
    assert not (tmp_path / "run/.cache").exists()


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize(("preset", "sampler"), [("ddpm", "ddpm"), ("ncsn", "langevin"), ("sde", "sde"), ("ct", None)])
def test_each_preset_trains_in_half_precision_and_loads_with_its_schedule(
    patients, tmp_path, preset, sampler, precision
):
    flags = [*SMALL, "data.patch=none", "data.lesions=1", "data.holdout=0"]
    train_prior(patients, tmp_path / "run", make_settings(preset, flags=flags, steps=12, precision=precision))
    prior = diffpost.load_prior(tmp_path / "run", "cpu", getattr(torch, precision))
    assert prior.network.head.weight.abs().max() > 0
    assert type(prior.schedule).__name__ == {"ddpm": "BetaSchedule", "ncsn": "GeometricSchedule"}.get(
        preset, "NoneType"
    )
    for sigma in prior.sigma_range:
        x = sigma * torch.randn(2, 1, 32, 32)
        x[..., 8:12, 8:12] = 75  # Metal, at 30,000 HU
        assert prior(x, torch.full((2,), sigma)).isfinite().all()
    if sampler:
        assert diffpost.generate(prior, (1, 1, 32, 32), sampler=sampler, calls=5, seed=0).isfinite().all()
    else:
        with pytest.raises(PriorError, match=r"run was trained for sigma 0\.0025 to 1"):
            diffpost.generate(prior, (1, 1, 32, 32))


def test_non_finite_loss_keeps_checkpoint_and_removes_cache(patients, tmp_path, monkeypatch):
    run = tmp_path / "run"
    train_prior(patients, run, make_settings("tiny", steps=4))
    saved = {name: (run / name).read_bytes() for name in ("checkpoint.safetensors", "model.safetensors")}
    compute_losses = CTDenoisingLoss.compute_stack_losses
    monkeypatch.setattr(CTDenoisingLoss, "compute_stack_losses", lambda *given: compute_losses(*given) * torch.nan)
    with pytest.raises(TrainingError, match="not finite at step 5"):
        train_prior(patients, run, make_settings("tiny", steps=8, checkpoint_every=1))
    assert all((run / name).read_bytes() == content for name, content in saved.items())
    assert not (run / ".cache").exists()


def test_foreign_run_directory_is_refused_and_unchanged(patients, tmp_path):
    run = tmp_path / "run"
    train_prior(patients, run, make_settings("tiny", steps=2))
    weights = (run / "model.safetensors").read_bytes()
    with pytest.raises(OutputError, match="seed was 0, not 1"):
        train_prior(patients, run, make_settings("tiny", steps=2, seed=1))
    with pytest.raises(OutputError, match="another run"):
        train_prior(write_patients(tmp_path / "other", count=4), run, make_settings("tiny", steps=2))
    with pytest.raises(SettingError, match="already reached step 2"):
        train_prior(patients, run, make_settings("tiny", steps=1))
    with pytest.raises(OutputError, match="holds no training run"):
        train_prior(patients, patients, make_settings("tiny", steps=2))
    assert (run / "model.safetensors").read_bytes() == weights
    assert not (run / ".cache").exists()

    (run / "checkpoint.safetensors").write_bytes(weights[:100])
    with pytest.raises(TrainingError, match=r"checkpoint\.safetensors: cannot resume"):
        train_prior(patients, run, make_settings("tiny", steps=3))


def test_mixed_formats_and_sizes_are_split_by_patient(tmp_path, capsys):
    data = write_patients(tmp_path / "scans é", count=1)
    np.savez(data / "patient0__2.npz", hu=phantom(1, 20, 70))
    write_series(data / "a", phantom(2, 40, 40), PatientID="A")
    write_series(data / "b", phantom(1, 40, 40), PatientID="A")
    nibabel.save(nibabel.Nifti1Image(phantom(3, 40, 36).T, np.eye(4)), data / "c.nii.gz")
    train_prior(data, tmp_path / "run", make_settings("tiny", steps=2))
    assert "train: 6 slices of 2 patients\nvalidation: 3 slices of 1 patients" in capsys.readouterr().out
    with pytest.raises(InputError, match="in the training data too"):
        train_prior(data / "a", tmp_path / "leak", make_settings("tiny", steps=2), validation=data / "b")


def test_fine_tuning_inherits_weights_and_data_ranges(patients, tmp_path):
    train_prior(patients, tmp_path / "run", make_settings(init="ct", steps=1, batch=2), init="ct")
    start, tuned = (diffpost.load_prior(name, "cpu", torch.float32).network for name in ("ct", tmp_path / "run"))
    assert 0 < max((a - b).abs().max() for a, b in zip(start.parameters(), tuned.parameters(), strict=True)) < 0.01
    parent_config, config = (diffpost.load_prior(name).config for name in ("ct", tmp_path / "run"))
    assert config.training["seen"]["spacing"] == parent_config.training["seen"]["spacing"]
    assert config.training["seen"]["densest"] == parent_config.training["seen"]["densest"]
    with pytest.raises(SettingError, match="network settings differ"):
        train_prior(patients, tmp_path / "other", make_settings("tiny"), init="ct")


def test_fine_tuning_resumes_after_shipped_prior_changes(patients, tmp_path):
    train_prior(
        patients,
        directory := tmp_path / "run",
        make_settings(init="ct", steps=1, batch=2, data={"patch": 24}),
        init="ct",
    )
    record = json.loads((directory / "train.json").read_text())
    (directory / "train.json").write_text(json.dumps(record | {"init": "an earlier digest"}))
    assert "resuming from step 1" in commands.run("train", patients, "-o", directory, "--init", "ct", "--steps", 2)


def test_context_can_be_added_to_a_prior_without_it(patients, tmp_path):
    parent = Path(__file__).parents[1] / "fixtures/format-1"
    settings = make_settings(init=parent, flags=["network.context_radius=2"], steps=1, learning_rate=1e-9)
    train_prior(patients, tmp_path / "run", settings, init=parent)
    noisy, sigma = torch.randn(3, 1, 16, 16) / 10, torch.full((3,), 0.1)
    parent_prior, prior = (diffpost.load_prior(path, "cpu", torch.float32) for path in (parent, tmp_path / "run"))
    assert prior.context_radius == 2
    torch.testing.assert_close(prior(noisy, sigma, VolumeNoise(diffpost.White(0.1))), parent_prior(noisy, sigma))


def test_resume_is_refused_after_one_pixel_changes(patients, tmp_path):
    train_prior(patients, tmp_path / "run", make_settings("tiny", steps=1))
    for path in patients.iterdir():
        original = np.load(path)["hu"]
        changed = original.copy()
        changed[0, 20, 20] += 1
        np.savez(path, hu=changed)
        with pytest.raises(OutputError, match="data have changed"):
            train_prior(patients, tmp_path / "run", make_settings("tiny", steps=2))
        np.savez(path, hu=original)


def test_run_directory_that_a_process_cannot_see_is_refused(patients, tmp_path, monkeypatch):
    monkeypatch.setattr("diffpost.workflows.train.write_cache", lambda *arguments: None)
    with pytest.raises(OutputError, match="file system that all machines share"):
        train_prior(patients, tmp_path / "run", make_settings("tiny", steps=1))


@pytest.mark.parametrize("preset", [None, "ct"])
def test_format_1_run_of_the_ct_preset_keeps_its_settings(tmp_path, preset):
    recorded = make_settings("ct", sigma_max=0.625).model_dump(mode="json")
    recorded["network"] |= {"widths": [32, 64, 128], "blocks": [2, 3, 4]}
    del recorded["network"]["context_radius"], recorded["data"]["reslice"], recorded["data"]["max_noise"]
    (tmp_path / "train.json").write_text(json.dumps(recorded | {"scans": "0"}))
    settings = make_settings(preset, run=tmp_path)
    assert (settings.network.context_radius, settings.network.blocks, settings.sigma_max) == (0, (2, 3, 4), 0.625)


def test_prior_name_that_is_also_a_directory_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(SHIPPED_DIRECTORY / "ct", "ct")
    with pytest.raises(PriorError, match=r"ambiguous.*\./ct"):
        diffpost.load_prior("ct")
    assert not diffpost.load_prior("./ct").shipped
    assert diffpost.load_prior().shipped


def test_flags_override_settings_file_with_bom_and_crlf(tmp_path):
    file = tmp_path / "mes réglages.toml"
    file.write_bytes("\ufeffsteps = 7  # é\r\nbatch = 3\r\n[network]\r\nwidths = [8, 8]\r\n".encode())
    settings = make_settings("tiny", file, ["batch=5", "data.patch = 16"])
    assert (settings.steps, settings.batch, settings.network.widths, settings.data.patch) == (7, 5, (8, 8), 16)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stpes = 3", "unknown setting stpes; did you mean steps"),
        ("[netwrok]\nfold = 1", "did you mean network.fold"),
        ('steps = "many"', "steps: Input should be a valid integer"),
        ("learning_rate = nan", "learning_rate"),
        ("[network]\nwidths = [8]", "one entry each"),
        ("batch = 10_000_000", "batch: Input should be less than or equal to 65536"),
        ("[data]\npatch = 100_000", "data.patch"),
        ("steps = ", "line 1|end of document"),
    ],
)
def test_invalid_setting_is_named(tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(SettingError, match=message):
        make_settings("tiny", tmp_path / "s.toml")


def test_large_presets_divide_over_accelerate_processes():
    processes = yaml.safe_load((Path(__file__).parents[2] / "configs/8-gpus.yaml").read_text())["num_processes"]
    for settings in (make_settings(name) for name in PRESETS if name.endswith("512")):
        assert processes == 8
        assert settings.batch == processes * settings.micro_batch


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"diffpost_format": 99}, "newer"),
        ({"diffpost_format": None}, "not that of a diffpost prior"),
        ({"architecture": {"widths": [8], "blocks": [1]}}, "does not fit"),
        ({"sigma_range": "wide"}, "sigma_range"),
    ],
)
def test_foreign_damaged_or_newer_prior_is_refused(tmp_path, change, message):
    shipped = Path(diffpost.__file__).parent / "priors/ct"
    (tmp_path / "model.safetensors").write_bytes((shipped / "model.safetensors").read_bytes())
    (tmp_path / "config.json").write_text(json.dumps(json.loads((shipped / "config.json").read_text()) | change))
    with pytest.raises(PriorError, match=f"{tmp_path.name}.*{message}"):
        diffpost.load_prior(tmp_path)


def test_format_1_run_loads_and_resumes(patients, tmp_path, capsys):
    """The fixture was trained for two steps on `write_patients`. It must never be made anew."""
    run = shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1", tmp_path / "run")
    prior, saved = diffpost.load_prior(run, "cpu", torch.float32), load_file(run / "expected.safetensors")
    torch.testing.assert_close(list(prior.moments(saved["x"], torch.tensor([0.1]))), list(saved["moments"]))
    assert make_settings("tiny", steps=2, network={"widths": (4, 4)}) == Settings(**prior.config.training["settings"])
    train_prior(patients, run, Settings.model_validate(prior.config.training["settings"] | {"steps": 3}))
    assert "resuming from step 2" in capsys.readouterr().out
