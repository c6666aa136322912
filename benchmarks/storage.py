"""Workloads whose keys and values lie in pages, in a ring, in rows of their own lengths, or in one latent tensor."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_fm_attn import KVView
from torch_fm_attn._tuner.workload import Inputs, Workload

_PAGE_SIZE = 16
_LATENT_VALUE_DIM = 512


@dataclass(frozen=True)
class Paged(Workload):
    """The pages lie in random order."""

    storage: str = "paged"

    def stored(self, inputs: Inputs) -> Inputs:
        q, k, v = inputs
        order = torch.randperm(self.batch * self.keys // _PAGE_SIZE, device=q.device)
        pools = (rows.unflatten(2, (-1, _PAGE_SIZE)).transpose(1, 2).flatten(0, 1)[order] for rows in (k, v))
        return q, *(pool.contiguous() for pool in pools), order.argsort().int().view(self.batch, -1)

    def view(self, k: Tensor, v: Tensor, *block_table: Tensor) -> KVView:
        return KVView(k, v, self.keys, block_table[0])


@dataclass(frozen=True)
class Ring(Workload):
    """It has wrapped a third of the way."""

    storage: str = "ring"

    def stored(self, inputs: Inputs) -> Inputs:
        q, k, v = inputs
        return q, k.roll(self.keys // 3, 2), v.roll(self.keys // 3, 2)

    def view(self, k: Tensor, v: Tensor, *others: Tensor) -> KVView:
        return KVView(k, v, self.keys * 4 // 3, ring=True)


@dataclass(frozen=True)
class Rows(Workload):
    """Each row has a length of its own on the device. They are spread evenly from `shortest` to all the keys."""

    storage: str = "rows"
    shortest: int = 1

    def stored(self, inputs: Inputs) -> Inputs:
        return *inputs, torch.linspace(self.shortest, self.keys, self.batch).round().int().to(inputs[0].device)

    def view(self, k: Tensor, v: Tensor, *lengths: Tensor) -> KVView:
        return KVView(k, v, lengths[0])

    @property
    def kv_bytes(self) -> int:
        return super().kv_bytes * (self.shortest + self.keys) // (2 * self.keys)


@dataclass(frozen=True)
class Latent(Workload):
    """As in DeepSeek's decode, the values are the keys' first columns. The dense inputs hold them twice."""

    storage: str = "latent"

    @property
    def kv_bytes(self) -> int:
        return super().kv_bytes // 2

    def input_sets(self, device: str) -> list[Inputs]:
        return [(q, k, k[..., :_LATENT_VALUE_DIM].clone()) for q, k, _ in super().input_sets(device)]

    def stored(self, inputs: Inputs) -> Inputs:
        q, k, _ = inputs
        return q, k, k[..., :_LATENT_VALUE_DIM]
