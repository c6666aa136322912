"""Where the check finds its inputs, and how it runs a tool."""

import subprocess
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
APPLE_HEADERS = CHECKOUT / "tests" / "simulator" / "apple_headers"
WORKSPACE = CHECKOUT / "build" / "apple-link"
# The Makefile unpacks requirements/apple-link-NAME.txt into the folder NAME.
PACKAGES = WORKSPACE / "packages"
REFERENCES = PACKAGES / "references"


def torch_folder(release):
    return PACKAGES / f"torch-{release}" / "torch"


def torch_releases():
    """Oldest first."""
    files = (CHECKOUT / "requirements").glob("apple-link-torch-*.txt")
    releases = [file.stem.removeprefix("apple-link-torch-") for file in files]
    return sorted(releases, key=lambda release: [int(part) for part in release.split(".")])


def output_of(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
