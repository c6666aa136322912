"""Lets one of our packages answer to the name of the library that it stands in for."""

import sys
from importlib.util import find_spec


def install_as(name: str) -> bool:
    """Returns whether `import name` now finds ours. It never hides another package."""
    ours = f"{__package__}.{name}"
    # `run --provide` adds a finder, whose origin is our package's name.
    if name not in sys.modules and getattr(find_spec(name), "origin", ours) == ours:
        for loaded, module in list(sys.modules.items()):
            if f"{loaded}.".startswith(f"{ours}."):
                sys.modules[name + loaded.removeprefix(ours)] = module
    return sys.modules.get(name) is sys.modules[ours]
