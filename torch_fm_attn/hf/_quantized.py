"""The keys and values of a quantized cache, on their way to the kernels."""

from typing import Any

from torch import Tensor

from ._opaque import Opaque


class Quantized(Opaque):
    """It describes itself as the tensor that it stands for would, since models look at that."""

    offence = "works on its cached keys or values itself, so it cannot use a quantized hf.Cache"
    fm_attn_out_of_order = False  # see OUT_OF_ORDER

    def __init__(self, model_type: str, stored: Tensor, exponents: Tensor | None, head_size: int, like: Tensor) -> None:
        """`like` has the rows' dtype, and requires a gradient if storage has cut theirs off."""
        self.model_type, self.stored, self.exponents, self.like = model_type, stored, exponents, like
        self.shape = (*stored.shape[:3], head_size)
        self.dtype, self.device = like.dtype, stored.device

    def to(self, *arguments: Any, **keywords: Any) -> "Quantized":
        """Layers that share their keys ask for them on their own device."""
        if self.like.to(*arguments, **keywords) is not self.like:
            self._refuse()
        return self
