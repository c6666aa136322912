"""Fine-tunes SmolLM2 on packed paragraphs, through torch_fm_attn's backward. The first run downloads about 270 MB."""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from torch_fm_attn import hf

NO_LABEL = -100


def packed_batches(documents: list[list[int]], tokens: int) -> Iterator[dict[str, torch.Tensor]]:
    """Endless rows of documents laid end to end. Positions restart with each, so that none sees another."""
    stream = ((token, position) for document in itertools.cycle(documents) for position, token in enumerate(document))
    while True:
        input_ids, position_ids = torch.tensor([list(itertools.islice(stream, tokens))]).unbind(dim=2)
        labels = input_ids.masked_fill(position_ids == 0, NO_LABEL)
        yield {"input_ids": input_ids, "position_ids": position_ids, "labels": labels}


def train(model: Any, batches: Iterator[dict[str, torch.Tensor]], steps: int, rate: float) -> Iterator[float]:
    """Gives each step's loss."""
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=rate, fused=True)
    for batch in itertools.islice(batches, steps):
        # With a cache, transformers would take the row for one sequence.
        loss = model(**{name: tensor.to(model.device) for name, tensor in batch.items()}, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    readme = Path(__file__).parent.parent / "README.md"
    parser.add_argument("text", nargs="?", type=Path, default=readme, help="a file whose paragraphs are the documents")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--device", default=torch.accelerator.current_accelerator(check_available=True) or "cpu")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=512, help="in each step")
    parser.add_argument("--rate", type=float, default=1e-4, help="the learning rate")
    parser.add_argument("--dropout", type=float, default=0.0, help="attention's")
    parser.add_argument("--save", type=Path, help="a folder for the result")
    options = parser.parse_args()

    text = options.text.read_text(encoding="utf-8-sig")
    paragraphs = [paragraph for paragraph in text.split("\n\n") if paragraph.strip()]
    if not paragraphs:
        parser.error(f"{options.text} holds no text")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, attention_dropout=options.dropout)
    hf.enable(model.to(options.device))
    batches = packed_batches(tokenizer(paragraphs).input_ids, options.tokens)
    for step, loss in enumerate(train(model, batches, options.steps, options.rate), start=1):
        print(f"step {step}: loss {loss:.3f}", flush=True)
    if options.save:
        model.save_pretrained(options.save)
        tokenizer.save_pretrained(options.save)


if __name__ == "__main__":
    main()
