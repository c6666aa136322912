"""Runs a function in a process of its own."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor


def in_fresh_process(function, *arguments):
    """Compiled pipelines and the probe's verdict last as long as a process. Forks of a server start quickly."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch_fm_attn", "pytest"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()
