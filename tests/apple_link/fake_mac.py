"""A PATH like a Mac's, whose programs record how they are called and do next to nothing."""

import json
import shutil
import subprocess
import sys

from .locations import CHECKOUT

# Anything else that the Makefile or a tool calls is not found: there is no bash, ninja, apt-get or GNU extra.
_REAL_PROGRAMS = ("make", "find", "touch", "rm", "mkdir")

_PROLOGUE = """#!{python} -IS
import json, os, shutil, sys
from pathlib import Path
arguments = sys.argv[1:]
with open({log!r}, "a") as log:
    call = dict(program=sys.argv[0], arguments=arguments, werror=os.environ.get("FM_ATTN_WERROR"))
    log.write(json.dumps(call) + "\\n")
"""

_PYTHON = """
def install(folder, *programs):
    Path(folder, "bin").mkdir(parents=True, exist_ok=True)
    for program in programs:
        shutil.copy(__file__, Path(folder, "bin", program))

if arguments[:1] == ["-c"]:
    import platform
    sys.version_info, sys.platform, platform.machine = {version}, "darwin", lambda: {machine!r}
    exec(arguments[1])
elif "venv" in arguments[:2]:
    install(arguments[-1], "python", "pip")
elif "install" in arguments:
    install(Path(__file__).parents[1], "uv", "ruff", "mypy", "clang-format")
"""

_COMPILER = """
if "-o" in arguments:
    Path(arguments[arguments.index("-o") + 1]).touch()
"""


class FakeMac:
    """As it comes: Apple silicon, macOS 14, the command-line tools, and their Python 3.9."""

    def __init__(self, folder):
        self.programs, self.checkout, self._log = folder / "bin", folder / "My Projects", folder / "calls"
        self.programs.mkdir()
        self._log.touch()
        shutil.copytree(CHECKOUT, self.checkout, ignore=shutil.ignore_patterns(".*", "build"))
        for name in _REAL_PROGRAMS:
            (self.programs / name).symlink_to(shutil.which(name))
        self.set_system("arm64", "14.7.1")
        self.add_python("python3", (3, 9, 6))
        self.add("c++", _COMPILER)

    def add(self, name, script):
        program = self.programs / name
        program.write_text(_PROLOGUE.format(python=sys.executable, log=str(self._log)) + script)
        program.chmod(0o755)

    def add_python(self, name, version, machine="arm64"):
        self.add(name, _PYTHON.format(version=version, machine=machine))

    def set_system(self, machine, macos):
        self.add("uname", f"print(*[dict(s='Darwin', m={machine!r})[flag] for flag in arguments[0][1:]])")
        self.add("sw_vers", f"print({macos!r})")

    def remove_command_line_tools(self):
        self.add("c++", "sys.exit('xcrun: error: invalid active developer path')")

    def run(self, *command, **environment):
        environment |= {"PATH": str(self.programs), "HOME": str(self.checkout.parent)}
        return subprocess.run(command, cwd=self.checkout, env=environment, capture_output=True, text=True)

    def calls(self, program):
        recorded = map(json.loads, self._log.read_text().splitlines())
        return [call for call in recorded if call["program"].endswith(program)]

    def arguments(self, program):
        return [call["arguments"] for call in self.calls(program)]
