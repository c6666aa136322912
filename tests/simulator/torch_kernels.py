"""Prepares PyTorch's own Metal attention kernels for the simulator, and judges their results."""

import re
import struct

import torch

TYPES = {torch.float32: "float", torch.float16: "half", torch.bfloat16: "bfloat", torch.bool: "bool"}
BATCH, HEADS, KV_HEADS = 2, 2, 1


def header(path):
    """Without its includes, and with its hundreds of instantiations switched off."""
    text = path.read_text(encoding="ascii", errors="ignore")
    text = re.sub(r"(?m)^#(include|pragma once).*", "", text)
    text = re.sub(r"(?mi)^(?=#define instantiate_)", "#if 0\n", text, count=1)
    if "#if 0\n" in text:
        text = "#endif\n#else".join(text.rsplit("#else", 1))
    return f'#line 1 "{path.name}"\n{text}'


def entry(text, kernel, template_arguments, query, mask):
    """A plain kernel named `entry` that calls one instantiation of a kernel in `text`, and has its signature."""
    parameters = re.search(rf"(?s)\bvoid\s+{kernel}\((.*?\]\])\) \{{", text)[1]
    names = ", ".join(re.findall(r"(\w+) \[\[", parameters))
    arguments = ", ".join(["T", *(str(argument).lower() for argument in template_arguments)])
    return f"""
    using T = {TYPES[query.dtype]};
    using MaskType = {"float" if mask is None else TYPES[mask.dtype]};
    kernel void entry({parameters}) {{ {kernel}<{arguments}{"" if mask is None else ", MaskType"}>({names}); }}
    """


def packed(layout, *values):
    return torch.tensor(list(struct.pack(layout, *values)), dtype=torch.uint8).to("mps")


def make_problem(dtype, tokens, keys, dim, mask_dtype):
    q = (2 * torch.randn(BATCH, HEADS, tokens, dim)).to(dtype)
    k, v = (torch.randn(BATCH, KV_HEADS, keys, dim).to(dtype) for _ in range(2))
    noise = torch.randn(BATCH, HEADS, tokens, keys)
    mask = None if mask_dtype is None else noise > -0.5 if mask_dtype == torch.bool else noise.to(mask_dtype)
    return q, k, v, mask


def assert_is_attention(out, q, k, v, mask, causal):
    if mask is not None and mask.is_floating_point():
        mask = mask.double()
    exact = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), mask, is_causal=causal, enable_gqa=True
    )
    # The kernels round the scaled queries, or the partial results, to the inputs' type.
    bound = max(2 * torch.finfo(q.dtype).eps, 2e-6) * exact.abs().max()
    assert (out.cpu().double() - exact).abs().max() <= bound
