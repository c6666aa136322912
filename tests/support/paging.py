"""Dense keys and values scattered over a pool of pages, and the definition of rotary embedding."""

import math

import torch

from support import guarded

DEAD_ENTRIES = [-1, 2**31 - 1, -(2**31), 10**6]


def ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32).to(device)


def paged(k, v, lengths, page_size):
    """Gives pools for k and v [B, Hkv, S, D], and their table, which has a dead column to spare.

    The pages are shuffled. Free pages and slots past a row's length hold NaN, and dead entries name no page.
    """
    columns = math.ceil(k.shape[2] / page_size) + 1
    free = torch.randperm(len(k) * columns).tolist()
    pools = [rows.new_full((len(free), rows.shape[1], page_size, rows.shape[3]), math.nan) for rows in (k, v)]
    table = ints(DEAD_ENTRIES)[torch.randint(len(DEAD_ENTRIES), (len(k), columns))]
    for row, length in enumerate(lengths):
        for column, first in enumerate(range(0, length, page_size)):
            table[row, column] = page = free.pop()
            count = min(page_size, length - first)
            for pool, rows in zip(pools, (k, v), strict=True):
                pool[page, :, :count] = rows[row, :, first : first + count]
    return *pools, table


def erase(pools, table, starts, ends):
    """Copies of the pools, with NaN in each row's slots from its start to its end."""
    erased, page_size = [pool.clone() for pool in pools], pools[0].shape[2]
    for row, span in enumerate(map(range, starts, ends)):
        for pool in erased:
            pool[table[row, [slot // page_size for slot in span]], :, [slot % page_size for slot in span]] = math.nan
    return erased


def tokens_outside(pool, device):
    """A guarded copy in flash-attn's layout, viewed as ours."""
    return guarded(pool.transpose(1, 2), device).transpose(1, 2)


def angle_tables(positions, pairs, dtype=torch.float32):
    angles = torch.rand(positions, pairs) * 2 * math.pi
    return angles.cos().to(dtype), angles.sin().to(dtype)


def rotated(rows, cos, sin, positions, interleaved):
    """Rows [B, heads, T, D] at positions [B, T], in float64: each pair is a complex number, times cos + i sin."""
    pairs, result = cos.shape[1], rows.double().clone()
    x, y = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    turned = (
        torch.complex(result[..., x], result[..., y]) * torch.complex(cos.double(), sin.double())[positions][:, None]
    )
    result[..., x], result[..., y] = turned.real, turned.imag
    return result


def assert_rounded_from(actual, exact):
    """For products of numbers up to 1, summed in float32 and rounded once. NaN must lie in the same places."""
    rtol = torch.finfo(actual.dtype).eps / 2
    torch.testing.assert_close(actual.cpu().double(), exact, rtol=rtol, atol=2**-22, equal_nan=True)
