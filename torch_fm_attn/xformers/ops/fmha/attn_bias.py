"""xformers' masks. Each class is a window, and says whether it aligns the first query and key or the last ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...._dispatch.arguments import integer_in
from ...._functional.attention import attention, varlen_attention
from ...._sdpa.drop_in import top_left_causal
from ._sequences import Sequences


class AttentionBias:
    """A caller's own subclass needs only `materialize`."""

    def __init_subclass__(cls) -> None:
        if "materialize" in vars(cls) and cls.__module__ != __name__:  # its base's window no longer describes it
            cls.attend = AttentionBias.attend  # type: ignore[method-assign]

    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu") -> Tensor:
        """The mask as a float tensor, which is 0 where a key is visible and -inf elsewhere."""
        raise NotImplementedError(f"{type(self).__name__} is no mask of xformers' that we know, and has no materialize")

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """Takes and gives [B, H, tokens, D]."""
        return attention(q, k, v, mask=self.materialize((*q.shape[:3], k.shape[2]), q.dtype, q.device), **options)

    def to(self, device: Any) -> Any:
        return self


class _Window(AttentionBias):
    from_top_left: ClassVar[bool] = False

    def sides(self) -> tuple[int, int]:
        """As in `attention`'s `window_size`."""
        return -1, -1

    def is_visible(self, queries: int, keys: int, device: Any) -> Tensor:
        (left, right), shift = self.sides(), 0 if self.from_top_left else keys - queries
        visible = torch.ones(queries, keys, dtype=torch.bool, device=device)
        visible = visible if left < 0 else visible.triu(shift - left)
        return visible if right < 0 else visible.tril(shift + right)

    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu") -> Tensor:
        return torch.where(self.is_visible(shape[-2], shape[-1], device), 0.0, -math.inf).to(dtype).expand(*shape)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        window: Any = top_left_causal(q.shape[2], k.shape[2]) if self.from_top_left else {"window_size": self.sides()}
        return attention(q, k, v, **window, **options)


class _Causal(_Window):
    def sides(self) -> tuple[int, int]:
        return -1, 0


class _CausalLocal(_Window):
    """A query sees `_window_size` keys, its own among them."""

    _window_size: int

    def __post_init__(self) -> None:
        integer_in("window_size", self._window_size, 1)

    def sides(self) -> tuple[int, int]:
        return self._window_size - 1, 0


class _Local(_Window):
    window_left: int
    window_right: int

    def __post_init__(self) -> None:
        integer_in("window_left", self.window_left, 0)
        integer_in("window_right", self.window_right, 0)

    def sides(self) -> tuple[int, int]:
        return self.window_left, self.window_right


class LowerTriangularMask(_Causal):
    from_top_left = True

    def add_bias(self, bias: Tensor) -> "LowerTriangularMaskWithTensorBias":
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    def __init__(self, bias: Tensor) -> None:
        self._bias = bias

    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu") -> Tensor:
        return super().materialize(shape, dtype, device) + self._bias

    def to(self, device: Any) -> Any:
        return type(self)(self._bias.to(device))


class LowerTriangularFromBottomRightMask(_Causal):
    def make_local_attention(self, window_size: int) -> "LowerTriangularFromBottomRightLocalAttentionMask":
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


@dataclass
class LowerTriangularFromBottomRightLocalAttentionMask(_CausalLocal, LowerTriangularFromBottomRightMask):
    _window_size: int


@dataclass
class LocalAttentionFromBottomRightMask(_Local):
    window_left: int
    window_right: int


@dataclass
class _BlockDiagonal(_Window):
    """Sequence i of the queries attends sequence i of the keys, through the class's window."""

    q_seqinfo: Sequences
    k_seqinfo: Sequences

    def is_visible(self, queries: int, keys: int, device: Any) -> Tensor:
        self.q_seqinfo.require_covered("query", 1, queries)
        self.k_seqinfo.require_covered("key", 1, keys)
        visible = torch.zeros(queries, keys, dtype=torch.bool, device=device)
        for rows, columns in zip(self.q_seqinfo.intervals(), self.k_seqinfo.intervals(), strict=True):
            block = visible[slice(*rows), slice(*columns)]
            block.copy_(super().is_visible(block.shape[0], block.shape[1], device))
        return visible

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        queries, keys = self.q_seqinfo, self.k_seqinfo
        queries.require_covered("query", q.shape[0], q.shape[2])
        keys.require_covered("key", k.shape[0], k.shape[2])
        kv_len = None if keys.padding is None else keys.seqlen.to(q.device)
        if self.from_top_left and queries.seqlen_py != keys.seqlen_py:
            # The kernels align the last query and key. Dropping keys aligns the first ones, if there are enough.
            if any(rows > columns for rows, columns in zip(queries.seqlen_py, keys.seqlen_py, strict=True)):
                return attention(q, k, v, mask=self.is_visible(q.shape[2], k.shape[2], q.device), **options)
            kv_len = queries.seqlen.to(q.device)
        q, k, v = (rows[0].transpose(0, 1) for rows in (q, k, v))
        starts = queries.seqstart.to(q.device), keys.seqstart.to(q.device)
        bounds = queries.max_seqlen, keys.padding or keys.max_seqlen
        out = varlen_attention(q, k, v, *starts, *bounds, kv_len=kv_len, window_size=self.sides(), **options)
        return out.transpose(0, 1).unsqueeze(0)

    def to(self, device: Any) -> Any:
        return replace(self, q_seqinfo=self.q_seqinfo.to(device), k_seqinfo=self.k_seqinfo.to(device))


