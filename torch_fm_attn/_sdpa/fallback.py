"""When `activate()` falls back to stock SDPA."""

import functools
import itertools
import platform
import re
from typing import NoReturn

import torch
from torch import Tensor

from .._compat.pytorch import is_exporting, is_in_forward_mode, is_only_mapped, is_transformed
from .._compat.sdpa import prefers_math
from .._dispatch.arguments import needs_gradient
from .._extension.limits import DTYPE_NAMES, DTYPES, MAX_GRADIENT_HEAD_SIZE, MAX_HEAD_SIZE, MAX_TOKENS
from .._extension.profile import StockWin, in_use

# The prompt lengths at which `tune` races stock, longest first.
RACED_TOKENS = {"cuda": (4096, 1024, 512, 128), "mps": (2048, 512, 128), "cpu": (512, 128)}

_OWN_TENSOR_TYPES = {"Tensor", "Parameter", "FakeTensor", "FunctionalTensor"}  # the last two are the compiler's
_STOCK_DECODE_TOKENS = 8  # up to this many, stock's Metal kernels use no matrices
_STOCK_MATRIX_HEAD_SIZES = (64, 96, 128, 256)  # before torch 2.16

# As the tuner found them on an H100, where stock's cuDNN back end has instructions that portable tiles do not.
_STOCK_WINS_ON_NVIDIA = (
    *(
        StockWin(dtype, head_size, trains, 128 if trains or head_size == 128 else 512)
        for dtype, head_size, trains in itertools.product(("float16", "bfloat16"), (64, 128, 256), (False, True))
    ),
    StockWin("float32", 128, True, None),
    StockWin("float32", 256, True, 128),
)
# With wgmma we lose only training, and even that not where it is causal, in bfloat16 and above a head size of 64.
_STOCK_WINS_ON_HOPPER = tuple(win for win in _STOCK_WINS_ON_NVIDIA if win.trains)
_CAUSAL_STOCK_WINS_ON_HOPPER = tuple(
    win for win in _STOCK_WINS_ON_HOPPER if win.dtype == "float16" or win.head_size == 64
)


def refuse(reason: str) -> NoReturn:
    raise NotImplementedError(f"torch_fm_attn cannot serve this call, as {reason}, and activate() is strict")


def why_stock_is_wanted(q: Tensor) -> str | None:
    """For a call that we can serve, but whose caller may need what only stock has, such as a second derivative."""
    if not torch.backends.cuda.flash_sdp_enabled() and (q.is_cuda or torch.backends.cuda.math_sdp_enabled()):
        return "sdpa_kernel rules out flash attention"
    if q.is_cuda and prefers_math():  # elsewhere stock ignores the order
        return "sdpa_kernel puts math first"
    return "it is under vmap" if is_transformed() else None


