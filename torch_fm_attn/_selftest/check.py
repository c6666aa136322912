"""Runs every kernel family against float64 on this machine, and writes a report fit for a bug ticket."""

import itertools
import math
import platform
import sys
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._dispatch.options import draw_seed
from .._extension.first_use import unchecked
from .._extension.limits import DTYPE_NAMES, DTYPES
from .._extension.tuning import tuned
from .._functional.attention import attention
from .._functional.explain import explain
from .._tuner.progress import show_progress
from .._tuner.timing import device_name, is_simulated, microseconds
from .accuracy import Expected, differentiable, expected_gradients
from .cases import CASES, GRADIENT_CASES, Case

_TIMED_HEADS = (32, 8, 128)
_TIMED_CALLS = {"decode, 4096 keys": (1, 4096), "causal prefill, 1024 tokens": (1024, 1024)}
_DROPOUT_STATE = 0  # the generator starts from it, so that the reference can draw the same seed
_OUTPUT = "the output"


@dataclass(frozen=True)
class Outcome:
    """`error` is None if the call raised or gave a value that is not finite."""

    case: str
    dtype: str
    error: float | None = None
    bound: float | None = None
    failure: str | None = None


@dataclass(frozen=True)
class Timing:
    call: str
    ours_us: float
    stock_us: float


@dataclass(frozen=True)
class Report:
    device: str
    chip: str
    simulated: bool
    system: str
    torch: str
    passed: bool
    outcomes: list[Outcome]
    timings: list[Timing]
    timing_failure: str | None
    lowering: str = ""  # of a 16-bit prefill
    why_no_tensors: str = ""

    def __str__(self) -> str:
        simulated = " (SIMULATED: no Apple hardware took part, and nothing is timed)" if self.simulated else ""
        lines = [f"{self.device}: {self.chip}{simulated}", f"{self.system}, torch {self.torch}"]
        lines += [f'16-bit tiles use the "{self.lowering}" lowering'] if self.lowering else []
        lines += [f"No Metal 4 tensor products: {self.why_no_tensors}"] if self.why_no_tensors else []
        lines += ["", "Largest error against float64, and its share of the bound"]
        lines.append(" " * 16 + "".join(f"{DTYPE_NAMES[dtype]:>17}" for dtype in DTYPES))
        for case, outcomes in itertools.groupby(self.outcomes, lambda outcome: outcome.case):
            lines.append(f"{case:16}" + "".join(f"{_cell(outcome):>17}" for outcome in outcomes))
        for outcome in self.outcomes:
            lines += ["", f"{outcome.case}, {outcome.dtype}: {outcome.failure}"] if outcome.failure else []
        if self.timing_failure:
            lines += ["", f"timing beside stock SDPA: {self.timing_failure}"]
        if self.timings:
            lines += ["", f"float16, heads {'/'.join(map(str, _TIMED_HEADS))}"]
            lines += [f"{t.call:28} {t.ours_us:9.1f} us, stock SDPA {t.stock_us:9.1f} us" for t in self.timings]
        return "\n".join([*lines, "", "PASSED" if self.passed else "FAILED"])


def _cell(outcome: Outcome) -> str:
    return "FAILED" if outcome.failure else f"{outcome.error:.1e} {(outcome.error or 0) / (outcome.bound or 1):4.0%}"


def _inputs(batch: int, heads: tuple[int, int, int], tokens: int, keys: int, dtype: torch.dtype) -> list[Tensor]:
    """The queries are large, so that a few keys decide each row and a wrong score shows."""
    generator = torch.Generator().manual_seed(0)
    q = 4 * torch.randn(batch, heads[0], tokens, heads[2], generator=generator)
    k, v = torch.randn(2, batch, heads[1], keys, heads[2], generator=generator)
    return [rows.to(dtype) for rows in (q, k, v)]


