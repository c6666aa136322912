"""Reads Mach-O files."""

import re
from collections import defaultdict

from .locations import output_of


def imports(binary):
    """The symbols that `binary` takes from each library, by the library's short name."""
    listing = output_of("llvm-nm-19", "--arch=arm64", "--quiet", "-m", "--undefined-only", binary)
    symbols = defaultdict(set)
    for symbol, library in re.findall(r"external (\S+) \((?:from )?(.+)\)", listing):
        symbols[library].add(symbol)
    return symbols


def exports(binary):
    listing = output_of("llvm-nm-19", "-m", "--defined-only", "--extern-only", binary)
    return set(re.findall(r"\) (?:weak )?external (\S+)$", listing, re.MULTILINE))


def install_name(library):
    return output_of("llvm-objdump-19", "--macho", "--dylib-id", library).splitlines()[1]


def libraries_loaded(binary):
    return re.findall(r"\t(.+) \(compatibility", output_of("llvm-objdump-19", "--macho", "--dylibs-used", binary))


def selectors(binary):
    listing = output_of("llvm-objdump-19", "--macho", "--section=__TEXT,__objc_methname", binary)
    return set(re.findall(r"^[0-9a-f]{16} +(\S+)$", listing, re.MULTILINE))
