"""Continuous batching over a pool of pages: requests join as pages come free, and leave when they are done.

Each step packs the running requests' next tokens, be they a chunk of a prompt or one decoded token, into one pass of
decoder.py's model. Then each request runs alone on stock attention, and the logits are compared.
"""

import argparse
import itertools
import math
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import torch
from decoder import HEAD_DIM, KV_HEADS, LAYERS, TOLERANCE, VOCABULARY, Decoder, StockCache, run
from torch import Tensor

import torch_fm_attn as fa

PAGE_SIZE = 16
CHUNK = 32  # the most tokens of a prompt in one step, so that a long one does not hold up the others


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, and then what has been generated
    final_length: int
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # how many of the tokens are in the pages
    logits: list[Tensor] = field(default_factory=list)  # of each generated token

    @property
    def pages_needed(self) -> int:
        return math.ceil(self.final_length / PAGE_SIZE)


class Batch:
    """One step's tokens, end to end, and where their keys and values go. All layers share it."""

    def __init__(self, requests: list[Request], device: torch.device) -> None:
        def tensor(values: list) -> Tensor:
            return torch.tensor(values, dtype=torch.int32).to(device)

        self.spans = [range(each.cached, min(each.cached + CHUNK, len(each.tokens))) for each in requests]
        places = [(each, position) for each, span in zip(requests, self.spans, strict=True) for position in span]
        self.tokens = tensor([each.tokens[position] for each, position in places])
        self.page_of_token = tensor([[each.pages[position // PAGE_SIZE]] for each, position in places])
        self.slot_of_token = tensor([position % PAGE_SIZE for _, position in places])
        self.starts = tensor([0, *itertools.accumulate(map(len, self.spans))])
        self.lengths = tensor([span.stop for span in self.spans])
        width = max(len(each.pages) for each in requests)
        self.block_table = tensor([each.pages + [-1] * (width - len(each.pages)) for each in requests])

    def attend(self, pool: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The model gives [1, heads, tokens, D]. For the append, each token is a batch row with one page."""
        keys, values = pool
        new_keys, new_values = k.transpose(0, 2), v.transpose(0, 2)
        fa.append_kv(keys, values, new_keys, new_values, self.slot_of_token, block_table=self.page_of_token)
        longest = max(map(len, self.spans)), max(span.stop for span in self.spans)
        options: dict = {"block_table": self.block_table, "kv_len": self.lengths, "causal": True}
        out = fa.varlen_attention(q[0].transpose(0, 1), keys, values, self.starts, None, *longest, **options)
        return out.transpose(0, 1)[None]


def step(model: Decoder, pools: Tensor, requests: list[Request]) -> None:
    batch = Batch(requests, pools.device)
    x = model.embed(batch.tokens)[None]
    for block, pool in zip(model.blocks, pools, strict=True):
        x = block(x, partial(batch.attend, pool))
    logits = model.head(x[0, batch.starts[1:] - 1]).cpu()
    for request, span, row in zip(requests, batch.spans, logits, strict=True):
        request.cached = span.stop
        if request.cached == len(request.tokens):
            request.logits.append(row)
            request.tokens.append(int(row.argmax()))


def serve(model: Decoder, pools: Tensor, requests: list[Request]) -> Iterator[list[Request]]:
    """`pools` is [layers, 2, pages, Hkv, page size, D]. Yields each step's requests."""
    free, waiting = list(range(pools.shape[2])), deque(requests)
    running: list[Request] = []
    while waiting or running:
        # A request gets all its pages at once, so none runs out halfway.
        while waiting and waiting[0].pages_needed <= len(free):
            running.append(joining := waiting.popleft())
            joining.pages = [free.pop() for _ in range(joining.pages_needed)]
        if not running:
            raise ValueError(f"a request needs {waiting[0].pages_needed} pages, but the pool has only {len(free)}")
        step(model, pools, running)
        yield running
        free += [page for each in running if len(each.tokens) == each.final_length for page in each.pages]
        running = [each for each in running if len(each.tokens) < each.final_length]


def logits_alone(model: Decoder, request: Request, device: torch.device) -> Tensor:
    tokens, prompt = torch.tensor([request.tokens[:-1]]).to(device), len(request.tokens) - len(request.logits)
    return run(model, tokens, prompt, lambda: StockCache(tokens.shape[1], device))[0].cpu()


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    best = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    parser.add_argument("--device", type=torch.device, default=best)
    parser.add_argument("--requests", type=int, default=12)
    parser.add_argument("--pages", type=int, default=20, help=f"in the pool, of {PAGE_SIZE} tokens each")
    options = parser.parse_args()
    if min(options.requests, options.pages) < 1:
        parser.error("--requests and --pages must be at least 1")

    torch.manual_seed(0)
    model = Decoder().to(options.device)
    pools = torch.empty(LAYERS, 2, options.pages, KV_HEADS, PAGE_SIZE, HEAD_DIM, device=options.device)
    prompts, answers = (torch.randint(2, maximum, (options.requests,)).tolist() for maximum in (100, 12))
    requests = [
        Request(torch.randint(VOCABULARY, (prompt,)).tolist(), prompt + answer)
        for prompt, answer in zip(prompts, answers, strict=True)
    ]
    for number, running in enumerate(serve(model, pools, requests)):
        progress = (f"#{requests.index(each)} {each.cached}" for each in running)
        print(f"step {number:3}, tokens cached: {', '.join(progress)}")

    differences = [torch.stack(each.logits) - logits_alone(model, each, options.device) for each in requests]
    difference = torch.cat(differences).abs().max().item()
    if not difference <= TOLERANCE:
        sys.exit(f"The logits DISAGREE with those of each request alone: the largest difference is {difference:.1e}.")
    print(f"The logits agree with those of each request alone: the largest difference is {difference:.1e}.")


if __name__ == "__main__":
    main()
