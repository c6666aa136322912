"""What a device's memory system means for a benchmark."""

import statistics

import torch

from torch_fm_attn._timing import seconds


def rotation_bytes(device: str) -> int:
    """Calls rotate through this many bytes of inputs, so that no cache holds the next call's."""
    return 8 * torch.cuda.get_device_properties().L2_cache_size if device == "cuda" else 256 << 20


def bandwidth(device: str) -> float:
    """Bytes read and written per microsecond in a large copy, timed eagerly: a CUDA graph's copy node is slower."""
    source = torch.randn((4 << 30 if device == "cuda" else 256 << 20) // 4, device=device)
    target = source.clone()
    copy_time = statistics.median(seconds(device, lambda: target.copy_(source), 4) for _ in range(9))
    return 2 * source.nbytes / (1e6 * copy_time)
