"""Run by every Python that has this folder on PYTHONPATH, so that test workers and other children get the device."""

import importlib.util
import os
import sys

# Loaded by location: putting tests/ on the path would let its files shadow a script's own imports.
_package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_spec = importlib.util.spec_from_file_location("simulator", os.path.join(_package, "__init__.py"))
sys.modules["simulator"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules["simulator"])

importlib.import_module("simulator.activation").install()