def why_unsupported(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> str | None:
    """For a call that stock may be able to serve. One that does not add up is left for the drop-in to refuse."""
    tensors = (q, k, v) if mask is None else (q, k, v, mask)
    if not (q.is_mps or q.is_cpu or (q.is_cuda and _has_recent_card(q.device))):
        return f"the device is {q.device}"
    if q.dtype not in DTYPES:
        return f"the dtype is {q.dtype}"
    if (is_transformed() and not is_only_mapped()) or is_in_forward_mode():
        return "it is under a transform such as jvp"
    for tensor in tensors:
        if tensor.is_nested or type(tensor).__name__ not in _OWN_TENSOR_TYPES:
            return "a tensor is nested or of a subclass"
    for shape in (q.shape, v.shape):
        if len(shape) < 2:
            continue
        too_long = isinstance(shape[-2], int) and shape[-2] > MAX_TOKENS  # export could not guard on this
        if too_long or not 1 <= shape[-1] <= MAX_HEAD_SIZE:
            return f"a head size is outside 1 to {MAX_HEAD_SIZE}, or there are more than {MAX_TOKENS} tokens"
        if shape[-1] > MAX_GRADIENT_HEAD_SIZE and needs_gradient(*tensors):
            return f"it needs a gradient at a head size above {MAX_GRADIENT_HEAD_SIZE}"
    return None


def why_slower(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float, is_causal: bool = False
) -> str | None:
    """Measurements decide where there are any. Otherwise stock gets what it runs on an M5's matrix units."""
    if dropout_p != 0 or is_exporting() or min(q.dim(), k.dim(), v.dim()) < 2:
        return None
    if is_causal and mask is not None:  # a Mac's stock refuses the pair
        return None
    # Stock's Metal kernels need an axis of heads, and do not broadcast a batch.
    if q.is_mps and not (q.dim() == k.dim() == v.dim() > 2 and q.shape[:-3] == k.shape[:-3] == v.shape[:-3]):
        return None
    on_matrix_units = q.is_mps and _stock_takes_to_matrix_units(q, k, v, mask)
    # Elsewhere, stock's fastest kernels do not take a mask or do not skip what it hides.
    if not on_matrix_units and (mask is not None or q.shape[-1] != v.shape[-1]):
        return None

    tokens, dim = q.shape[-2:]
    kind = DTYPE_NAMES.get(q.dtype), needs_gradient(q, k, v)
    profile = in_use(q.device)
    if q.is_cuda and q.dtype != torch.float32 and _has_wgmma(q.device):
        defaults = _CAUSAL_STOCK_WINS_ON_HOPPER if is_causal else _STOCK_WINS_ON_HOPPER
        wins = profile.stock_wins if profile and profile.knows_wgmma else defaults
    else:
        wins = profile.stock_wins if profile else _STOCK_WINS_ON_NVIDIA if q.is_cuda else ()
    alike = [win for win in wins if (win.dtype, win.trains) == kind and dim <= win.head_size]
    if not alike:
        return "stock runs 16-bit prefill on this GPU's matrix units" if on_matrix_units else None
    win = min(alike, key=lambda win: win.head_size)
    is_faster = win.from_tokens and tokens >= win.from_tokens and (on_matrix_units or _is_as_measured(q, k, win))
    return "the device's profile says that it is faster" if is_faster else None


def _is_as_measured(q: Tensor, k: Tensor, win: StockWin) -> bool:
    """Whether stock runs the call as it ran the race, and not by building more scores than it did there."""
    tokens, dim = q.shape[-2:]
    if not (q.is_mps or (q.is_cuda and q.dtype == torch.float32)):
        return dim % 8 == 0  # as its fused kernels need
    is_fused = q.is_mps and not win.trains and _numbers(torch.__version__) >= (2, 13)  # at each raced head size
    return dim == win.head_size and (is_fused or tokens * k.shape[-2] <= RACED_TOKENS[q.device.type][0] ** 2)


def _stock_takes_to_matrix_units(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """Stock's kernels for them were tuned on an M5, and ours were not. Stock has no backward there."""
    if q.dtype == torch.float32 or not _stock_has_matrix_units():
        return False
    if needs_gradient(q, k, v, mask) or q.shape[-2] <= _STOCK_DECODE_TOKENS:
        return False
    dim, value_dim = q.shape[-1], v.shape[-1]
    if _numbers(torch.__version__) >= (2, 16):
        return not (value_dim > 128 and max(dim, value_dim) <= 192)
    takes_mask = mask is None or mask.dtype in (torch.bool, q.dtype)
    return takes_mask and dim == value_dim and dim in _STOCK_MATRIX_HEAD_SIZES


@functools.cache
def _has_wgmma(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) == (9, 0)


@functools.cache
def _has_recent_card(device: torch.device) -> bool:
    return torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)


@functools.cache
def _stock_has_matrix_units() -> bool:
    return uses_matrix_units(torch.backends.mps.get_name(), platform.mac_ver()[0], torch.__version__)


def uses_matrix_units(chip: str, macos: str, torch_version: str) -> bool:
    """Whether stock SDPA does."""
    is_m5_or_later = chip.startswith("Apple M") and _numbers(chip) >= (5,)
    return is_m5_or_later and _numbers(macos) >= (26, 2) and _numbers(torch_version) >= (2, 14)


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))
