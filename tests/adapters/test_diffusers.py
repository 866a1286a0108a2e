"""Against diffusers: its scheduler as the oracle for `ddpm`, and a published network as a prior."""

import diffusers
import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from matplotlib import cbook
from PIL import Image
from torch.testing import assert_close

from diffpost.adapters import from_diffusers, to_deepinv
from diffpost.diffusion.noise import Purpose, RandomStreams, White
from diffpost.diffusion.samplers.ddpm import take_ddpm_step
from diffpost.diffusion.sampling import generate, sample_posterior
from diffpost.diffusion.schedules import BetaSchedule
from diffpost.errors import PriorError

CIFAR = "google/ddpm-cifar10-32"
VARIANCES = [("beta", "fixed_large"), ("posterior", "fixed_small")]


@pytest.fixture(scope="module")
def pipeline():
    try:
        hf_hub_download(CIFAR, "model_index.json")
    except OSError:
        pytest.skip(f"{CIFAR} cannot be downloaded")
    return diffusers.DDPMPipeline.from_pretrained(CIFAR, use_safetensors=True)


@pytest.fixture(scope="module")
def cifar(pipeline):
    return from_diffusers(CIFAR)


def make_tiny_pipeline(scheduler_class=diffusers.DDPMScheduler, unet_options=None, **scheduler):
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    unet = diffusers.UNet2DModel(
        8, 1, 1, block_out_channels=[8, 8], norm_num_groups=2, layers_per_block=1, **blocks | (unet_options or {})
    )
    return diffusers.DDPMPipeline(unet.eval(), scheduler_class(**scheduler))


@torch.no_grad()
def sample_with_diffusers(pipeline, shape, steps, variance_type):
    """Diffusers' own loop, on the levels and with the noise that `generate` uses at seed 0."""
    scheduler = diffusers.DDPMScheduler.from_config(
        pipeline.scheduler.config, variance_type=variance_type, clip_sample=False
    )
    scheduler.set_timesteps(timesteps=np.linspace(len(scheduler) - 1, 0, steps).round().astype(int).tolist())
    (generator,) = RandomStreams(0, Purpose.GENERATION, [(0,)]).generators
    x = torch.randn(shape, generator=generator)
    for t in scheduler.timesteps:
        x = scheduler.step(pipeline.unet(x, t).sample, t, x, generator).prev_sample
    return x


@pytest.mark.parametrize(("variance", "variance_type"), VARIANCES)
@torch.no_grad()
def test_ddpm_step_matches_diffusers(pipeline, variance, variance_type):
    scheduler = diffusers.DDPMScheduler.from_config(
        pipeline.scheduler.config, variance_type=variance_type, clip_sample=False
    )
    scheduler.alphas_cumprod = scheduler.alphas.double().cumprod(0)  # In float32, its 1 − ᾱ has three digits at t = 1
    alpha_bars, steps = [1.0, *BetaSchedule().alpha_bars().tolist()], torch.tensor([999, 500, 30, 1, 0])
    x, z = (torch.randn(n, 3, 32, 32, generator=torch.Generator().manual_seed(n)) for n in (5, 1))
    for t, x_t, epsilon in zip(steps, x[:, None], pipeline.unet(x, steps).sample[:, None], strict=True):
        expected = scheduler.step(epsilon, t, x_t, torch.Generator().manual_seed(1)).prev_sample
        actual = take_ddpm_step(x_t, epsilon, z, alpha_bars[t + 1], alpha_bars[t], variance)
        assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("variance", "variance_type"), VARIANCES)
def test_ddpm_sample_matches_diffusers(pipeline, cifar, variance, variance_type):
    x = generate(cifar, (1, 3, 32, 32), sampler="ddpm", calls=10, variance=variance, seed=0)
    assert_close(2 * x - 1, sample_with_diffusers(pipeline, x.shape, 10, variance_type), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("mode", "size"), [("RGB", (32, 32)), ("L", (37, 45))])
def test_a_published_network_denoises_by_posterior_sampling(cifar, mode, size):
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        pixels = np.atleast_3d(Image.open(file).convert(mode).resize(size))
    clean, noise = torch.tensor(pixels).permute(2, 0, 1)[None] / 255, White(0.1)
    y = noise.corrupt(clean, RandomStreams(1, Purpose.SIMULATION, [(0,)]))
    x = sample_posterior(cifar, y, noise, seed=0)
    gain, residual = 20 * ((y - clean).norm() / (x - clean).norm()).log10(), y - x
    lag = (residual[..., 1:] * residual[..., :-1]).mean() / residual.square().mean()
    assert gain > (4 if mode == "RGB" else 3)
    assert residual.std() == pytest.approx(0.1, rel=0.1)
    assert abs(residual.mean()) < 0.01
    assert abs(lag) < 0.1


