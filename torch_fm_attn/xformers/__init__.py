"""xformers' attention, on our kernels."""

from .._stand_ins import install_as
from . import ops

__all__ = ["install", "ops"]

__version__ = "0.0.32"  # of the interface, which callers compare to choose their arguments


def install() -> bool:
    """Makes `import xformers` find this package, unless it would find another. Returns whether it now finds ours."""
    return install_as("xformers")
