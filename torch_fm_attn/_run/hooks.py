"""What `run` adds to a program's process. It runs before torch is imported, so it uses the standard library alone."""

import atexit
import contextlib
import json
import os
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import Any

SETTINGS_VARIABLE = "FM_ATTN_RUN"
STAND_INS = ("flash_attn", "xformers")
STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")

_PACKAGE = "torch_fm_attn"
_PACKAGE_PARENT = os.path.normpath(os.path.join(STARTUP_FOLDER, "..", "..", ".."))


def interpreter() -> str:
    """A child in another environment has another torch, or none."""
    return f"{os.path.realpath(sys.prefix)} {sys.hexversion}"


def install() -> None:
    settings = json.loads(os.environ.get(SETTINGS_VARIABLE, "{}"))
    if settings.get("interpreter") != interpreter():
        return
    summary = _Summary(settings)

    def start(package: ModuleType) -> None:
        package.activate(strict=settings["strict"])
        summary.follow(package)

    sys.meta_path.insert(0, _ImportWatcher(start))
    sys.meta_path.append(_StandIns(settings["provide"]))  # last, so that a real package is found first
    atexit.register(summary.print_once)


class _ImportWatcher:
    """Imports our package right after torch, and then calls `start`. The program may also import ours first."""

    def __init__(self, start: Callable[[ModuleType], None]) -> None:
        self._start, self._is_searching = start, False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in ("torch", _PACKAGE) or name in sys.modules or self._is_searching:
            return None
        self._is_searching = True  # Python holds its import lock here
        try:
            # Ours may have been found through the working directory, which a script does not have on its path.
            spec = find_spec(name) if name == "torch" else PathFinder.find_spec(name, [_PACKAGE_PARENT])
        finally:
            self._is_searching = False
        if spec and spec.loader:
            spec.loader = _WatchedLoader(spec.loader, self._after_import)  # type: ignore[assignment]
        return spec

    def _after_import(self, module: ModuleType) -> None:
        if module.__name__ == _PACKAGE:
            self._start(module)
        elif _PACKAGE not in sys.modules:
            import_module(_PACKAGE)


class _WatchedLoader:
    def __init__(self, loader: Any, after_import: Callable[[ModuleType], None]) -> None:
        self._loader, self._after_import = loader, after_import

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._after_import(module)


class _StandIns:
    """A finder and loader. A program can ask whether a stand-in exists without importing torch."""

    def __init__(self, names: list[str]) -> None:
        self._names = names

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, origin=f"{_PACKAGE}.{name}", is_package=True) if name in self._names else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        stand_in = import_module(f"{_PACKAGE}.{placeholder.__name__}")
        del sys.modules[placeholder.__name__]
        stand_in.install()


class _Summary:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings, self._printed_by = settings, 0
        self._stats: Callable[[], Any] = lambda: None  # until torch is imported

    def follow(self, package: ModuleType) -> None:
        from multiprocessing import util

        def print_at_the_end_of_a_worker(summary: _Summary) -> None:  # a forked one skips atexit
            util.Finalize(None, summary.print_once, exitpriority=-100)

        self._stats = package.stats
        print_at_the_end_of_a_worker(self)
        util.register_after_fork(self, print_at_the_end_of_a_worker)

    def print_once(self) -> None:
        if self._settings["quiet"] or self._printed_by == os.getpid():
            return
        self._printed_by = os.getpid()
        text = self._main_text() if os.getpid() == self._settings["main_process"] else self._childs_text()
        if text and sys.stderr and not sys.stderr.closed:
            print(text, file=sys.stderr, flush=True)

    def _childs_text(self) -> str:
        """Most children only load data or compile, and say nothing."""
        if not self._has_calls():
            return ""
        with contextlib.suppress(OSError):
            open(self._settings["child_reported"], "x").close()
        return f"[process {os.getpid()}] {self._stats()}"

    def _main_text(self) -> str:
        child_reported, error = os.path.exists(self._settings["child_reported"]), getattr(sys, "last_value", None)
        if child_reported:
            os.remove(self._settings["child_reported"])
        if self._has_calls():
            lines = [str(self._stats())]
        elif child_reported:
            lines = []
        elif isinstance(error, Exception):
            lines = [f"{_PACKAGE}: no attention call reached it before the program failed."]
        else:
            lines = [str(self._stats() or f"{_PACKAGE}: no attention call reached it, as torch was never imported.")]
        return "\n".join(lines + [f"{_PACKAGE}: {hint}" for name in STAND_INS if (hint := self._hint(name, error))])

    def _has_calls(self) -> bool:
        stats = self._stats()
        return bool(stats and (stats.served or stats.fallbacks))

    def _hint(self, name: str, error: BaseException | None) -> str | None:
        missing = (error.name or "").removeprefix(f"{_PACKAGE}.") if isinstance(error, ImportError) else ""
        if name not in self._settings["provide"]:
            return f"for our stand-in, put --provide {name} before the script." if missing == name else None
        spec = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else find_spec(name)
        if not spec or f"{_PACKAGE}.{name}" not in (spec.name, spec.origin):
            return f"--provide {name} had no effect, as the program has another {name}."
        return f"our {name} has only its attention, and lacks that name." if missing.split(".")[0] == name else None
