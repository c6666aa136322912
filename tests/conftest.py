"""One suite for every device. A test that takes `device` runs on each one present, and skips on the others."""

import gc
import os
import zlib

import pytest
import torch

from torch_fm_attn import attention
from torch_fm_attn._extension import first_use
from torch_fm_attn._extension import profile as _profile
from torch_fm_attn._extension.tuning import tuned

pytest.register_assert_rewrite("support")

# The tests are for the shipped profiles, in this process and in those that it starts.
os.environ["FM_ATTN_PROFILES"] = os.devnull
for _device in _profile.DEVICES:
    _profile.use(_device, None)

# Stepping down would hide a faulty kernel, and trials would show in tests that count waits.
os.environ.setdefault("FM_ATTN_CHECK_KERNELS", "0")
first_use.follow_environment()

# After the hyphen is a profile. "cuda" has the GPU's own, which on Hopper takes wgmma here even for small calls.
GPUS = [
    pytest.param(name, marks=getattr(pytest.mark, name.split("-")[0]))
    for name in ("mps", "cuda", "cuda-nvidia", "cuda-apple")
]


def _use(target):
    device, _, profile = target.partition("-")
    if device == "mps" and not torch.backends.mps.is_available():
        pytest.skip("no Apple GPU; tests/simulate provides a simulated one")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no NVIDIA GPU")
    is_hopper = device == "cuda" and torch.cuda.get_device_capability() == (9, 0)
    if profile == "nvidia" and not is_hopper:
        pytest.skip("it is this GPU's own profile, which the case `cuda` has")
    with tuned(profile, **{"min_rows": 0, "min_keys": 0} if is_hopper and not profile else {}):
        # The first prefill probes the GPU, which would show in tests that count allocations and waits.
        rows = torch.zeros(1, 1, 9, 64, dtype=torch.float16).to(device)
        attention(rows, rows, rows)
        yield device


@pytest.fixture(params=["cpu", *GPUS])
def device(request):
    yield from _use(request.param)


@pytest.fixture(params=GPUS)
def gpu(request):
    yield from _use(request.param)


@pytest.fixture(params=GPUS[1:])
def cuda(request):
    yield from _use(request.param)


@pytest.fixture(params=[(64, 1), (64, 3), (0, 1), (0, 3)], ids=["decode", "decode-split", "prefill", "prefill-split"])
def any_path(request, device):
    """The CPU has no plan to force, so there the four cases are four random draws."""
    decode_rows, splits = request.param
    with tuned(decode_rows=decode_rows, splits=splits):
        yield device


@pytest.fixture(autouse=True)
def _seed(request):
    torch.default_generator.manual_seed(zlib.crc32(request.node.name.encode()))


def pytest_make_parametrize_id(val):
    return str(val).removeprefix("torch.").replace(" ", "") if isinstance(val, (torch.dtype, tuple)) else None


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(config, items):
    """Leaves out the cases of an absent NVIDIA GPU, whose skips would bury the ones worth reading."""
    from support import SIMULATED

    for item in items:
        if SIMULATED and item.get_closest_marker("mps") and item.get_closest_marker("long_if_simulated"):
            item.add_marker("long")
    gc.freeze()  # what is imported by now lives on, and walking it makes every collection slow
    if torch.cuda.is_available():
        return
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("cuda")])
    items[:] = [item for item in items if not item.get_closest_marker("cuda")]


def pytest_report_header():
    from support import SIMULATED

    mps = "simulated" if SIMULATED else "present" if torch.backends.mps.is_available() else "absent"
    cuda = torch.cuda.get_device_name() if torch.cuda.is_available() else "absent, so its cases are left out"
    return f"torch {torch.__version__}; mps: {mps}; cuda: {cuda}"
