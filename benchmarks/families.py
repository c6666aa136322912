"""The attention of real models, by family: in [B, T, H, D] memory, and at lengths that are no multiple of a tile."""

from dataclasses import dataclass
from typing import Any

import torch

from torch_fm_attn._tuner.workload import Inputs, Workload

from .storage import Latent


@dataclass(frozen=True, kw_only=True)
class ModelShape(Workload):
    model: str
    causal: bool = True
    value_dim: int | None = None

    def __str__(self) -> str:
        return f"{super().__str__()} {self.model}"

    def input_sets(self, device: str) -> list[Inputs]:
        def by_token(inputs: Inputs) -> Inputs:
            q, k, v = inputs
            return tuple(rows.transpose(1, 2).contiguous().transpose(1, 2) for rows in (q, k, v[..., : self.value_dim]))

        return [by_token(inputs) for inputs in super().input_sets(device)]

    def options(self, device: str) -> dict[str, Any]:
        return {"causal": self.causal}


def _shape(
    model: str, heads: tuple[int, int, int], tokens: int, keys: int = 0, batch: int = 1, **others: Any
) -> Workload:
    return ModelShape(heads, torch.bfloat16, keys or tokens, tokens, batch, model=model, **others)


CAUSAL_PROMPTS = [
    _shape("Llama 3 8B", (32, 8, 128), 6100),
    _shape("Llama 3 8B", (32, 8, 128), 15900),
    _shape("Qwen2.5 7B", (28, 4, 128), 2100),
    _shape("gpt-oss", (64, 8, 64), 4100),
    _shape("Phi-3 mini", (32, 32, 96), 4100),
    _shape("DeepSeek-V2 Lite", (16, 16, 192), 8200, value_dim=128),
    _shape("Gemma 3 12B", (16, 8, 256), 6100),
]

NO_MASK = [
    _shape("Flux", (24, 24, 128), 4592, causal=False),
    _shape("Wan 1.3B", (12, 12, 128), 20280, causal=False),
    _shape("SDXL", (10, 10, 64), 3952, batch=2, causal=False),
    _shape("SDXL on its text", (10, 10, 64), 3952, 77, batch=2, causal=False),
    _shape("a VAE", (1, 1, 512), 3952, causal=False),
    _shape("Whisper large", (20, 20, 64), 1500, batch=8, causal=False),
    _shape("SigLIP", (16, 16, 72), 729, batch=16, causal=False),
    _shape("ViT-B", (12, 12, 64), 197, batch=64, causal=False),
    _shape("Swin-T", (3, 3, 32), 49, batch=4096, causal=False),
]

TRAINING = [
    _shape("Llama 3 8B", (32, 8, 128), 4100, trains=True),
    _shape("Llama 3.2 1B", (32, 8, 64), 2100, batch=4, trains=True),
    _shape("Gemma 3 4B", (8, 4, 256), 4100, batch=2, trains=True),
    _shape("Flux", (24, 24, 128), 4592, causal=False, trains=True),
    _shape("Whisper large", (20, 20, 64), 1500, batch=8, causal=False, trains=True),
]

DECODE = [
    _shape("Llama 2 7B", (32, 32, 128), 1, 4100, batch=4),
    _shape("Qwen2.5 7B", (28, 4, 128), 1, 8200, batch=4),
    _shape("Falcon 7B", (71, 1, 64), 1, 2050, batch=16),
    _shape("StarCoder", (48, 1, 128), 1, 8100, batch=8),
    _shape("Gemma 3 4B", (8, 4, 256), 1, 16400),
]

LATENT_DECODE: list[Workload] = [
    Latent((heads, 1, 576), torch.bfloat16, keys, batch=batch)
    for heads, keys, batch in ((16, 32768, 1), (16, 4100, 16), (16, 16400, 32), (128, 32768, 1), (128, 4100, 16))
]
