"""flash-attn 2's interface, on our kernels. Tensors are [B, T, H, D], with the tokens before the heads."""

import sys
from importlib.util import find_spec

from . import bert_padding, flash_attn_interface
from .flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

__all__ = [
    "bert_padding",
    "flash_attn_func",
    "flash_attn_interface",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "install",
]

__version__ = "2.7.4"  # of the interface, which callers compare to choose their arguments


def install() -> bool:
    """Makes `import flash_attn` find this package, unless it would find another. Returns whether it now finds ours."""
    ours = sys.modules[__name__]
    if "flash_attn" not in sys.modules and find_spec("flash_attn") is None:
        sys.modules["flash_attn"] = ours
        sys.modules["flash_attn.bert_padding"] = bert_padding
        sys.modules["flash_attn.flash_attn_interface"] = flash_attn_interface
    return sys.modules.get("flash_attn") is ours
