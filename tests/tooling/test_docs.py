"""The manual's code samples run, and its links lead somewhere."""

import re

import pytest
from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples_in(page):
    return re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if samples_in(page)], ids=lambda page: page.name)
def test_the_samples_run(page):
    """A page's samples build on each other."""
    names = {"__name__": "__main__"}
    for sample in samples_in(page):
        exec(compile(sample, page.name, "exec"), names)
    assert "fa" in names or "hf" in names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings)]
