"""The options of an attention call. This is their only list in Python, and mps_ops/host/ops/options.h is C++'s."""

from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Any, TypedDict, get_type_hints

import torch
from torch import Tensor

from .arguments import flag, integer, length, number, optional_number, tensor, window_sides
from .prepared_mask import PreparedMask, mask_tensor


def _slopes(name: str, value: object) -> Tensor:
    slopes = tensor(name, value)
    if slopes.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, but slopes are constants: detach() it")
    return slopes


class Options(TypedDict, total=False):
    """`attention` documents them. Each has the check of its Python type and its default. The op checks the rest."""

    causal: Annotated[bool, flag, False]
    scale: Annotated[float | None, optional_number, None]
    mask: Annotated[Tensor | PreparedMask | None, mask_tensor, None]
    window_size: Annotated[tuple[int, int] | None, window_sides, None]
    softcap: Annotated[float | None, optional_number, None]
    sinks: Annotated[Tensor | None, tensor, None]
    alibi_slopes: Annotated[Tensor | None, _slopes, None]
    kv_start: Annotated[int | Tensor | None, length, None]
    dropout_p: Annotated[float, number, 0]
    dropout_seed: Annotated[Tensor | None, tensor, None]  # the default is to draw one
    num_splits: Annotated[int, integer, 0]


_HINTS = get_type_hints(Options, include_extras=True)
_CHECKS, _DEFAULTS = ({name: hint.__metadata__[nth] for name, hint in _HINTS.items()} for nth in range(2))


def refuse_unknown(names: Iterable[str], known: Collection[str] = _HINTS.keys()) -> None:
    for name in names:
        if name not in known:
            raise TypeError(f"{name} is given, but the options here are {', '.join(sorted(known))}")


def option_arguments(options: Mapping[str, Any], q: Tensor) -> dict[str, Any]:
    """Those that differ from their defaults, by the schemas' names. An op that lacks one of them raises."""
    given = {}
    for name in options:
        if options[name] is not _DEFAULTS[name]:
            given[name] = _CHECKS[name](name, options[name])
    if "window_size" in given:
        given["window_left"], given["window_right"] = given.pop("window_size")
    if "kv_start" in given and isinstance(given["kv_start"], Tensor):
        given["kv_start_tensor"] = given.pop("kv_start")
    if "dropout_p" in given:
        if given["dropout_p"] == 0:  # the generator must stay as it is
            del given["dropout_p"]
        elif "dropout_seed" not in given:
            given["dropout_seed"] = draw_seed(q.device)
    return given


def draw_seed(device: torch.device) -> Tensor:
    """An int64 scalar on the device, from PyTorch's generator."""
    if device.type != "mps":
        return torch.randint(1 << 62, (), device=device)
    # Checkpointing does not restore the MPS generator, so a recomputed call would drop other probabilities. The CPU's
    # seed goes over as a scalar operand, since a copy would wait for the GPU.
    return torch.zeros((), dtype=torch.int64, device=device) + draw_seed(torch.device("cpu"))
