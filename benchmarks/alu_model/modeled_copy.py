"""Makes a copy of the package whose CUDA back end stands in for an M1's cores."""

import shutil
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# A tile kernel asks for so much shared memory that no more threadgroups are resident than Apple's profile says an M1
# core holds. CUDA keeps 1 KiB of each threadgroup's for itself.
_PADDED_BYTES = """
int padded_bytes(const Library& library) {
  if (library.lowering != Lowering::apple) return library.threadgroup_bytes;
  return hopper_profile().core_threadgroup_bytes / resident_per_core(library, apple_profile()) - 1024;
}
"""
_EDITS = {
    "class Card {": _PADDED_BYTES + "class Card {",
    "SharedBytes, variant.library.threadgroup_bytes": "SharedBytes, padded_bytes(variant.library)",
    "unsigned(library.threadgroup_bytes)": "unsigned(padded_bytes(library))",
}


def write_to(folder: Path) -> None:
    for name in ("torch_fm_attn", "mps_ops", "benchmarks"):
        shutil.copytree(ROOT / name, folder / name)
    matrices, launcher = (folder / "mps_ops" / "cuda" / name for name in ("device_simdgroup_matrix.h", "cuda_gpu.cpp"))
    matrices.write_text(matrices.read_text() + Path(__file__).with_name("products.h").read_text())
    source = launcher.read_text()
    for old, new in _EDITS.items():
        if source.count(old) != 1:
            raise RuntimeError(f"{launcher.name} no longer holds `{old}` once, so update {__file__}")
        source = source.replace(old, new)
    launcher.write_text(source)
