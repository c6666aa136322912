"""The simulated mps device serves ordinary PyTorch code, and refuses what a Mac refuses."""

import os
import subprocess
import sys

import pytest
import torch

if not os.environ.get("FM_ATTN_SIMULATED"):
    pytest.skip("tests the simulator itself: run it under tests/simulate", allow_module_level=True)

pytestmark = pytest.mark.mps


def test_device_is_available():
    assert torch.backends.mps.is_available()
    assert torch.backends.mps.get_core_count() == 10
    assert repr(torch.ones(2, device="mps")) == "tensor([1., 1.], device='mps:0')"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_fresh_memory_is_nan(dtype):
    assert torch.empty(5, dtype=dtype, device="mps").isnan().all().item()


def in_place_on_views(x):
    x[1, ::2].mul_(3)
    x.T[0] = 7
    x[torch.tensor([2]), 1:] = -1
    return x


def resized(x):
    out = x.new_empty(0)
    torch.cat([x, x[:1]], out=out)
    return out.resize_(40)[:16]


def repointed(x):
    alias = x.new_empty(0).set_(x.untyped_storage(), 2, (3,), (2,))
    alias += 100
    return x


def gradient(x):
    x.requires_grad_()
    torch.nn.functional.layer_norm(x @ x.T, (3,))[:, 0].sum().backward()
    return x.grad


def stock_attention(x):
    q = x.expand(1, 4, 3, 4) / 10
    return torch.nn.functional.scaled_dot_product_attention(q, q[:, :2], q[:, :2], is_causal=True, enable_gqa=True)


def compiled(x):
    return torch.compile(lambda x: x.sin().add_(1), backend="aot_eager", fullgraph=True)(x)


@pytest.mark.parametrize("program", [in_place_on_views, resized, repointed, gradient, stock_attention, compiled])
def test_agrees_with_cpu(program):
    result = program(torch.arange(12.0, device="mps").view(3, 4))
    assert result.is_mps
    torch.testing.assert_close(result.cpu(), program(torch.arange(12.0).view(3, 4)))


def test_random_numbers_have_their_own_generator():
    torch.manual_seed(1)
    cpu_state = torch.get_rng_state()
    first = torch.randn(4, device="mps")
    assert torch.equal(torch.get_rng_state(), cpu_state)
    assert torch.equal(torch.randn(4, device="mps", generator=torch.Generator("mps").manual_seed(1)), first)
    with pytest.raises(RuntimeError, match="Expected a 'mps' device type for generator"):
        torch.randn(4, device="mps", generator=torch.Generator())


@pytest.mark.parametrize(
    "program", [torch.Tensor.double, lambda x: x.sum(dtype=torch.float64), lambda x: x.to("cpu", torch.float64)]
)
def test_float64_is_refused(program):
    with pytest.raises(TypeError, match="doesn't support float64"):
        program(torch.ones(2, device="mps"))


def test_devices_mix_only_through_scalars():
    x = torch.ones(2, device="mps")
    assert (x * torch.tensor(2.0, dtype=torch.float64)).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2)


def test_only_aten_falls_back_to_the_cpu():
    library = torch.library.Library("simulator_test", "DEF")
    library.define("cpu_only(Tensor x) -> Tensor")
    library.impl("cpu_only", torch.clone, "CPU")
    with pytest.raises(NotImplementedError, match="'MPS' backend"):
        torch.ops.simulator_test.cpu_only(torch.ones(1, device="mps"))


def test_child_gets_the_device_only_once_it_imports_torch(tmp_path):
    script = """
import sys
assert "simulator.stand_in" not in sys.modules
import torch
assert torch.ones(2, device="mps").sum().item() == 2
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
