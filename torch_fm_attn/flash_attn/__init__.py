"""flash-attn 2's interface, on our kernels. Tensors are [B, T, H, D], with the tokens before the heads."""

from .._stand_ins import install_as
from . import bert_padding, flash_attn_interface, layers, ops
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
    "layers",
    "ops",
]

__version__ = "2.7.4"  # of the interface, which callers compare to choose their arguments


def install() -> bool:
    """Makes `import flash_attn` find this package, unless it would find another. Returns whether it now finds ours."""
    return install_as("flash_attn")
