"""diffusers' models under `activate()`, at a tiny size, against the same models in float64 on stock SDPA."""

import copy
from importlib.util import find_spec

import pytest
import torch
from support import SIMULATED, counted, long_if_simulated, on_device

pytestmark = pytest.mark.skipif(not find_spec("diffusers"), reason="diffusers is not installed")


def unet(diffusers):
    model = diffusers.UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        block_out_channels=(32,),
        layers_per_block=1,
        cross_attention_dim=16,
        attention_head_dim=2,
    )
    text = {"encoder_hidden_states": torch.randn(2, 7, 16), "encoder_attention_mask": torch.ones(2, 7).tril(3)}
    return model, {"sample": torch.randn(2, 4, 6, 6), "timestep": torch.tensor([3.0, 500.0])} | text


def flux(diffusers):
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 4, 8),
    )
    text = {"encoder_hidden_states": torch.randn(2, 7, 16), "pooled_projections": torch.randn(2, 8)}
    places = {"img_ids": torch.randint(6, (36, 3)).float(), "txt_ids": torch.zeros(7, 3)}
    return model, {"hidden_states": torch.randn(2, 36, 4), "timestep": torch.tensor([0.1, 0.7])} | text | places


def vae(diffusers):
    """As in Stable Diffusion, its one head has size 512, which is too wide for our backward."""
    model = diffusers.AutoencoderKL(block_out_channels=(512,), layers_per_block=0).requires_grad_(False)
    return model, {"sample": torch.randn(1, 3, 5, 5)}


def convolve_on_the_cpu(x, weight, bias, *options):
    return torch.conv2d(x.cpu(), weight.cpu(), bias.cpu(), *options).to(x.device)


def results_of(model, inputs):
    out = model(**inputs).sample
    learned = [weight for name, weight in model.named_parameters() if weight.requires_grad and ".to_k.weight" in name]
    return [
        each.cpu().double() for each in (out, *(torch.autograd.grad(out.square().sum(), learned) if learned else ()))
    ]


@pytest.mark.parametrize(("make", "calls"), [long_if_simulated(*case) for case in ((unet, 8), (flux, 2), (vae, 2))])
def test_results_and_gradients(device, make, calls, monkeypatch):
    import diffusers

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if SIMULATED:  # the simulated device has no convolution
        monkeypatch.setattr(torch.nn.functional, "conv2d", convolve_on_the_cpu)
    model, inputs = make(diffusers)
    expected = results_of(copy.deepcopy(model).double(), {name: given.double() for name, given in inputs.items()})
    with counted() as counts:
        results = results_of(model.to(device), on_device(inputs, device))
    assert (counts.served, counts.fallbacks) == (calls, {})
    for result, exact in zip(results, expected, strict=True):
        torch.testing.assert_close(result, exact, rtol=0, atol=1e-4 * exact.abs().max().item())
