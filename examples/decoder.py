"""A small decoder with random weights reads a prompt and decodes, once with stock attention and once with ours."""

import argparse
import os
import sys
import time
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_fm_attn as fa

LAYERS, WIDTH, VOCABULARY = 2, 256, 512
HEADS, KV_HEADS, HEAD_DIM = 16, 2, 128
TOLERANCE = 1e-3  # on float32 logits

Cache = Callable[[Tensor, Tensor, Tensor], Tensor]  # appends k and v, then attends q


class StockCache:
    """The same with stock SDPA, and buffers that are likewise written in place."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.keys, self.values = torch.empty(2, 1, KV_HEADS, capacity, HEAD_DIM, device=device)
        self.length = 0

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        start, self.length = self.length, self.length + k.shape[2]
        self.keys[:, :, start : self.length], self.values[:, :, start : self.length] = k, v
        k, v = self.keys[:, :, : self.length], self.values[:, :, : self.length]
        return F.scaled_dot_product_attention(q, k, v, is_causal=start == 0, enable_gqa=True)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_DIM))
        self.project = nn.Linear(HEADS * HEAD_DIM, WIDTH)
        self.mlp = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x: Tensor, cache: Cache) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2).split([HEADS, KV_HEADS, KV_HEADS], dim=1)
        # Random weights attend almost evenly, which would hide a wrong score. Larger queries attend sharply.
        x = x + self.project(cache(8 * q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens: Tensor, caches: Sequence[Cache]) -> Tensor:
        """The last token's logits."""
        x = self.embed(tokens)
        for block, cache in zip(self.blocks, caches, strict=True):
            x = block(x, cache)
        return self.head(x[:, -1])


def run(model: Decoder, tokens: Tensor, prompt: int, make_cache: Callable[[], Cache]) -> tuple[Tensor, float, float]:
    """The logits of every step, the prompt's time and the time per decoded token, in milliseconds."""

    def now() -> float:
        torch.get_device_module(tokens.device).synchronize()
        return 1000 * time.perf_counter()

    caches = [make_cache() for _ in range(LAYERS)]
    start = now()
    logits = [model(tokens[:, :prompt], caches)]
    prefilled = now()
    logits += [model(token, caches) for token in tokens[:, prompt:].split(1, dim=1)]
    return torch.cat(logits), prefilled - start, (now() - prefilled) / (tokens.shape[1] - prompt)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    best = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    parser.add_argument("--device", type=torch.device, default=best)
    parser.add_argument("--prompt", type=int, default=4096, help="tokens in the prompt")
    parser.add_argument("--steps", type=int, default=64, help="tokens to decode")
    options = parser.parse_args()
    device, prompt, total = options.device, options.prompt, options.prompt + options.steps
    if min(prompt, options.steps) < 1:
        parser.error("--prompt and --steps must be at least 1")
    simulated = device.type == "mps" and os.environ.get("FM_ATTN_SIMULATED") == "1"

    torch.manual_seed(0)
    model = Decoder().to(device)
    tokens = torch.randint(VOCABULARY, (1, total)).to(device)
    caches: dict[str, Callable[[], Cache]] = {
        "stock SDPA": lambda: StockCache(total, device),
        "torch_fm_attn": lambda: fa.KVCache(1, KV_HEADS, HEAD_DIM, total, device=device),
    }
    print(f"{LAYERS} layers, {HEADS}/{KV_HEADS} heads of {HEAD_DIM}, float32, on {'simulated ' * simulated}{device}")
    print(f"{prompt} prompt tokens, then {options.steps} decode steps\n")
    logits = []
    for name, make_cache in caches.items():
        with torch.inference_mode():
            logits.append(run(model, tokens, prompt, make_cache)[0])  # this run also compiles the kernels
            if not simulated:
                _, prefill, step = run(model, tokens, prompt, make_cache)
                print(f"{name:14} prefill {prefill:8.1f} ms    decode {step:6.2f} ms per token")

    difference = (logits[0] - logits[1]).abs().max().item()
    if not difference <= TOLERANCE:
        sys.exit(f"The logits DISAGREE: the largest difference is {difference:.1e}.")
    print(f"The logits agree: the largest difference is {difference:.1e}.")


if __name__ == "__main__":
    main()