def _results(case: Case, arguments: dict[str, Any], grad_out: Tensor, device: str) -> dict[str, Tensor]:
    """The output, and any gradients under their arguments' names."""
    given = {name: value.to(device) if torch.is_tensor(value) else value for name, value in arguments.items()}
    torch.manual_seed(_DROPOUT_STATE)
    leaves = {name: given[name].detach().requires_grad_() for name in differentiable(given) if case.trains}
    with tuned(splits=case.splits), unchecked():
        out = case.run(**given | leaves)
        gradients = torch.autograd.grad(out, list(leaves.values()), grad_out.to(device)) if case.trains else ()
    return {name: result.detach().cpu() for name, result in zip((_OUTPUT, *leaves), (out, *gradients), strict=True)}


def _outcome(case: Case, dtype: torch.dtype, device: str) -> Outcome:
    """That of the result which is worst for its bound."""
    inputs = _inputs(2, case.heads, case.tokens, case.keys, dtype)
    arguments: dict[str, Any] = dict(zip("qkv", inputs, strict=True), causal=True, **case.options)
    grad_out = torch.randn(inputs[0].shape, generator=torch.Generator().manual_seed(1)).to(dtype)
    outcome = partial(Outcome, case.name, DTYPE_NAMES[dtype])
    try:
        results = _results(case, arguments, grad_out, device)
    except RuntimeError as raised:  # such as a variant that does not compile; the others may still work
        return outcome(failure=str(raised))
    if "dropout_p" in arguments:
        torch.manual_seed(_DROPOUT_STATE)
        arguments["dropout_seed"] = draw_seed(torch.device(device))
    expected: dict[str, Any] = {_OUTPUT: Expected(**case.as_stored(arguments))}
    if case.trains:
        expected |= expected_gradients(grad_out=grad_out, **arguments)
    measured = []
    for name, result in results.items():
        what, error = name if name == _OUTPUT else f"the gradient of {name}", expected[name].error_of(result)
        if not math.isfinite(error):
            return outcome(failure=f"{what} holds {error}")
        measured.append((error, expected[name].bound, what))
    error, bound, what = max(measured, key=lambda measure: measure[0] / measure[1])
    too_large = f"the error in {what} is {error:.1e}, but the bound is {bound:.1e}"
    return outcome(error, bound, None if error <= bound else too_large)


def _timing(call: str, device: str) -> Timing:
    tokens, keys = _TIMED_CALLS[call]
    q, k, v = (rows.to(device) for rows in _inputs(1, _TIMED_HEADS, tokens, keys, torch.float16))
    ours = partial(attention, q, k, v, causal=True)
    stock = partial(F.scaled_dot_product_attention, q, k, v, is_causal=tokens > 1, enable_gqa=True)
    return Timing(call, *microseconds(device, {"ours": [ours], "stock": [stock]}).values())


def _lowering(device: str) -> tuple[str, str]:
    """That of a 16-bit prefill, and why it is not "tensor"."""
    try:
        plan = explain(*(rows.to(device) for rows in _inputs(1, (4, 1, 128), 80, 80, torch.float16)))
    except RuntimeError:  # the outcomes show why
        return "", ""
    return plan.launches[0].lowering if plan.launches else "", plan.why_no_tensors


def _system() -> str:
    name = f"macOS {platform.mac_ver()[0]}" if sys.platform == "darwin" else f"{platform.system()} {platform.release()}"
    return f"{name} {platform.machine()}, Python {platform.python_version()}"


def check(device: str) -> Report:
    calls = list(itertools.product(CASES + GRADIENT_CASES, DTYPES))
    steps = len(calls) + 1
    outcomes = []
    for done, (case, dtype) in enumerate(calls):
        show_progress(done, steps, f"{case.name}, {DTYPE_NAMES[dtype]}")
        outcomes.append(_outcome(case, dtype, device))
    passed = not any(outcome.failure for outcome in outcomes)
    show_progress(len(calls), steps, "timing")
    timings, timing_failure = [], None
    try:
        timings = [_timing(call, device) for call in _TIMED_CALLS] if passed and not is_simulated(device) else []
    except RuntimeError as raised:
        passed, timing_failure = False, str(raised)
    show_progress(steps, steps, "")
    machine = device, device_name(device), is_simulated(device), _system(), torch.__version__
    return Report(*machine, passed, outcomes, timings, timing_failure, *_lowering(device))
