"""The keys and values of a quantised cache, on their way to the kernels."""

from typing import Any

from torch import Tensor

from .._arguments import as_stored
from .._attention import op_arguments, run_attention
from .._inference_only import depending_on
from .._padding import padded, trimmed
from ._opaque import Opaque


class Codes(Opaque):
    """It describes itself as the tensor that it stands for would, since models look at that."""

    offence = "works on its cached keys or values itself, so it cannot use a quantised hf.Cache"
    fm_attn_out_of_order = False  # see OUT_OF_ORDER

    def __init__(self, model_type: str, codes: Tensor, exponents: Tensor, head_size: int, like: Tensor) -> None:
        """`like` has the rows' dtype, and requires a gradient if storage has cut theirs off."""
        self.model_type, self.codes, self.exponents, self.like = model_type, codes, exponents, like
        self.shape = (*codes.shape[:3], head_size)
        self.dtype, self.device = like.dtype, codes.device

    def to(self, *arguments: Any, **keywords: Any) -> "Codes":
        """Layers that share their keys ask for them on their own device."""
        if self.like.to(*arguments, **keywords) is not self.like:
            self._refuse()
        return self


def query_for(keys: Codes, query: Tensor) -> Tensor:
    return padded("query", as_stored(query, keys.like), keys.shape[3])


def attend_codes(q: Tensor, keys: Codes, values: Codes, scale: float | None, **options: Any) -> Tensor:
    scale = keys.shape[3] ** -0.5 if scale is None else scale  # not the padded size's
    exponents = keys.exponents, values.exponents
    arguments = op_arguments(q, keys.codes, values.codes, scale=scale, exponents=exponents, **options)
    out: Tensor = depending_on(trimmed(run_attention(arguments), values.shape[3]), keys.like)
    return out
