"""Replaces this process with a Python that runs the program. That one has not imported torch, as this one has."""

import argparse
import json
import os
import shutil
import sys
import tempfile
import uuid
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from .._extension.build import cache_directory
from .hooks import SETTINGS_VARIABLE, STAND_INS, STARTUP_FOLDER, interpreter

USAGE = "python -m torch_fm_attn run [--provide NAME,...] [--strict] [--quiet] (SCRIPT | -m MODULE) [ARGS...]"


def _stand_ins(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if name not in STAND_INS:
            raise argparse.ArgumentTypeError(f"{name!r} is unknown: the names are {' and '.join(STAND_INS)}")
    return names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    provides = f"make imports of {' or '.join(STAND_INS)} find our stand-ins, unless the real package is installed"
    parser.add_argument("--provide", type=_stand_ins, action="extend", default=[], metavar="NAME,...", help=provides)
    parser.add_argument("--strict", action="store_true", help="leave no call to stock, and raise on an unsupported one")
    parser.add_argument("--quiet", action="store_true", help="print no summary at exit")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="the module to run, and its arguments")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script to run, and its arguments")


def _hint_for(absent: str) -> str:
    if absent in STAND_INS:
        return ". Join the names after --provide with a comma"
    if absent.startswith("python"):
        return '. Leave out "python"'
    if command := shutil.which(absent):
        return f". For a command that pip installed, give its path, {command}"
    return "" if absent.endswith(".py") else ". For a module, use -m"


def _program(options: argparse.Namespace, parser: argparse.ArgumentParser) -> list[str]:
    """What follows `python` in the command."""
    if options.module:
        if not find_spec(options.module[0].partition(".")[0] or options.module[0]):
            parser.error(f"there is no module named {options.module[0]!r}")
        return ["-m", *options.module, *options.script]  # argparse ends the first list at a "--"
    script = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not script:
        parser.error("name a script to run, or a module with -m")
    if not Path(script[0]).exists():
        parser.error(f"there is no script {script[0]!r}{_hint_for(script[0])}")
    return script


def _interpreter_options() -> list[str]:
    """Those before our own `-m`, which may be joined to its neighbours, as in `-um` or `-mtorch_fm_attn`."""
    before_run = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    *options, module_option = before_run if before_run[-1].startswith("-") else before_run[:-1] or ["-m"]
    joined = module_option.partition("m")[0]
    return options if joined == "-" else [*options, joined]


def launch(options: argparse.Namespace, parser: argparse.ArgumentParser) -> NoReturn:
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("it starts through PYTHONPATH and sitecustomize, so Python's -E, -I and -S rule it out")
    command = [sys.executable, *_interpreter_options(), *_program(options, parser)]
    settings = {name: getattr(options, name) for name in ("provide", "strict", "quiet")}
    settings |= {"interpreter": interpreter(), "main_process": os.getpid()}
    # A child with calls creates this file, so that a launcher such as torchrun does not report that none arrived.
    settings["child_reported"] = os.path.join(tempfile.gettempdir(), f"torch_fm_attn-{uuid.uuid4()}")
    os.environ[SETTINGS_VARIABLE] = json.dumps(settings)
    os.environ.setdefault("FM_ATTN_CACHE", str(cache_directory()))  # a program may move its home or other caches
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [STARTUP_FOLDER, os.environ.get("PYTHONPATH")]))
    os.execv(sys.executable, command)
