"""Decoding repeats one step, whose checks and arguments would take longer to make again than a short kernel runs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._attention import attention_op, output_only_op
from ._slots import append_op

_NAMES = [argument.name for argument in attention_op._schema.arguments]
_KV_LEN, _EXPONENTS = _NAMES.index("kv_len"), _NAMES.index("k_exponents")


def kind_of(q: Tensor, k: Tensor, buffers: dict[str, Any]) -> tuple[Any, ...]:
    """If this matches a step that passed, and the append accepts k and v, the attention cannot refuse q."""
    return q.shape, k.shape, q.dtype, k.dtype, q.device, k.device, buffers["_number"].dtype


class UsualStep(NamedTuple):
    """A cache's last eager step without options. It holds no tensor, so the cache is free to replace its buffers."""

    kind: tuple[Any, ...] = ()
    tokens: int = 0
    last_start: int = -1  # from a greater length, the tokens would not fit
    is_ring: bool = False
    before_kv_len: tuple[Any, ...] = ()  # the attention's arguments, apart from the tensors
    after_kv_len: tuple[Any, ...] = ()

    @classmethod
    def of(cls, kind: tuple[Any, ...], room: int, is_ring: bool, arguments: tuple[Any, ...]) -> "UsualStep":
        tokens = kind[1][2]
        return cls(kind, tokens, room - tokens, is_ring, arguments[3:_KV_LEN], arguments[_KV_LEN + 1 : _EXPONENTS])

    def repeat(self, q: Tensor, k: Tensor, v: Tensor, buffers: dict[str, Any], length: int) -> Tensor:
        """For tensors that require no gradient."""
        _, tokens, _, is_ring, before, after = self
        keys, values, key_exponents = buffers["keys"], buffers["values"], buffers["key_exponents"]
        exponents = () if key_exponents is None else (key_exponents, buffers["value_exponents"])
        with torch._C._AutoDispatchBelowAutograd():  # as in call_op
            append_op._op(k, v, keys, values, length, None, is_ring, buffers["length"], *exponents)
        out: Tensor = output_only_op(q, keys, values, *before, length + tokens, *after, *exponents)
        return out