@pytest.mark.parametrize("prediction_type", ["sample", "v_prediction"])
def test_local_pipeline_with_cosine_schedule(tmp_path, prediction_type):
    pipeline = make_tiny_pipeline(
        num_train_timesteps=50, beta_schedule="squaredcos_cap_v2", prediction_type=prediction_type
    )
    pipeline.save_pretrained(tmp_path)
    x = generate(from_diffusers(tmp_path), (1, 1, 8, 8), sampler="ddpm", seed=0)
    assert_close(2 * x - 1, sample_with_diffusers(pipeline, x.shape, 50, "fixed_large"), atol=1e-3, rtol=0)


@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction"])
@torch.no_grad()
def test_continuous_timesteps_match_the_euler_scheduler(tmp_path, prediction_type):
    pipeline = make_tiny_pipeline(
        diffusers.EulerDiscreteScheduler, timestep_type="continuous", prediction_type=prediction_type
    )
    pipeline.save_pretrained(tmp_path)
    scheduler, x = pipeline.scheduler, torch.linspace(-1, 1, 64).view(1, 1, 8, 8)
    scheduler.set_timesteps(10)  # Integer steps, so that no interpolation rule is involved
    prior = from_diffusers(tmp_path)
    for t, sigma in zip(scheduler.timesteps[:-1], scheduler.sigmas[:-2], strict=True):
        output = pipeline.unet(scheduler.scale_model_input(x, t), t).sample
        expected = scheduler.step(output, t, x).pred_original_sample
        sigma = (sigma / 2).clamp(max=prior.sigma_range[1])
        assert_close(2 * prior((x + 1) / 2, sigma[None]) - 1, expected, atol=2e-4 * (1 + float(sigma)), rtol=0)


def test_learned_time_embedding_matches_diffusers(tmp_path):
    unet_options = {"time_embedding_type": "learned", "num_train_timesteps": 20}
    pipeline = make_tiny_pipeline(unet_options=unet_options, num_train_timesteps=20)
    pipeline.save_pretrained(tmp_path)
    prior = from_diffusers(tmp_path)
    x = generate(prior, (1, 1, 8, 8), sampler="ddpm", seed=0)
    assert_close(2 * x - 1, sample_with_diffusers(pipeline, x.shape, 20, "fixed_large"), atol=1e-3, rtol=0)
    assert sample_posterior(prior, x, White(0.1), seed=0).shape == x.shape  # Between the trained steps


@pytest.mark.parametrize(
    ("scheduler_class", "options"),
    [(diffusers.RePaintScheduler, {}), (diffusers.DDIMScheduler, {"rescale_betas_zero_snr": True})],
)
@torch.no_grad()
def test_other_schedulers_predict_noise(tmp_path, scheduler_class, options):
    pipeline = make_tiny_pipeline(scheduler_class, **options)
    pipeline.save_pretrained(tmp_path)
    x, alpha_bar = torch.linspace(-1, 1, 64).view(1, 1, 8, 8), pipeline.scheduler.alphas_cumprod[100]
    sigma = (1 / alpha_bar - 1).sqrt()
    expected = x - sigma * pipeline.unet(alpha_bar.sqrt() * x, 100).sample
    assert_close(2 * from_diffusers(tmp_path)((x + 1) / 2, sigma[None] / 2) - 1, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"unet_options": {"time_embedding_type": "fourier"}}, "fourier"),
        ({"unet_options": {"time_embedding_type": "learned", "num_train_timesteps": 20}}, "embeds 20 steps"),
        ({"unet_options": {"num_class_embeds": 3}}, "class label"),
        ({"scheduler_class": diffusers.ScoreSdeVeScheduler}, "has no betas"),
        ({"prediction_type": "flow_prediction"}, "prediction_type"),
    ],
)
def test_unsupported_pipelines_are_rejected(tmp_path, options, message):
    make_tiny_pipeline(**options).save_pretrained(tmp_path)
    with pytest.raises(PriorError, match=message):
        from_diffusers(tmp_path)


def test_to_deepinv_moves_the_unet(tmp_path):
    make_tiny_pipeline().save_pretrained(tmp_path)
    prior = from_diffusers(tmp_path)
    to_deepinv(prior).to("meta")
    assert prior.model.unet.device.type == "meta"


def test_pickled_weights_and_other_directories_are_rejected(tmp_path):
    with pytest.raises(PriorError, match="cannot load"):
        from_diffusers(tmp_path)
    make_tiny_pipeline().save_pretrained(tmp_path, safe_serialization=False)
    with pytest.raises(PriorError, match="safetensors"):
        from_diffusers(tmp_path)
    (tmp_path / "model_index.json").write_text('{"unet": [], "scheduler": [], "vae": []}')
    with pytest.raises(PriorError, match="not an unconditional DDPM"):
        from_diffusers(tmp_path)
