"""The manual's samples and commands run, and its links lead somewhere."""

import os
import re
import subprocess
import sys

import pytest
from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
RUN = "python -m torch_fm_attn run "

# A command that is not listed here must be one that this file runs.
NOT_RUN_HERE = (
    r"make (demo|test)|(\w+=\w+ )*(tests/simulate|python) (-m pytest|tests/)",  # they would run the suite again
    r"pip install",  # test_install.py installs ours, and requirements/suite.txt has the others
    r"python -m torch_fm_attn (check|tune)",  # in test_check.py and test_tune.py
    r"(python|torchrun .*) examples/sharded_cache.py",  # in test_distributed.py
    RUN + "main.py --use-pytorch-cross-attention",  # it needs ComfyUI
)


def blocks_in(page):
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


def run_command(command, scripts):
    """Gives its stderr."""
    if not (command.startswith(RUN) and command.split()[-1] in scripts):
        assert any(re.match(known, command) for known in NOT_RUN_HERE), command
        return ""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    ran = subprocess.run([sys.executable, *command.split()[1:]], env=environment, capture_output=True, text=True)
    assert ran.returncode == 0 and "False" not in ran.stdout, ran.stdout + ran.stderr
    return ran.stderr


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_in(page)], ids=lambda page: page.name)
def test_the_samples_run_and_print_the_summaries_shown(page, tmp_path, monkeypatch):
    """A page's samples build on each other. One that starts with a file's name is for a later command."""
    monkeypatch.chdir(tmp_path)
    names, scripts, printed = {"__name__": "__main__"}, [], ""
    for language, text in blocks_in(page):
        if script := re.match(r"# (\w+\.py)\n", text):
            scripts.append(script[1])
            (tmp_path / script[1]).write_text(text)
        elif language == "python":
            exec(compile(text, page.name, "exec"), names)
        elif language == "sh":
            printed = "".join(run_command(command, scripts) for command in text.splitlines())
        elif text.startswith("torch_fm_attn: served"):
            assert printed.endswith(text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings)]
