"""Continuous batching with SmolLM2: requests join and leave one batch, and each starts from a saved system prompt.

Each step takes a chunk of the prompt from some rows, one decoded token from others, and nothing from idle ones. At the
end each request runs alone in stock transformers, and the logits are compared. The first run downloads about 270 MB.
"""

import argparse
import sys
import tempfile
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_fm_attn as fa

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM_PROMPT = "You are a helpful assistant. Answer every question in one short sentence."
QUESTIONS = (
    "What is the capital of France?",
    "Why is the sky blue?",
    "Name a large animal that lives in the sea.",
    "Who wrote Hamlet?",
    "What do bees make?",
)
CHUNK = 16  # the most tokens of a prompt in one step, so that a long one does not hold up the other rows
TOLERANCE = 2e-3


class Decoder:
    """A Llama-style model's own modules, around one `KVCache` for each layer."""

    def __init__(self, model: Any, capacity: int) -> None:
        self.model, self.capacity = model, capacity
        angles = torch.arange(capacity, device=model.device)[:, None] * model.model.rotary_emb.inv_freq
        self.rotary = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}

    def new_caches(self, batch: int) -> list[fa.KVCache]:
        sizes = batch, self.model.config.num_key_value_heads, self.model.config.head_dim, self.capacity
        return [fa.KVCache(*sizes, dtype=self.model.dtype, device=self.model.device) for _ in self.model.model.layers]

    def step(self, caches: list[fa.KVCache], chunks: list[list[int]]) -> Tensor:
        """Appends each row's chunk of tokens, which may be empty, and gives the logits that follow it."""
        width, decoder = max(map(len, chunks)), self.model.model
        counts = torch.tensor([len(chunk) for chunk in chunks]).to(self.model.device)
        x = decoder.embed_tokens(
            torch.tensor([chunk + [0] * (width - len(chunk)) for chunk in chunks]).to(counts.device)
        )
        for layer, cache in zip(decoder.layers, caches, strict=True):
            attention, normed = layer.self_attn, layer.input_layernorm(x)
            projections = attention.q_proj, attention.k_proj, attention.v_proj
            q, k, v = (
                project(normed).unflatten(2, (-1, attention.head_dim)).transpose(1, 2) for project in projections
            )
            out = cache(q, k, v, counts=counts, **self.rotary)
            x = x + attention.o_proj(out.transpose(1, 2).flatten(2))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        last = x[torch.arange(len(chunks), device=counts.device), counts - 1]
        logits: Tensor = self.model.lm_head(decoder.norm(last)).cpu()
        return logits


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, and then what has been generated
    cached: int  # how many of them are in the cache
    logits: list[Tensor] = field(default_factory=list)  # of each generated token


def serve(
    decoder: Decoder, system: list[fa.KVCache], requests: list[Request], batch: int, answer: int
) -> Iterator[Request]:
    """Yields each request as it finishes, at the end token or after `answer` tokens."""
    caches, waiting, running = decoder.new_caches(batch), deque(requests), dict[int, Request]()
    while waiting or running:
        if joining := [row for row in range(batch) if row not in running][: len(waiting)]:
            running |= {row: waiting.popleft() for row in joining}
            for cache, prompt in zip(caches, system, strict=True):
                cache.copy_rows(joining, prompt)
        chunks = [running[row].tokens[running[row].cached :][:CHUNK] if row in running else [] for row in range(batch)]
        logits = decoder.step(caches, chunks)
        for row, request in list(running.items()):
            request.cached += len(chunks[row])
            if request.cached < len(request.tokens):
                continue
            request.logits.append(logits[row])
            request.tokens.append(int(logits[row].argmax()))
            if request.tokens[-1] == decoder.model.config.eos_token_id or len(request.logits) == answer:
                yield running.pop(row)


def through_files(caches: list[fa.KVCache], device: torch.device) -> list[fa.KVCache]:
    """A real server would keep the files, and only load them when it starts."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"layer{nth}.safetensors") for nth in range(len(caches))]
        for cache, path in zip(caches, paths, strict=True):
            cache.save(path)
        size = sum(path.stat().st_size for path in paths)
        print(f"The system prompt's {caches[0].num_tokens} tokens take {size:,} bytes.")
        return [fa.KVCache.load(path, device=device) for path in paths]


def largest_difference(model: Any, request: Request) -> float:
    alone = model(torch.tensor([request.tokens[:-1]]).to(model.device)).logits[0, -len(request.logits) :].cpu()
    return float((torch.stack(request.logits) - alone).abs().max())


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    best = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    parser.add_argument("--device", type=torch.device, default=best)
    parser.add_argument("--requests", type=int, default=len(QUESTIONS))
    parser.add_argument("--batch", type=int, default=3, help="how many requests run at once")
    parser.add_argument("--tokens", type=int, default=30, help="the longest answer")
    options = parser.parse_args()
    if min(options.requests, options.batch, options.tokens) < 1:
        parser.error("--requests, --batch and --tokens must be at least 1")

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(options.device)

    def tokens_of(*questions: str) -> list[int]:
        chat = [
            {"role": "system", "content": SYSTEM_PROMPT},
            *({"role": "user", "content": each} for each in questions),
        ]
        return list(tokenizer.apply_chat_template(chat, add_generation_prompt=bool(questions))["input_ids"])

    system_tokens = tokens_of()
    questions = [QUESTIONS[nth % len(QUESTIONS)] for nth in range(options.requests)]
    requests = [Request(tokens_of(question), cached=len(system_tokens)) for question in questions]
    decoder = Decoder(model, capacity=max(len(request.tokens) for request in requests) + options.tokens)
    system = decoder.new_caches(batch=1)
    decoder.step(system, [system_tokens])

    for request in serve(decoder, through_files(system, options.device), requests, options.batch, options.tokens):
        answer = tokenizer.decode(request.tokens[-len(request.logits) :], skip_special_tokens=True)
        print(questions[requests.index(request)], answer, flush=True)

    difference = torch.tensor([largest_difference(model, request) for request in requests]).max().item()
    if not difference <= TOLERANCE:
        sys.exit(f"The logits DISAGREE with those of each request alone: the largest difference is {difference:.1e}.")
    print(f"The logits agree with those of each request alone: the largest difference is {difference:.1e}.")


if __name__ == "__main__":
    main()