def _sequences(
    q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None, device: Any, padding: int | None = None
) -> tuple[Sequences, Sequences]:
    queries = Sequences.of("q_seqlen", q_seqlen, device)
    if kv_seqlen is not None and len(kv_seqlen) != len(q_seqlen):
        raise ValueError(f"kv_seqlen has {len(kv_seqlen)} entries, but it must match q_seqlen's {len(q_seqlen)}")
    return queries, queries if kv_seqlen is None else Sequences.of("kv_seqlen", kv_seqlen, device, padding)


def _lengths_of(batches: Sequence[Tensor]) -> list[int]:
    return [batch.shape[1] for batch in batches for _ in range(batch.shape[0])]


def _end_to_end(batches: Sequence[Tensor]) -> Tensor:
    return torch.cat([batch.flatten(0, 1) for batch in batches]).unsqueeze(0)


@dataclass
class BlockDiagonalMask(_BlockDiagonal):
    _batch_sizes: Sequence[int] | None = None

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: Any = None
    ) -> Any:
        return cls(*_sequences(q_seqlen, kv_seqlen, device))

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple[Any, Tensor]:
        """Lays batches [B, T, ...] of different lengths end to end. `split` undoes that."""
        sequences = _sequences(_lengths_of(tensors), None, tensors[0].device)
        return cls(*sequences, [len(batch) for batch in tensors]), _end_to_end(tensors)

    @classmethod
    def from_tensor_lists_qkv(
        cls, tensors_q: Sequence[Tensor], tensors_k: Sequence[Tensor], tensors_v: Sequence[Tensor] | None = None
    ) -> tuple[Any, Tensor, Tensor, Tensor | None]:
        sequences = _sequences(_lengths_of(tensors_q), _lengths_of(tensors_k), tensors_q[0].device)
        mask = cls(*sequences, [len(batch) for batch in tensors_q])
        values = None if tensors_v is None else _end_to_end(tensors_v)
        return mask, _end_to_end(tensors_q), _end_to_end(tensors_k), values

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    split = split_queries

    def _as(self, kind: type, *window_size: int) -> Any:
        return kind(self.q_seqinfo, self.k_seqinfo, self._batch_sizes, *window_size)

    def make_causal(self) -> Any:
        return self._as(BlockDiagonalCausalMask)

    def make_causal_from_bottomright(self) -> Any:
        return self._as(BlockDiagonalCausalFromBottomRightMask)

    def make_local_attention(self, window_size: int) -> Any:
        return self._as(BlockDiagonalCausalLocalAttentionMask, window_size)

    def make_local_attention_from_bottomright(self, window_size: int) -> Any:
        return self._as(BlockDiagonalCausalLocalAttentionFromBottomRightMask, window_size)


class BlockDiagonalCausalMask(_Causal, BlockDiagonalMask):
    from_top_left = True


class BlockDiagonalCausalFromBottomRightMask(_Causal, BlockDiagonalMask):
    pass


@dataclass
class BlockDiagonalCausalLocalAttentionMask(_CausalLocal, BlockDiagonalCausalMask):
    _window_size: int = 0


@dataclass
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(_CausalLocal, BlockDiagonalCausalFromBottomRightMask):
    _window_size: int = 0


class BlockDiagonalPaddedKeysMask(_BlockDiagonal):
    """Each sequence of keys has `kv_padding` slots, of which the first `kv_seqlen` count."""

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        causal_diagonal: Any = None,  # xformers too has stopped reading it
        *,
        device: Any = None,
    ) -> Any:
        return cls(*_sequences(q_seqlen, kv_seqlen, device, kv_padding))

    def make_local_attention(self, window_left: int, window_right: int) -> Any:
        return BlockDiagonalLocalAttentionPaddedKeysMask(self.q_seqinfo, self.k_seqinfo, window_left, window_right)


class BlockDiagonalCausalWithOffsetPaddedKeysMask(_Causal, BlockDiagonalPaddedKeysMask):
    pass


@dataclass
class BlockDiagonalLocalAttentionPaddedKeysMask(_Local, BlockDiagonalPaddedKeysMask):
    window_left: int
    window_right: int

    @classmethod
    def from_seqlens_local(
        cls, q_seqlen: Sequence[int], kv_padding: int, kv_seqlen: Sequence[int], window_left: int, window_right: int
    ) -> Any:
        return cls(*_sequences(q_seqlen, kv_seqlen, None, kv_padding), window_left, window_right)


@dataclass
class BlockDiagonalCausalLocalAttentionPaddedKeysMask(_CausalLocal, BlockDiagonalPaddedKeysMask):
    _window_size: int

    @classmethod
    def from_seqlens_local(
        cls, q_seqlen: Sequence[int], kv_padding: int, kv_seqlen: Sequence[int], window_size: int
    ) -> Any:
        return cls(*_sequences(q_seqlen, kv_seqlen, None, kv_padding), window_size)
