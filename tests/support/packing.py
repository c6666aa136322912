"""Packed inputs for `varlen_attention`, and the check of its results one sequence at a time."""

import itertools
import math

import torch

import torch_fm_attn as fa
from support import assert_accurate, guarded, make_inputs, on_device


def starts_of(lengths, dtype=torch.int32):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=dtype)


def packed_inputs(heads, query_counts, key_counts, spare=0, **options):
    """`spare` more tokens follow the last sequence, and their keys and values are NaN."""
    inputs = make_inputs(heads, sum(query_counts) + spare, sum(key_counts) + spare, batch=1, **options)
    q, k, v = (tensor[0].transpose(0, 1).contiguous() for tensor in inputs)
    k[sum(key_counts) :] = v[sum(key_counts) :] = math.nan
    return q, k, v


def batched(rows):
    return rows.cpu().transpose(0, 1)[None]


def each_sequence(query_counts, key_counts, options):
    """Gives its slice of the queries, its slice of the keys, and the reference's options for it.

    The query tokens past the last sequence come last, as one with no keys.
    """
    starts = starts_of(query_counts), starts_of(key_counts)
    for index in range(len(query_counts)):
        own = options | {"first_batch": index}
        for name, rank in (("kv_len", 1), ("alibi_slopes", 2)):
            if torch.is_tensor(options.get(name)) and options[name].dim() == rank:
                own[name] = options[name][index]
        yield *(slice(*bounds[index : index + 2].tolist()) for bounds in starts), own
    yield slice(sum(query_counts), None), slice(0), {"sinks": options.get("sinks")}


def attend_packed(q, k, v, query_counts, key_counts, **options):
    starts = starts_of(query_counts).to(q.device), starts_of(key_counts, torch.int64).to(q.device)
    longest = max(query_counts, default=0), max(key_counts, default=0)
    return fa.varlen_attention(q, k, v, *starts, *longest, return_lse=True, **options)


def assert_accurate_packed(out, lse, q, k, v, query_counts, key_counts, **options):
    assert (out.shape, lse.shape) == ((*q.shape[:2], v.shape[2]), (q.shape[1], len(q)))
    for queries, keys, own in each_sequence(query_counts, key_counts, options):
        inputs = batched(q[queries]), batched(k[keys]), batched(v[keys])
        assert_accurate(batched(out[queries]), *inputs, lse.cpu()[None, :, queries], **own)


def check_varlen(device, q, k, v, *counts, **options):
    inputs = (guarded(tensor, device) for tensor in (q, k, v))
    results = attend_packed(*inputs, *counts, **on_device(options, device, guard=True))
    assert_accurate_packed(*results, q, k, v, *counts, **options)
