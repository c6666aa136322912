"""Apple's API as pyobjc's metadata, which is generated from the SDK, records it.

It lists every enum value and struct. It lists only the methods whose types the Objective-C runtime cannot supply.
"""

import ast
import functools
import re
from collections import defaultdict

from .locations import REFERENCES


@functools.cache
def _metadata():
    return "\n".join((REFERENCES / framework / "_metadata.py").read_text() for framework in ("Metal", "Foundation"))


@functools.cache
def enum_values():
    return {name: int(value) for name, value in re.findall(r"\$(\w+)@(-?\d+)(?=\$)", _metadata())}


@functools.cache
def structs():
    """Each struct's type encoding and field names."""
    found = re.findall(r'"(\w+)": objc.createStructType\(\s*"[\w.]+",\s*b"(.+?)",\s*(\[[^\]]*\])', _metadata())
    return {name: (encoding, ast.literal_eval(fields)) for name, encoding, fields in found}


@functools.cache
def _registrations():
    calls = defaultdict(list)
    for node in ast.walk(ast.parse(_metadata())):
        match node:
            case ast.Call(ast.Name("r"), [ast.Constant(owner), ast.Constant(selector), description]):
                calls[owner.decode(), selector.decode()].append(description)
    return calls


def signatures(owner, selector):
    """For each record of the method, the encodings that it gives by position, with the result at 0."""
    # A protocol's methods are all filed under NSObject.
    records = _registrations().get((owner, selector)) or _registrations().get(("NSObject", selector), [])
    return [_encodings(ast.literal_eval(record)) for record in records]


def _encodings(record):
    # Arguments 0 and 1 are the receiver and the selector.
    parts = {0: record.get("retval", {})} | {index - 1: part for index, part in record.get("arguments", {}).items()}
    encodings = {position: part["type"] for position, part in parts.items() if "type" in part}
    return {position: text.decode() if isinstance(text, bytes) else text for position, text in encodings.items()}
