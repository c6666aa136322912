"""Packed inputs for `varlen_attention`, and the check of its results one sequence at a time."""

import itertools
import math

import torch
from support import assert_accurate, guarded, make_inputs, on_device

import torch_fm_attn as fa


def starts_of(lengths, dtype=torch.int32):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=dtype)


def packed_inputs(heads, query_counts, key_counts, spare=0, **options):
    """`spare` more tokens follow the last sequence, and their keys and values are NaN."""
    inputs = make_inputs(heads, sum(query_counts) + spare, sum(key_counts) + spare, batch=1, **options)
    q, k, v = (tensor[0].transpose(0, 1).contiguous() for tensor in inputs)
    k[sum(key_counts) :] = v[sum(key_counts) :] = math.nan
    return q, k, v


def check_varlen(device, q, k, v, query_counts, key_counts, **options):
    starts = starts_of(query_counts), starts_of(key_counts, torch.int64)
    out, lse = fa.varlen_attention(
        *(guarded(tensor, device) for tensor in (q, k, v)),
        *(tensor.to(device) for tensor in starts),
        *(max(query_counts, default=0), max(key_counts, default=0)),
        return_lse=True,
        **on_device(options, device, guard=True),
    )
    assert (out.shape, lse.shape) == ((*q.shape[:2], v.shape[2]), (q.shape[1], len(q)))
    assert not out[sum(query_counts) :].cpu().any()

    def batched(rows, span):
        return rows.cpu()[span].transpose(0, 1)[None]

    for index in range(len(query_counts)):
        queries, keys = (slice(*bounds[index : index + 2].tolist()) for bounds in starts)
        own = options.copy()
        for name, rank in (("kv_len", 1), ("alibi_slopes", 2)):
            if torch.is_tensor(options.get(name)) and options[name].dim() == rank:
                own[name] = options[name][index]
        inputs = batched(q, queries), batched(k, keys), batched(v, keys)
        assert_accurate(batched(out, queries), *inputs, lse.cpu()[None, :, queries], **own)
