"""`save` and `load`."""

import json
import os
import resource
import signal

import pytest
import safetensors.torch
import torch
from support import ROOT, assert_accurate, make_inputs, same_bits
from support.caches import as_stored, poisoned_cache
from support.interrupts import each_stopped_run, interrupted_at_line

import torch_fm_attn as fa
from torch_fm_attn._kv_cache import files

FIXTURES = ROOT / "tests" / "released" / "cache_format_1"
KINDS = {
    "growing": {},
    "fixed": {"capacity": 4000, "dtype": torch.bfloat16},
    "ring": {"sliding_window": 6, "capacity": 10, "quantize": ("int8", "int4"), "dtype": torch.float16},
}
COUNTS = [17, 0, 5]


def tokens(dtype=torch.float32):
    """They depend on no generator, since the fixtures hold them."""
    numbers = (torch.arange(3 * 2 * 19 * 12 * 3) * 37 % 101 / 32 - 1.5).view(3, 3, 2, 19, 12).to(dtype)
    return numbers[0], numbers[1], numbers[2, ..., :5]


def filled(kind, device="cpu"):
    cache = poisoned_cache(3, 2, 12, value_dim=5, device=device, **KINDS[kind])
    cache.append(*(rows.to(device) for rows in tokens(KINDS[kind].get("dtype"))[1:]), counts=COUNTS)
    return cache


def assert_continues(cache, kind):
    whole = tokens(KINDS[kind].get("dtype"))
    step = [torch.stack([rows[row, :, start : start + 2] for row, start in enumerate(COUNTS)]) for rows in whole]
    out = cache(*(rows.to(cache.keys.device) for rows in step)).cpu()
    window = {"window_size": (5, 0)} if kind == "ring" else {}
    for row, start in enumerate(COUNTS):
        k, v = as_stored(cache, *(rows[row : row + 1, :, : start + 2] for rows in whole[1:]))
        assert_accurate(out[row : row + 1], step[0][row : row + 1], k, v, causal=True, **window)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "système prompt.safetensors"


@pytest.mark.parametrize("kind", KINDS)
def test_a_cache_saved_on_one_device_continues_on_another(device, kind, path):
    for first, second in ((device, "cpu"), ("cpu", device)):
        filled(kind, first).save(str(path))
        with torch.inference_mode():
            cache = fa.KVCache.load(path, device=second)
        assert (cache.keys.device.type, repr(cache)) == (second, repr(filled(kind)))
        assert_continues(cache, kind)


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_of_format_1_opens(kind):
    assert_continues(fa.KVCache.load(FIXTURES / f"{kind}.safetensors"), kind)


@pytest.mark.parametrize(("kind", "capacity"), [("growing", 19), ("fixed", None), ("ring", 6), ("ring", 100)])
def test_another_capacity(kind, capacity, path):
    filled(kind).save(path)
    cache = fa.KVCache.load(path, capacity=capacity)
    assert cache.capacity == capacity
    assert_continues(cache, kind)


def test_too_small_a_capacity_is_refused(path):
    filled("fixed").save(path)
    with pytest.raises(ValueError, match="capacity is 16, but the saved cache holds 17 tokens"):
        fa.KVCache.load(path, capacity=16)


def test_a_loaded_ring_rolls_back_as_far_as_the_saved_one(path):
    filled("ring").save(path)
    cache = fa.KVCache.load(path, capacity=100)
    with pytest.raises(ValueError, match="a rollback of only 5"):
        cache.rollback([6, 0, 0])
    cache.rollback([5, 0, 5])


@pytest.mark.parametrize(("quantize", "bits"), [(None, 16), ("int8", 9), ("int4", 6)])
def test_only_live_tokens_take_room(quantize, bits, path):
    cache = poisoned_cache(4, 8, 128, 8192, quantize=quantize, dtype=torch.half)
    cache.append(*make_inputs((8, 8, 128), 300, 300, batch=4, dtype=torch.half)[1:], counts=[300, 17, 0, 1])
    cache.save(path)
    assert 0 < path.stat().st_size - 318 * 2 * 8 * 128 * bits // 8 < 2048


