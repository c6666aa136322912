"""Decodes over one long KV cache that is dealt out among several ranks, and checks the result against float64.

Run alone, it starts its ranks on this machine. Under `torchrun` it is one rank, on any number of machines.
"""

import argparse
import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch import Tensor

import torch_fm_attn as fa

HEADS, KV_HEADS, HEAD_DIM = 8, 2, 64
TOLERANCE = 1e-4


def from_every_rank(tensor: Tensor) -> list[Tensor]:
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return parts


class ShardedCache:
    """Token i lives on rank i % ranks, so the shards stay level as the sequence grows. No key or value ever travels."""

    def __init__(self, capacity: int) -> None:
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self.shard = fa.KVCache(1, KV_HEADS, HEAD_DIM, capacity=-(-capacity // self.ranks))
        self.length = 0

    def append(self, k: Tensor, v: Tensor) -> None:
        mine = slice((self.rank - self.length) % self.ranks, None, self.ranks)
        self.shard.append(k[:, :, mine], v[:, :, mine])
        self.length += k.shape[2]

    def attend(self, q: Tensor) -> Tensor:
        """`q` is the newest token alone. It sees every key, so positions that are local to a shard do no harm."""
        out, lse = self.shard.attend(q, return_lse=True)
        return fa.merge_attention(from_every_rank(out), from_every_rank(lse))[0]


def decode(prompt: int, steps: int) -> None:
    # These stand in for a model that every rank runs. Only the check needs all the keys in one place.
    torch.manual_seed(0)
    queries = 4 * torch.randn(steps, 1, HEADS, 1, HEAD_DIM)
    k, v = torch.randn(2, 1, KV_HEADS, prompt + steps, HEAD_DIM)

    cache = ShardedCache(prompt + steps)
    cache.append(k[:, :, :prompt], v[:, :, :prompt])
    errors = []
    for end, q in enumerate(queries, start=prompt + 1):
        cache.append(k[:, :, end - 1 : end], v[:, :, end - 1 : end])
        expected, _ = fa.reference.attention(q, k[:, :, :end], v[:, :, :end])
        errors.append((cache.attend(q) - expected).abs().max())

    held = [int(length) for length in from_every_rank(cache.shard.length)]
    error = torch.stack(errors).max().item()
    if not error <= TOLERANCE:
        sys.exit(f"Rank {cache.rank} is {error:.1e} from float64 attention over the whole cache.")
    if cache.rank == 0:
        print(f"The ranks hold {held} of {cache.length} tokens.")
        print(f"The merged outputs agree with float64 attention over the whole cache, to {error:.1e}.")


def run_rank(rank: int, ranks: int, meeting_place: str, options: argparse.Namespace) -> None:
    dist.init_process_group("gloo", init_method=meeting_place, rank=rank, world_size=ranks)
    decode(options.prompt, options.steps)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2, help="how many to start, unless torchrun has")
    parser.add_argument("--prompt", type=int, default=32768, help="tokens in the cache before decoding")
    parser.add_argument("--steps", type=int, default=8)
    options = parser.parse_args()
    if options.ranks < 1 or options.steps < 1 or options.prompt < 0:
        parser.error("--ranks and --steps must be at least 1, and --prompt at least 0")

    if dist.is_torchelastic_launched():
        run_rank(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), "env://", options)
        return
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (options.ranks, f"file://{folder}/ranks", options), nprocs=options.ranks)


if __name__ == "__main__":
    main()
