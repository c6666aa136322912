"""Several sequences in one batch row, which transformers marks by `cu_seq_lens_*` or by restarting `position_ids`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._functional.attention import varlen_attention


class Packing(NamedTuple):
    """Each batch row's tokens follow those of the row before, and no sequence spans two rows."""

    query_starts: Tensor
    key_starts: Tensor
    longest: int
    covers_batch: Tensor | None = None  # a bool scalar, where the host cannot know

    @classmethod
    def of_labels(cls, labels: Tensor) -> "Packing":
        """`labels` [B, T] numbers each row's sequences. transformers has just waited for it, so a read costs little."""
        on_host = labels.cpu()
        is_first = on_host.diff(dim=1, prepend=on_host[:, :1] - 1) != 0
        starts = torch.cat([is_first.flatten().nonzero()[:, 0], torch.tensor([labels.numel()])])
        on_device = starts.int().to(labels.device)
        return cls(on_device, on_device, int(starts.diff().max()))

    @classmethod
    def of_keywords(cls, keywords: dict[str, Any], batch: int, tokens: int) -> "Packing":
        queries, keys = keywords["cu_seq_lens_q"], keywords.get("cu_seq_lens_k")
        keys = queries if keys is None else keys
        bounds = [keywords.get(name) for name in ("max_length_q", "max_length_k")]
        longest = max([bound if isinstance(bound, int) else tokens for bound in bounds])  # a tensor would take a read
        if not queries.is_cpu or torch.compiler.is_compiling():
            return cls(queries, keys, longest, (queries[-1] == batch * tokens) & (keys[-1] == batch * tokens))
        for name, starts in (("cu_seq_lens_q", queries), ("cu_seq_lens_k", keys)):
            if starts[-1] != batch * tokens:
                whole = f"the flattened batch of {batch} x {tokens} tokens"
                raise ValueError(f"{name} ends at {int(starts[-1])}, but it must cover {whole}")
        return cls(queries, keys, longest)

    def vouched_for(self, out: Tensor) -> Tensor:
        """NaN if the sequences leave tokens out, whose zeros would pass for results."""
        return out if self.covers_batch is None else out.where(self.covers_batch, torch.nan)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """Takes [B, heads, T, D], and gives [B, T, H, Dv]."""
        queries, keys, values = (rows.transpose(1, 2).flatten(0, 1) for rows in (q, k, v))
        starts = self.query_starts, self.key_starts
        out: Tensor = varlen_attention(queries, keys, values, *starts, self.longest, self.longest, **options)
        return out.unflatten(0, (q.shape[0], q.shape[2]))

    def as_mask(self, batch: int, tokens: int) -> Tensor:
        """[B, 1, T, T], for a call that has a mask or a bias as well."""
        places = torch.arange(batch * tokens, device=self.query_starts.device).view(batch, 1, tokens, 1)
        queries = torch.bucketize(places, self.query_starts.long(), right=True)
        return queries == torch.bucketize(places, self.key_starts.long(), right=True).mT
