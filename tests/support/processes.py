"""Runs a function in a process of its own."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor


def _become_the_default_mac():
    for setting in "CHIP", "MACOS":
        os.environ.pop(f"FM_ATTN_SIMULATED_{setting}", None)


def in_fresh_process(function, *arguments):
    """Compiled pipelines and the probe's verdict last as long as a process. Forks of a server start quickly."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch_fm_attn", "pytest"])
    with ProcessPoolExecutor(1, context, _become_the_default_mac) as pool:
        return pool.submit(function, *arguments).result()
