"""A whole model's tokens per second and peak memory: stock transformers beside `hf.enable` and `hf.Cache`."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

from torch_fm_attn import hf
from torch_fm_attn._tuner.timing import best_device, device_name, refuse_to_time_the_simulator, seconds

from .limits import peak_bytes
from .race import OURS

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
HALF_OF_LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 65536,
}
CONTEXTS = {"cpu": [(1, 128), (1, 4096)], "mps": [(1, 128), (1, 4096)], "cuda": [(1, 128), (4, 32768)]}  # (B, tokens)
SHORT = 1024  # a shorter prompt is timed several times
STATIC = "stock, static"
WITHOUT_CUDNN = "stock, no cuDNN"  # cuDNN plans anew for each length, which can take longer than a whole decode step
STEPS = 120
ROUNDS = 24


def load(device: str) -> tuple[Any, str]:
    if device != "cuda":
        dtype = torch.float32 if device == "cpu" else torch.float16
        return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=dtype).to(
            device
        ), f"SmolLM2-135M, {dtype}"
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.LlamaConfig(**HALF_OF_LLAMA_8B), dtype=torch.bfloat16
        )
    return model.eval(), "16 layers of Llama 8B with random weights, torch.bfloat16"


class Side:
    """One way to run the model, with its own cache."""

    def __init__(self, model: Any, name: str) -> None:
        self.model, self.name = model, name
        self.attention = "fm_attn" if name == OURS else "sdpa"

    def select(self) -> None:
        self.model.set_attn_implementation(self.attention)
        torch.backends.cuda.enable_cudnn_sdp(self.name != WITHOUT_CUDNN)

    def prefill(self, prompt: torch.Tensor) -> None:
        config = self.model.config
        if self.name == STATIC:
            self.cache = transformers.StaticCache(config, prompt.shape[1] + STEPS)
        else:
            self.cache = hf.Cache(config) if self.name == OURS else transformers.DynamicCache(config=config)
        self.step(prompt)

    def step(self, tokens: torch.Tensor) -> None:
        self.logits = self.model(tokens, past_key_values=self.cache, logits_to_keep=1).logits


def compare(model: Any, device: str, batch: int, context: int) -> None:
    prompt = torch.randint(model.config.vocab_size, (batch, context), device=device)
    token = prompt[:, :1]

    def whole_run(name: str) -> None:
        side = Side(model, name)
        side.select()
        side.prefill(prompt)
        side.step(token)

    sides = [Side(model, name) for name in ("stock", *[WITHOUT_CUDNN] * (device == "cuda"), STATIC, OURS)]
    peaks = [peak_bytes(device, partial(whole_run, side.name)) for side in sides]  # which also warms up

    def timed(side: Side, call: Callable[[torch.Tensor], None], tokens: torch.Tensor, repeats: int) -> float:
        side.select()
        return seconds(device, partial(call, tokens), repeats)

    rounds = [[timed(side, side.prefill, prompt, 1) for side in sides] for _ in range(15 if context < SHORT else 1)]
    prefills = [statistics.median(times) for times in zip(*rounds, strict=True)]
    steps = zip(
        *([timed(side, side.step, token, STEPS // ROUNDS) for side in sides] for _ in range(ROUNDS)), strict=True
    )
    decodes = [statistics.median(times) for times in steps]

    stock, ours = sides[0].logits.float(), sides[-1].logits.float()
    error = ((ours - stock).norm() / stock.norm()).item()
    if not error <= max(16 * torch.finfo(model.dtype).eps, 1e-3):
        raise AssertionError(f"the logits differ by {error:.1e} of their norm")
    print(f"\nB={batch}, {context} tokens; the logits differ by {error:.1e} of their norm")
    for side, prefill, decode, peak in zip(sides, prefills, decodes, peaks, strict=True):
        speeds = f"prefill {batch * context / prefill:8.0f} tokens/s, decode {batch / decode:6.1f} tokens/s"
        print(f"  {side.name:15} {speeds}, peak {peak / 1e6:8.1f} MB beyond the weights", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.model", description=__doc__)
    parser.add_argument("--device", choices=list(CONTEXTS), default=best_device())
    device = parser.parse_args().device
    refuse_to_time_the_simulator(device)
    torch.manual_seed(0)
    model, description = load(device)
    print(f"{device_name(device)}, torch {torch.__version__}, transformers {transformers.__version__}: {description}")
    with torch.inference_mode():
        for batch, context in CONTEXTS[device]:
            compare(model, device, batch, context)


if __name__ == "__main__":
    main()
