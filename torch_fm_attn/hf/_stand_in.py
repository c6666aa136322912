"""What our mask function gives a model in place of a mask tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._compat.pytorch import map_leaves
from .._dispatch.prepared_mask import PreparedMask, mask_tensor, prepare_mask
from ._opaque import Touched
from ._packing import Packing

NEEDS_A_STOCK_CACHE = "has a mask that the rings of hf.Cache cannot take: use a stock cache"


def _on_the_tensor(name: str) -> Callable[..., Any]:
    return lambda mask, *operands: getattr(mask.tensor(), name)(*map(_plain, operands))


def _plain(given: Any) -> Any:
    return given.tensor() if isinstance(given, Mask) else given


class Mask:
    """Stands for the tensor that eager attention would get, which is 0 where a key is visible and very low elsewhere.

    The kernels take its `options`: fields of `Options`, and `kv_len` and `ring` of `KVView`. A model that computes with
    it gets that tensor. From then on the kernels take the tensor too, since the model may have written to it.
    """

    ndim = 4  # transformers takes anything of this rank as a finished mask

    def __init__(
        self,
        model_type: str,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        options: dict[str, Any],
        packing: Packing | None = None,
        is_for_ring: bool = False,
    ) -> None:
        self.model_type, self.shape, self.dtype, self.device = model_type, torch.Size(shape), dtype, device
        self.options, self.packing, self.is_for_ring = options, packing, is_for_ring
        self._tensor: Tensor | None = None
        self._prepared: PreparedMask | None = None
        self._whole: Mask | None = None  # the mask whose last queries these are

    def is_tensor(self) -> bool:
        return self._tensor is not None if self._whole is None else self._whole.is_tensor()

    def prepared(self) -> PreparedMask:
        """`options["mask"]`, whose tiles all layers then find in one pass."""
        if self._prepared is None:
            self._prepared = prepare_mask(self.options["mask"])
            self.options["mask"] = mask_tensor("mask", self._prepared)  # frees the original
        return self._prepared

    def tensor(self) -> Tensor:
        if self.is_for_ring:
            raise Touched(f"model type {self.model_type!r} {NEEDS_A_STOCK_CACHE}")
        if self._whole is not None:
            return self._whole.tensor()[:, :, -self.shape[2] :]
        if self._tensor is None:
            hidden = torch.full(self.shape, torch.finfo(self.dtype).min, dtype=self.dtype, device=self.device)
            self._tensor = hidden.masked_fill(self._visible(), 0)
        return self._tensor

    def _visible(self) -> Tensor:
        batch, _, queries, keys = self.shape
        kv_len, (left, right) = self.options.get("kv_len", keys), self.options.get("window_size", (-1, -1))
        key = torch.arange(keys, device=self.device)
        query = torch.arange(queries, device=self.device)[:, None] + (kv_len - queries)
        visible = key <= query if self.options.get("causal") else key < kv_len
        if left >= 0:
            visible = visible & (key >= query - left) & (key <= query + right)
        if "kv_start" in self.options:
            visible = visible & (key >= self.options["kv_start"].view(-1, 1, 1, 1))
        if "mask" in self.options:
            visible = visible & self.options["mask"]
        return visible if self.packing is None else visible & self.packing.as_mask(batch, queries)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def to(self, *arguments: Any, **keywords: Any) -> "Mask | Tensor":
        """A `device_map` sends each layer's arguments to its device."""
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*map(_plain, arguments), **keywords)
        if self.is_tensor() or target.dtype != self.dtype or keywords.get("copy"):
            return self.tensor().to(*map(_plain, arguments), **keywords)
        if target.device == self.device:
            return self
        options, packing = map_leaves(
            lambda leaf: leaf.to(target.device) if isinstance(leaf, Tensor) else leaf, (self.options, self.packing)
        )
        return Mask(self.model_type, self.shape, self.dtype, target.device, options, packing, self.is_for_ring)

    def __getitem__(self, index: Any) -> "Mask | Tensor":
        """Lengths still describe the last queries, which are all that Gemma 4 keeps for its last layers."""
        queries = self._last_queries_in(index)
        if queries == self.shape[2]:
            return self
        if not queries or self.packing is not None:
            return self.tensor()[index]
        options = self.options
        if "mask" in options:
            options = options | {"mask": options["mask"][:, :, -queries:]}
        last = Mask(self.model_type, (*self.shape[:2], queries, self.shape[3]), self.dtype, self.device, options)
        last._whole = self
        return last

    def _last_queries_in(self, index: Any) -> int:
        """How many queries the index keeps, if all that it drops is queries before them. Otherwise 0."""
        if not isinstance(index, tuple) or len(index) > 4 or not all(isinstance(part, slice) for part in index):
            return 0
        kept = [range(size)[part] for size, part in zip(self.shape, (*index, *[slice(None)] * 4), strict=False)]
        queries = len(kept[2])
        wanted = [range(size - queries if dim == 2 else 0, size) for dim, size in enumerate(self.shape)]
        return queries if kept == wanted else 0

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        return function(*map_leaves(_plain, arguments), **map_leaves(_plain, keywords or {}))


# Python looks operators up on the class. Left alone, `mask == 0` would be False and `if mask` would be true.
_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor"
for _name in (
    *(f"{form}{operator}" for operator in _BINARY.split() for form in ("", "r", "i")),
    *"eq ne lt le gt ge neg pos abs invert bool len iter setitem array".split(),  # noqa: SIM905
):
    if hasattr(Tensor, f"__{_name}__"):
        setattr(Mask, f"__{_name}__", _on_the_tensor(f"__{_name}__"))
