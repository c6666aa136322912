"""Small functions that between them call every operation that a score function may."""

import math

import numpy as np
import torch
import torch.nn.functional as F

BOUND = 1 + 2**-10  # no score meets it, since PyTorch's releases differ in clamp's gradient there


def operands(score, b, h, q_idx, kv_idx):
    return score, abs(score) + 1, (q_idx - kv_idx) % 9 - 4, (kv_idx + b) % 4 * 2 - 3


def in_place(x, y, i, j):
    total = x.clone()
    alias = total
    alias += i
    alias.clamp_(max=BOUND)
    return total + x


# Of a real x, a real y of at least 1, an integer i, and an integer j that is not 0. Those that jump come first, and get
# operands that every device holds exactly. They also give such results.
JUMPING = {
    "floor": lambda x, y, i, j: x.floor() + i.floor(),
    "ceil": lambda x, y, i, j: torch.ceil(x),
    "round": lambda x, y, i, j: x.round(),
    "trunc": lambda x, y, i, j: x.trunc(),
    "sign": lambda x, y, i, j: x.sign() - i.sign(),
    "remainder": lambda x, y, i, j: x % y + y % math.inf + torch.remainder(x, -y) + i % j,
    "fmod": lambda x, y, i, j: x.fmod(y) + torch.fmod(i, j),
    "floor_divide": lambda x, y, i, j: (x.long() + 0.5) // 0.75 + i // j + 7 // j,
    "div": lambda x, y, i, j: i.div(j, rounding_mode="trunc") - torch.div(i, j, rounding_mode="floor"),
    "lt": lambda x, y, i, j: (x < y) * x + (i <= j) - (i > x).int() + (i >= j).float(),
    "eq": lambda x, y, i, j: torch.where((i == j) | (x != 0), x, -1.5),
    "bitwise_and": lambda x, y, i, j: ((i & j) + (i | 5) - (i ^ j) + ~i) % 5,
    "bitwise_left_shift": lambda x, y, i, j: ((i << 3) + (j >> 1) + (1 << abs(j))) % 7,
    "logical_and": lambda x, y, i, j: torch.logical_and(i, x > 0) + 2 * (i > 0).logical_xor(j > 0),
    "logical_not": lambda x, y, i, j: x.masked_fill(~(i > 0) & torch.logical_or(torch.logical_not(x), j > 1), 2),
    "to": lambda x, y, i, j: x.to(torch.int32) + x.bool().long() + i.to(x.dtype) / 2,
    "isnan": lambda x, y, i, j: (i / i).isnan() * 2 + (j / i).isinf() - (j / i).isfinite().int(),
    "abs": lambda x, y, i, j: x.abs() - abs(i),
    "minimum": lambda x, y, i, j: torch.minimum(x, y) + torch.max(x, -y) + i.maximum(j),
    "clamp": lambda x, y, i, j: x.clamp(-BOUND, BOUND) + i.clamp(min=0) + x.clamp_max(y) + torch.clamp_min(x, BOUND),
    "relu": lambda x, y, i, j: F.relu(x) + F.leaky_relu(x, 0.25) + x * x.detach().clamp(-1, 1),
    "full_like": lambda x, y, i, j: torch.full_like(x, 2) * x + torch.ones_like(i) - i.new_zeros(()),
    "in place": in_place,
    "Python's types": lambda x, y, i, j: (i > 0).to(int) + (j > 0).to(int) + i.to(bool) * i.to(x.device, float),
    "long": lambda x, y, i, j: (i.long() * 3_000_000_019 + 2**40) // (j.long() * 1_000_000_007) % 4,
    "int pow": lambda x, y, i, j: (i**2 + j**3 + 2 ** abs(j)) % 5,
}
SMOOTH = {
    "add": lambda x, y, i, j: torch.add(x, y, alpha=0.5) + (1 - x) * np.float32(0.25) - -y,
    "mul": lambda x, y, i, j: x * y / 4 + x.square() / 8,
    "reciprocal": lambda x, y, i, j: x / y + 2 / y + y.reciprocal() + i / j,
    "sqrt": lambda x, y, i, j: y.sqrt() + torch.rsqrt(y),
    "exp": lambda x, y, i, j: (-y).exp() + torch.exp2(x / 4) + (x / 8).expm1(),
    "log": lambda x, y, i, j: y.log() + y.log2() - y.log10() + torch.log1p(y / 4 - 0.25),
    "sin": lambda x, y, i, j: x.sin() + torch.cos(y),
    "tanh": lambda x, y, i, j: 3 * torch.tanh(x / 3),
    "sigmoid": lambda x, y, i, j: x.sigmoid() + F.silu(x) + F.logsigmoid(x),
    "softplus": lambda x, y, i, j: F.softplus(x, 2),
    "pow": lambda x, y, i, j: y ** (x / 8) + (x / 4) ** 3 + 1.5 ** (-y) + y**-0.5,
}
ALL = JUMPING | SMOOTH
