"""What a macOS build of PyTorch has beyond the hooks in device/: some bindings, and a way into stock attention."""

import warnings

import torch

from . import shaders, stand_in

_library = torch.library.Library("aten", "IMPL")  # its kernels stay registered while it lives


def add_to_torch() -> None:
    torch._C._has_mps = True
    torch._C._mps_get_name = lambda: stand_in.library().simulator_gpu_name().decode()
    torch._C._mps_get_core_count = lambda: stand_in.library().simulator_gpu_cores()
    torch.mps.compile_shader = shaders.ShaderLibrary
    stock = torch.library.get_kernel("aten::scaled_dot_product_attention", "CPU")

    def attention(keyset, query, *arguments, **options):
        if query.is_mps:
            return _unfused_attention(query, *arguments, **options)
        return stock.call_boxed(keyset, query, *arguments, **options)

    # At the same key as on a Mac, so that an override there takes effect.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _library.impl("scaled_dot_product_attention", attention, "CompositeImplicitAutograd", with_keyset=True)


def _unfused_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: float | bool | None,
) -> torch.Tensor:
    """A Linux build asserts when asked to choose a fused kernel for mps, so this goes straight to the plain one."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
    return torch._scaled_dot_product_attention_math(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]
