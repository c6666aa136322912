"""Attaches the simulator to torch and to the extension as they are imported. Until then it costs nothing."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


def install() -> None:
    sys.meta_path.insert(0, _ImportWatcher())


class _ImportWatcher:
    # This runs under the interpreter's import lock, where a build's threads would deadlock. The loader does the work.
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _BEFORE_IMPORT and name not in _AFTER_IMPORT:
            return None
        for finder in sys.meta_path:
            if finder is not self and (spec := finder.find_spec(name, path, target)):
                spec.loader = _WatchedLoader(spec.loader)
                return spec
        return None


class _WatchedLoader:
    def __init__(self, loader: object) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        if prepare := _BEFORE_IMPORT.get(spec.name):
            prepare()
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if finish := _AFTER_IMPORT.get(module.__name__):
            finish(module)


def _load_stand_in() -> None:
    from . import stand_in

    stand_in.library()


def _complete_torch(_: ModuleType) -> None:
    from . import macos_torch

    macos_torch.add_to_torch()


def _load_metal_back_end(native: ModuleType) -> None:
    """Builds the extension's Objective-C++, which its Linux build leaves out. It registers itself when loaded."""
    import ctypes

    from . import build, toolchain

    extension = toolchain.CHECKOUT / "mps_ops"
    ctypes.CDLL(str(build.client(extension.glob("metal/*.mm"), extension, [native.library_path])))


_BEFORE_IMPORT = {"torch._C": _load_stand_in}
_AFTER_IMPORT = {"torch": _complete_torch, "torch_fm_attn._extension": _load_metal_back_end}