@pytest.mark.parametrize("batch", [0, 2])
def test_an_empty_cache(batch, path):
    fa.KVCache(batch, 1, 8).save(path)
    assert fa.KVCache.load(path).lengths.tolist() == [0] * batch


def rewritten(path, change):
    """With a checksum that matches, as another program might write it."""
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors, description = safetensors.torch.load(path.read_bytes()), json.loads(metadata["description"])
    change(metadata, description["layers"][0], tensors)
    text = json.dumps(description)
    safetensors.torch.save_file(
        tensors, path, metadata | {"description": text, "crc32": files._checksum(text, tensors)}
    )


DAMAGES = {
    "empty": (lambda path: path.write_bytes(b""), "truncated"),
    "cut in the header": (lambda path: path.write_bytes(path.read_bytes()[:50]), "truncated"),
    "cut in the data": (lambda path: path.write_bytes(path.read_bytes()[:-1]), "truncated"),
    "a changed byte": (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\x55"), "checksum"),
    "a changed size": (
        lambda path: path.write_bytes(path.read_bytes().replace(b"[17, 0, 5]", b"[5, 0, 17]")),
        "checksum",
    ),
    "a pickle": (lambda path: torch.save(filled("growing"), path), "not a safetensors file"),
    "weights": (lambda path: safetensors.torch.save_file({"weight": torch.ones(3)}, path), "not a saved cache"),
    "newer": (lambda path: rewritten(path, lambda metadata, *_: metadata.update(version="2")), "version 2"),
    "lost tokens": (
        lambda path: rewritten(path, lambda _, layer, __: layer.update(lengths=[18, 0, 5])),
        "length 18 holds 17",
    ),
    "other heads": (lambda path: rewritten(path, lambda _, layer, __: layer.update(kv_heads=1)), "0.keys is"),
    "no values": (lambda path: rewritten(path, lambda _, __, tensors: tensors.pop("0.values")), "0.values"),
    "an unknown dtype": (lambda path: rewritten(path, lambda _, layer, __: layer.update(dtype="int")), "'int'"),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_bad_file_is_refused_with_its_cause(damage, path):
    filled("growing").save(path)
    DAMAGES[damage][0](path)
    with pytest.raises(ValueError, match=f"{path.name}.*{DAMAGES[damage][1]}"):
        fa.KVCache.load(path)


def test_a_missing_file_or_folder_gives_the_usual_error(path):
    with pytest.raises(FileNotFoundError):
        fa.KVCache.load(path)
    with pytest.raises(IsADirectoryError):
        fa.KVCache.load(path.parent)
    with pytest.raises(FileNotFoundError, match=r"inside'$"):
        filled("growing").save(path / "inside")


def test_a_path_may_start_at_home_and_a_private_file_stays_private(path, monkeypatch):
    monkeypatch.setenv("HOME", str(path.parent))
    path.touch(0o600)
    filled("growing").save(f"~/{path.name}")
    assert (fa.KVCache.load(f"~/{path.name}").num_tokens, path.stat().st_mode & 0o777) == (17, 0o600)


def test_a_full_disk_leaves_the_old_file(path):
    filled("ring").save(path)
    before, limits, cache = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE), filled("growing")
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="could not be written"):
            cache.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert (path.read_bytes(), os.listdir(path.parent)) == (before, [path.name])


def test_an_interrupt_leaves_the_old_file_or_the_new_one(path):
    cache, found = filled("growing"), set()
    for _ in each_stopped_run(interrupted_at_line, lambda: filled("ring").save(path), lambda _: cache.save(path)):
        found.add(fa.KVCache.load(path).sliding_window)
    assert found == {6, None}


def test_a_loaded_cache_does_not_depend_on_its_file(path):
    filled("growing").save(path)
    cache = fa.KVCache.load(path)
    path.write_bytes(b"")
    assert same_bits(cache.attend(tokens()[0]), filled("growing").attend(tokens()[0]))
