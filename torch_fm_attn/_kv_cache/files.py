"""Saves caches as safetensors files, and loads them. docs/guides/serving.md describes the format."""

import json
import os
import tempfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._compat.pytorch import zero_all
from .._extension.limits import DTYPE_NAMES, MAX_RING_POSITION
from . import rows
from .state import CacheState

FORMAT, FORMAT_VERSION = "torch_fm_attn.cache", 1

Cache = TypeVar("Cache", bound=CacheState)
FilePath = str | os.PathLike[str]

_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


class SavedLayer(NamedTuple):
    """A cache's settings, and its live tokens as [tokens of all rows, Hkv, columns] on the CPU."""

    settings: dict[str, Any]
    tensors: dict[str, Tensor]


def _live_parts(cache: CacheState) -> dict[str, Tensor]:
    """Without the columns that only pad a head."""
    sizes = {"keys": cache.head_dim, "values": cache.value_dim}
    return {
        name: part[..., : sizes[name]] if part.is_floating_point() else part for name, part in cache._rows().items()
    }


def _slots_of(length: int, tokens: int, part: Tensor) -> Tensor:
    return torch.arange(length - tokens, length, device=part.device) % part.shape[2]


def saved_layer(cache: CacheState) -> SavedLayer:
    known, held = cache._known_rows(), cache._tokens_held()
    if known is None or held is None:
        raise ValueError("a cache cannot be saved inside a graph")
    if -1 in (lengths := known.lengths):
        raise ValueError(f"row {lengths.index(-1)} is invalid after a bad count, index or rollback: reset() it first")

    def end_to_end(part: Tensor) -> Tensor:
        spans = enumerate(zip(lengths, held, strict=True))
        live = [part[row].index_select(1, _slots_of(*span, part)).transpose(0, 1).cpu() for row, span in spans]
        return torch.cat(live).contiguous() if live else part.new_empty(0, part.shape[1], part.shape[3], device="cpu")

    settings = cache._kind() | {"capacity": cache.capacity, "lengths": lengths, "held": held}
    if settings["dtype"] not in DTYPE_NAMES:
        raise ValueError(f"the cache has dtype {settings['dtype']}, but a saved one is float32, float16 or bfloat16")
    settings["dtype"] = DTYPE_NAMES[settings["dtype"]]
    return SavedLayer(settings, {name: end_to_end(part) for name, part in _live_parts(cache).items()})


@torch.inference_mode(False)
def restored(kind: type[Cache], layer: SavedLayer, device: Any, capacity: Any = ...) -> Cache:
    settings = dict(layer.settings)
    lengths, held, dtype = settings.pop("lengths"), settings.pop("held"), _DTYPES[settings.pop("dtype")]
    settings |= {} if capacity is ... else {"capacity": capacity}
    cache = kind(len(lengths), **settings, dtype=dtype, device=device)
    if not cache.sliding_window and (longest := max(lengths, default=0)) > cache._slots():
        if cache.capacity is not None:
            raise ValueError(f"capacity is {cache.capacity}, but the saved cache holds {longest} tokens")
        cache._resize(rows.grown_capacity(longest), cache._host.last)
    kept = [min(tokens, cache._slots()) for tokens in held]
    zero_all(list(cache._rows().values()))  # hf.Cache reads free slots, under a mask
    for name, part in _live_parts(cache).items():
        for row, live in enumerate(layer.tensors[name].split(held)):
            latest = live[held[row] - kept[row] :].transpose(0, 1).to(part.device)
            part[row][:, _slots_of(lengths[row], kept[row], part)] = latest
    ends, counts = (torch.tensor(values, dtype=torch.int64, device="cpu") for values in (lengths, kept))
    cache._set_lengths(ends, ends - counts, None)
    return cache


def _checksum(description: str, tensors: dict[str, Tensor]) -> str:
    checksum = zlib.crc32(description.encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, checksum)
    return str(checksum)


def write(path: FilePath, layers: list[SavedLayer | None], model: dict[str, Any] | None = None) -> None:
    """The file appears whole, or any earlier one stays as it was."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    tensors = {
        f"{nth}.{name}": part for nth, layer in enumerate(layers) if layer for name, part in layer.tensors.items()
    }
    description = json.dumps({"model": model, "layers": [layer and layer.settings for layer in layers]})
    metadata = {"format": FORMAT, "version": str(FORMAT_VERSION), "description": description}
    target = Path(path).expanduser().resolve()
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as folder:
            draft = Path(folder) / target.name
            draft.touch()
            mode = (target if target.exists() else draft).stat().st_mode  # safetensors would set its own
            save_file(tensors, draft, metadata | {"crc32": _checksum(description, tensors)})
            with draft.open("rb") as written:
                os.fsync(written.fileno())
            draft.chmod(mode)
            draft.replace(target)
    except SafetensorError as error:
        raise OSError(f"{path} could not be written: {error}") from error
    except OSError as error:  # which would name the draft
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def read(path: FilePath) -> tuple[list[SavedLayer | None], dict[str, Any] | None]:
    """Gives what `write` took."""
    from safetensors import SafetensorError, safe_open

    path = Path(path).expanduser()
    path.open("rb").close()  # for the usual OSError
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ValueError(f"{path} is a safetensors file, but not a saved cache")
            if (version := metadata.get("version")) != str(FORMAT_VERSION):
                raise ValueError(f"{path} has format version {version}, and this release reads only {FORMAT_VERSION}")
            with torch.device("cpu"):
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged, or is not a safetensors file: {error}") from error
    description = metadata.get("description", "")
    if metadata.get("crc32") != _checksum(description, tensors):
        raise ValueError(f"{path} is damaged: its checksum does not match")
    try:
        fields = json.loads(description)
        layers = [
            settings and _checked_layer(settings, tensors, f"{nth}.") for nth, settings in enumerate(fields["layers"])
        ]
        model = fields["model"]
        return layers, model and {
            "shape": dict(model["shape"]),
            "capacity": model["capacity"],
            "quantize": model["quantize"],
        }
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a valid saved cache: {error!r}") from error


def _checked_layer(settings: dict[str, Any], tensors: dict[str, Tensor], prefix: str) -> SavedLayer:
    lengths, held, window = settings["lengths"], settings["held"], settings["sliding_window"]
    for length, tokens in zip(lengths, held, strict=True):
        needed = min(length, window - 1) if window else length
        if not (type(length) is type(tokens) is int and 0 <= needed <= tokens <= length <= MAX_RING_POSITION):
            raise ValueError(f"a row of length {length} holds {tokens} tokens")
    sizes = {name: value for name, value in settings.items() if name not in ("lengths", "held", "dtype")}
    parts = _live_parts(CacheState(0, **sizes, dtype=_DTYPES[settings["dtype"]], device="cpu"))
    for name, part in parts.items():
        found, shape = tensors[prefix + name], (sum(held), part.shape[1], part.shape[3])
        if (found.dtype, found.shape) != (part.dtype, shape):
            raise ValueError(f"{prefix}{name} is {found.dtype} {list(found.shape)}, and not {part.dtype} {list(shape)}")
    return SavedLayer(settings, {name: tensors[prefix + name] for name in parts})
