"""What users may have stored with a release. Running this under that release's code writes its folder of fixtures.

python tests/released/stored.py FOLDER
"""

import gzip
import io
import math
import sys
from pathlib import Path

import torch
import transformers

import torch_fm_attn as fa
from torch_fm_attn import hf, ops

STORED_TOKENS = 27  # enough to wrap a ring
WINDOW = 6
KINDS = {
    "growing": {},
    "fixed": {"capacity": 40},
    "ring": {"sliding_window": WINDOW, "capacity": 10},
    "int8": {"quantize": "int8"},
    "int8 ring": {"sliding_window": WINDOW, "capacity": 10, "quantize": "int8"},
}
HF_KINDS = {"growing": {}, "fixed": {"capacity": 40}, "int8": {"quantize": "int8"}}


def sequence(start, end, dim=8):
    """q, k and v of some tokens, by a formula, since a generator's numbers may change with PyTorch."""
    shapes = [(2, heads, 64, dim) for heads in (2, 1, 1)]
    whole = [(torch.arange(math.prod(shape)).double() ** 2 * (nth + 0.3)).sin() for nth, shape in enumerate(shapes)]
    return [rows.float().view(shape)[:, :, start:end].contiguous() for rows, shape in zip(whole, shapes, strict=True)]


def filled_cache(kind, dim=8):
    """It has decoded, and has then taken three tokens back."""
    cache = fa.KVCache(2, 1, dim, **KINDS[kind])
    for buffer in cache.buffers():
        buffer.zero_()
    cache.append(*sequence(0, STORED_TOKENS, dim)[1:])
    for token in (61, 62, 63):
        cache(*sequence(token, token + 1, dim))
    cache.rollback(3)
    return cache


def filled_hf_cache(kind):
    """Layer 0 has a sliding window, and layer 1 has none."""
    config = transformers.Gemma2Config(num_hidden_layers=2, sliding_window=WINDOW, attn_implementation="fm_attn")
    cache = hf.Cache(config, **HF_KINDS[kind])
    with torch.no_grad():
        for layer in range(2):
            for span in ((0, STORED_TOKENS - 1), (STORED_TOKENS - 1, STORED_TOKENS)):
                cache.update(*sequence(*span)[1:], layer)
    return cache


class EveryOp(torch.nn.Module):
    def forward(self, q, k, v):
        options = {"window_size": (9, 1), "softcap": 5.0, "sinks": q[0, :, 0, 0], "alibi_slopes": q[0, :, 0, 1]}
        batched = fa.attention(q, k, v, mask=k[:, :, None, :, 0], kv_start=1, return_lse=True, **options)
        starts = torch.arange(3) * q.shape[2]
        packed = (rows.transpose(1, 2).flatten(0, 1) for rows in (q, k, v))
        varlen = fa.varlen_attention(*packed, starts, starts, q.shape[2], q.shape[2], causal=True, **options)

        by_token = [rows.transpose(1, 2) for rows in (q, k, v)]
        caches, angles = [k.new_zeros(2, 16, 1, 8) for _ in "kv"], torch.arange(64.0).view(16, 4)
        rotated = fa.flash_attn.flash_attn_with_kvcache(
            by_token[0], *caches, *by_token[1:], angles.cos(), angles.sin(), torch.tensor([0, 3]), causal=True
        )

        k_cache, v_cache = k[0].clone(), v[0].clone()
        ops.kv_append(by_token[1][1, :2], by_token[2][1, :2], k_cache, v_cache, 1)
        decoded = ops.flash_decode_reduce(*ops.flash_decode(q[0, :, 0], k_cache, v_cache, 4, 1, 16))
        return *batched, varlen, rotated, decoded, ops.flash_prefill(by_token[0][0], k_cache, v_cache, 0)


def exported(module, dynamic_shapes=None):
    program = torch.export.export(module, tuple(sequence(0, 5)), dynamic_shapes=dynamic_shapes)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names the folders of whoever exports
    return program


def write(folder):
    def save(name, saver, content):
        file = io.BytesIO()
        saver(content, file)
        (folder / f"{name.replace(' ', '_')}.gz").write_bytes(gzip.compress(file.getvalue(), mtime=0))

    caches = {(kind, dim): filled_cache(kind, dim) for kind in KINDS for dim in (8, 5)}
    save("caches.pt", torch.save, caches)
    save("hf_caches.pt", torch.save, {kind: filled_hf_cache(kind) for kind in HF_KINDS})
    functions = [getattr(fa, name) for name in fa.__all__ if callable(getattr(fa, name))]
    save("names.pt", torch.save, [*functions, hf.enable, hf.Cache])
    save("every_op.pt2", torch.export.save, exported(EveryOp()))
    any_tokens = [{2: torch.export.Dim("tokens", max=32)}] * 3
    for kind in ("fixed", "int8 ring"):
        save(f"{kind}.pt2", torch.export.save, exported(filled_cache(kind), any_tokens))
    schemas = [getattr(torch.ops.fm_attn, name).default._schema for name in sorted(registered_ops())]
    (folder / "schemas.txt").write_text("".join(f"{schema}\n" for schema in schemas))


def registered_ops():
    names = torch._C._dispatch_get_all_op_names()
    return [name.removeprefix("fm_attn::") for name in names if name.startswith("fm_attn::")]


if __name__ == "__main__":
    write(Path(sys.argv[1]))
