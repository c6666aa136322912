"""Trains a relative position bias with `flex_attention`, until each head looks back by its own distance."""

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_fm_attn as fa

DISTANCES = (1, 2, 5, 11)  # one for each head
TOKENS, FARTHEST, STEPS = 128, 16, 40


def causal(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    return kv_idx <= q_idx


def main() -> None:
    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    table = torch.zeros(len(DISTANCES), FARTHEST + 1, device=device, requires_grad=True)
    optimizer = torch.optim.Adam([table], lr=0.3)
    blocks = fa.create_block_mask(causal, None, None, TOKENS, TOKENS, device)

    def relative_bias(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return score + table[h, (q_idx - kv_idx).clamp(max=FARTHEST)]

    for step in range(STEPS + 1):
        q, k, v = torch.randn(3, 2, len(DISTANCES), TOKENS, 16, device=device)
        wanted = torch.stack([v[:, head].roll(distance, 1) for head, distance in enumerate(DISTANCES)], 1)
        out = fa.flex_attention(q, k, v, relative_bias, blocks)
        loss = F.mse_loss(out[:, :, FARTHEST:], wanted[:, :, FARTHEST:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    print("Each head favors a distance of", table.argmax(1).tolist())


if __name__ == "__main__":
    main()
