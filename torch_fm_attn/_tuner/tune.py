"""`python -m torch_fm_attn tune`: what is tuned, on which workloads, and the report."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from .._extension.first_use import unchecked
from .._extension.limits import DTYPE_NAMES
from .._extension.profile import Profile, Rule, StockWin, built_in, use
from .._extension.tuning import tuned
from .._functional.explain import Plan
from .._sdpa.fallback import RACED_TOKENS
from .progress import show_progress
from .search import Search
from .timing import microseconds, seconds
from .workload import Workload, plain_sdpa, with_backward

_SHAPES = ((64, 8, 64), (32, 8, 128), (16, 2, 256))
_USUAL = _SHAPES[1]
_HALF, _SINGLE = torch.float16, torch.float32
_DECODE_ROWS = (0, 2, 4, 8, 16)
_STOCK_MARGIN = 1.02
_FOR_NO_CALL = {"min_rows": 2, "rows": 1}


@dataclass(frozen=True)
class Trial:
    """Tunes the rule that `kernel` follows for the workloads, or with "threshold" the choice of kernel.

    With "lowering", it races the M5's tensor products against simdgroup_matrix.
    """

    kernel: str
    title: str
    workloads: list[Workload]


@dataclass(frozen=True)
class Gain:
    title: str
    default_us: float
    tuned_us: float

    def __str__(self) -> str:
        gain = self.default_us / self.tuned_us
        return f"{self.title:32} {self.default_us:9.1f} us -> {self.tuned_us:9.1f} us  {gain:5.2f} x"


def _decodes(heads: tuple[int, int, int], dtype: torch.dtype = _HALF, storage: str = "dense") -> list[Workload]:
    sizes = ((512, 1), (4096, 1), (32768, 1), (4096, 16))
    return [Workload(heads, dtype, keys, batch=batch, storage=storage) for keys, batch in sizes]


def trials(device: str) -> list[Trial]:
    if device == "cpu":
        return []  # it has no tiles to choose
    prompt = 4096 if device == "cuda" else 1024  # long enough to fill the GPU
    named = {"/".join(map(str, heads)): heads for heads in _SHAPES}
    caches = {name: _decodes(heads) for name, heads in named.items()}
    caches |= {
        name: [*_decodes(_USUAL, dtype, storage), Workload((8, 2, 256), dtype, 4096, storage=storage)]
        for name, dtype, storage in (("float32", _SINGLE, "dense"), ("int8", _HALF, "int8"))
    }
    chosen = [Trial("decode", f"decode, {name}", workloads) for name, workloads in caches.items()]
    if device == "mps" and not torch.ops.fm_attn_internal.why_no_tensors(torch.device(device)):
        for name, heads in named.items():  # before the tiles, so that the winner's are tuned
            both = [Workload(heads, _HALF, prompt, prompt, trains=trains) for trains in (False, True)]
            chosen += [Trial("lowering", f"tensors or not, {name}", both)]
    chosen += [Trial("prefill", f"decode on tiles, {name}", caches[name]) for name in named]
    if device == "cuda":  # its profile has more rules than Apple's
        chosen += [Trial("decode", "decode, a short cache", [Workload(_USUAL, _HALF, keys) for keys in (64, 128)])]
        chosen += [Trial("decode", "decode, a large batch", [Workload(_USUAL, _HALF, 4096, batch=16)])]
        chosen += [Trial("prefill", "decode on tiles, int8", caches["int8"])]
        chosen += [Trial("prefill", "decode on tiles, a large batch", [Workload(_SHAPES[0], _HALF, 4096, batch=16)])]
        chosen += [Trial("prefill", "16 new tokens", [Workload(_USUAL, _HALF, keys, 16) for keys in (4096, 32768)])]
    chosen += [
        Trial("prefill", f"prefill, {name}", [Workload(heads, _HALF, prompt, prompt)]) for name, heads in named.items()
    ]
    chosen += [Trial("prefill", "prefill, float32", [Workload(_USUAL, _SINGLE, prompt, prompt)])]
    for kernel, dim in itertools.product(("backward_dq", "backward_dkv"), (64, 128)):
        chosen += [Trial(kernel, f"{kernel}, 32/8/{dim}", [Workload((32, 8, dim), _HALF, prompt, prompt, trains=True)])]
    for name, dtype, storage in (("16 bits", _HALF, "dense"), ("float32", _SINGLE, "dense"), ("int8", _HALF, "int8")):
        groups = [
            Workload((8 * rows, 8, 128), dtype, keys, storage=storage)
            for rows in _DECODE_ROWS[1:]
            for keys in (4096, 32768)
        ]
        chosen += [Trial("threshold", f"decode or tiles, {name}", groups)]
    return chosen


def rule_followed(plan: Plan, kernel: str, profile: Profile) -> int:
    """Its index in the profile, whose rules must have the order of those that the plan was made with."""
    (launch,) = (launch for launch in plan.launches if launch.kernel == kernel)
    return [index for index, rule in enumerate(profile.rules) if rule["kernel"] == kernel][launch.rule]


def _without_tensors(profile: Profile, head_size: int) -> Profile:
    """The rules stay, for no call. A profile without them would leave the built-in ones in force."""

    def applies(rule: Rule) -> bool:
        return bool(rule["uses_tensors"] and rule["min_head_size"] <= head_size <= rule["head_size"])

    return replace(profile, rules=tuple(rule | _FOR_NO_CALL if applies(rule) else rule for rule in profile.rules))


def _run(trial: Trial, device: str, profile: Profile, defaults: Profile) -> tuple[Profile, Gain]:
    use(device, defaults)
    first = trial.workloads[0]
    if trial.kernel == "threshold":
        search = Search(device, trial.workloads)
        which = 1 if first.dtype == _SINGLE else 2 if first.storage == "int8" else 0
        limits = [(*profile.decode_rows[:which], rows, *profile.decode_rows[which + 1 :]) for rows in _DECODE_ROWS]
        profile = search.best(profile, [replace(profile, decode_rows=rows) for rows in limits])
        return profile, Gain(trial.title, *search.compare(defaults, profile))
    if trial.kernel == "lowering":
        search = Search(device, trial.workloads)
        profile = search.best(profile, [_without_tensors(profile, first.heads[2])])
        return profile, Gain(trial.title, *search.compare(defaults, profile))
    with tuned(decode_rows=64 if trial.kernel == "decode" else 0):
        search = Search(device, trial.workloads)
        use(device, profile)
        profile = search.improve_rule(profile, rule_followed(search.timed[0].plan(), trial.kernel, profile))
        return profile, Gain(trial.title, *search.compare(defaults, profile))


def _stock_wins_from(device: str, dtype: torch.dtype, heads: tuple[int, int, int], trains: bool) -> StockWin:
    """From the longest prompt down, for as long as stock is faster."""
    shortest = None
    for tokens in RACED_TOKENS[device]:
        workload = Workload(heads, dtype, tokens, tokens, trains=trains)
        # On a CPU with no 16-bit arithmetic, one backward of stock's takes about a second.
        input_sets = workload.input_sets(device)[: 1 if device == "cpu" else 16]
        sides = {"ours": workload.ours(device), "stock": with_backward(plain_sdpa) if trains else plain_sdpa}
        try:
            seconds(device, partial(sides["stock"], *input_sets[0]), 1)  # a Mac may report a failure only at the wait
        except RuntimeError:  # as when it builds every score and runs out of memory
            break
        calls = {name: [partial(attend, *rows) for rows in input_sets] for name, attend in sides.items()}
        times = microseconds(device, calls, rounds=3)
        if times["stock"] * _STOCK_MARGIN > times["ours"]:
            break
        shortest = tokens
    return StockWin(DTYPE_NAMES[dtype], heads[2], trains, shortest)


@torch.no_grad()
@unchecked()  # the search compares every candidate's results itself
def tune(device: str, keeps: Callable[[str], object] = bool) -> tuple[Profile, list[Gain]]:
    """Starts from the defaults. `keeps` picks the steps by their titles."""
    profile = defaults = built_in(device)
    steps = [trial for trial in trials(device) if keeps(trial.title)]
    # Stock's backward on a Mac holds every score, so no speed would make up for its memory.
    kinds = itertools.product((_HALF, torch.bfloat16, _SINGLE), _SHAPES, (False,) if device == "mps" else (False, True))
    races = {
        f"stock SDPA, {dtype}, head size {heads[2]}{', training' * trains}": (dtype, heads, trains)
        for dtype, heads, trains in kinds
    }
    races = {title: kind for title, kind in races.items() if keeps(title)}
    total, gains, wins = len(steps) + len(races), [], []
    for done, trial in enumerate(steps):
        show_progress(done, total, trial.title)
        profile, gain = _run(trial, device, profile, defaults)
        gains.append(gain)
    use(device, profile)
    for done, (title, kind) in enumerate(races.items(), start=len(steps)):
        show_progress(done, total, title)
        wins.append(_stock_wins_from(device, *kind))
    show_progress(1, 1, "")
    return replace(profile, stock_wins=tuple(wins)), gains


def report(profile: Profile, gains: list[Gain]) -> str:
    lines = [profile.hardware, ""]
    if gains:
        lines += ["The defaults' time and the tuned one, as geometric means", *map(str, gains), ""]
    wins = [win for win in profile.stock_wins if win.from_tokens]
    some = "Stock SDPA is faster for these, so activate() leaves them to it"
    lines.append(some if wins else "Stock SDPA won no comparison")
    for win in wins:
        kind = f"{win.dtype}, head size {win.head_size}{', training' * win.trains}"
        lines.append(f"  {kind}: from {win.from_tokens} tokens on")
    return "\n".join(lines)
