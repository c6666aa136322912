"""Importing this loads the extension: the one built at install time if it fits this PyTorch, or else a cached build."""

import sys
from pathlib import Path

import torch

from . import build

_installed = Path(__file__).parents[1] / build.library_name()
library_path: Path = _installed if _installed.exists() else build.build()
try:
    torch.ops.load_library(str(library_path))
except OSError as error:
    _reason = error.__cause__ or error  # PyTorch's own message holds only the path
    raise ImportError(f"torch_fm_attn could not load its extension ({_reason}): delete {library_path}") from error
if sys.platform == "linux":
    torch.ops.fm_attn_internal.set_cuda_cache(str(build.cache_directory() / "cuda"))
