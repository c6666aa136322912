"""Builds the extension where torch can be imported (`pip install --no-build-isolation .`).

Elsewhere the package ships its sources alone, and the first import builds them.
"""

import runpy
import shutil
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py


class CopySources(build_py):
    def run(self) -> None:
        # pip reuses a checkout's build/. A source that has since been removed would be shipped, and then compiled.
        shutil.rmtree(Path(self.build_lib) / "torch_fm_attn", ignore_errors=True)
        super().run()


class BuildExtension(build_ext):
    def run(self) -> None:
        if self.editable_mode:
            return  # the sources are there to be edited, so they are built on import
        library = runpy.run_path(str(Path(__file__).parent / "torch_fm_attn" / "_extension" / "build.py"))["build"]()
        package = Path("torch_fm_attn") if self.inplace else Path(self.build_lib) / "torch_fm_attn"
        package.mkdir(parents=True, exist_ok=True)
        for stale in package.glob("fm_attn_*.so"):
            stale.unlink()
        shutil.copy(library, package)


can_build = find_spec("torch") is not None and find_spec("ninja") is not None
setup(
    ext_modules=[Extension("torch_fm_attn.fm_attn", sources=[])] if can_build else [],
    cmdclass={"build_py": CopySources, "build_ext": BuildExtension},
)
