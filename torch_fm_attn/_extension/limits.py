"""The kernels' limits, as the extension states them."""

import torch

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
DTYPE_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in DTYPES}

_limits: dict[str, int] = torch.ops.fm_attn_internal.limits()
MAX_HEAD_SIZE = _limits["head_size"]
MAX_GRADIENT_HEAD_SIZE = _limits["gradient_head_size"]
MAX_TOKENS = _limits["tokens"]
MAX_RING_POSITION = _limits["ring_position"]
SPLIT_ALIGNMENT = _limits["split_alignment"]
CHUNK_BYTES = _limits["chunk_bytes"]
MAX_INSTRUCTIONS = _limits["instructions"]
MAX_CAPTURED = _limits["captured"]
MAX_CAPTURED_RANK = _limits["captured_rank"]
MAX_NUMBERS = _limits["numbers"]
