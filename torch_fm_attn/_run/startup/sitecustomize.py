"""`run` puts this folder on PYTHONPATH, so the program and every Python that it starts import this file first."""

import os
import sys
from importlib import machinery, util

_folder = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]

try:
    # This file hides the system's own, which Homebrew's Python needs to find its packages.
    _hidden = machinery.PathFinder.find_spec("sitecustomize")
    if _hidden and _hidden.loader:
        sys.modules["sitecustomize"] = util.module_from_spec(_hidden)
        _hidden.loader.exec_module(sys.modules["sitecustomize"])
finally:
    # It is loaded by its location, since importing our package would import torch.
    _spec = util.spec_from_file_location("torch_fm_attn_run", os.path.join(os.path.dirname(_folder), "hooks.py"))
    if _spec and _spec.loader and sys.version_info >= (3, 10):  # a child may be any Python
        _hooks = util.module_from_spec(_spec)
        _spec.loader.exec_module(_hooks)
        _hooks.install()
