"""A batch whose rows come and go, against a `KVCache` of batch 1 for each row, through random sequences of operations.

Eager ones may be stopped at a random line or allocation. A failure's message has its seed and the operations so far.
"""

import copy
import random

import pytest
import torch
from support import DTYPES, SIMULATED, assert_accurate, long_case, make_inputs, on_device
from support.caches import numbers_in, poisoned_cache
from support.interrupts import is_stopped

import torch_fm_attn as fa

POSITIONS = 1000


class Refused(Exception):
    pass


def held_by(cache, row):
    """The row's length, and the keys and values that it holds."""
    view = cache.recent()
    count = view.k.shape[2] if view.kv_len is None else view.kv_len.cpu()[row].item()
    return cache.lengths.cpu()[row].item(), [part[row : row + 1, :, :count] for part in numbers_in(view, cache)]


def holds(cache, singles):
    """A single of None stands for a row that gives NaN. It looks at a copy, so as not to refresh the host's notes."""
    cache, lengths = copy.deepcopy(cache), [-1 if single is None else single.num_tokens for single in singles]
    if cache.lengths.cpu().clamp(min=-1).tolist() != lengths or max(cache.length.item(), -1) != max(lengths):
        return False
    pairs = ((held_by(cache, row)[1], held_by(single, 0)[1]) for row, single in enumerate(singles) if single)
    return all(torch.equal(*sides) for found, expected in pairs for sides in zip(found, expected, strict=True))


class Sequence:
    """Each `op_` method changes `self.singles`, which are on the CPU, and gives a function and its arguments."""

    def __init__(self, seed, device, is_compiled, folder):
        torch.manual_seed(seed)
        self.draw = draw = random.Random(seed)
        self.device, self.is_compiled, self.path = device, is_compiled, folder / "cache.safetensors"
        self.is_lean = device == "mps" and SIMULATED  # where each kernel variant takes seconds
        self.dtype, self.dim = (torch.float16, 8) if self.is_lean else (draw.choice(DTYPES), draw.choice([6, 8, 64]))
        self.window = draw.choice([None, draw.randint(1, 9)])
        quantize = draw.choice([None, None, "int8", "int4"][: 3 if self.is_lean else 4])
        self.kind = {"sliding_window": self.window, "quantize": quantize, "dtype": self.dtype}
        capacity = self.capacity(can_grow=not is_compiled)
        self.cache = poisoned_cache(batch := draw.randint(1, 4), 2, self.dim, capacity, device=device, **self.kind)
        self.singles = [fa.KVCache(1, 2, self.dim, capacity, **self.kind) for _ in range(batch)]
        angles = torch.rand(POSITIONS, draw.randint(1, self.dim // 2)) * 7
        rotary = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "rotary_interleaved": draw.random() < 0.5}
        self.rotary, self.log = draw.choice([{}, rotary]), [repr(self.cache)]

    def capacity(self, can_grow=True):
        if self.window:
            return self.window + self.draw.randint(0, 9)
        return self.draw.choice([None] * can_grow + [self.draw.randint(30, 120)])

    def run(self, steps):
        names = [name for name in dir(self) if name.startswith("op_")] + ["op_step"] * 4 + ["op_rollback"]
        for _ in range(steps):
            before, name = self.singles, self.draw.choice(names)
            self.singles, self.check, self.is_in_graph = copy.deepcopy(before), lambda result: None, False
            self.log.append(name)
            try:
                call = getattr(self, name)()
            except Refused as refusal:
                self.singles = before
                if refusal.args:
                    with pytest.raises(ValueError, match=r"cache|ring|must|invalid"):
                        refusal.args[0]()
            else:
                results = []
                if self.is_compiled or not is_stopped(self.draw, lambda: results.append(call()), lines=150, ops=30):  # noqa: B023
                    self.check(call() if self.is_compiled else results[0])
                elif not holds(self.cache, self.singles):
                    self.singles = before
                    self.log.append("stopped")
            assert holds(self.cache, self.singles)

    def bound(self, function, *arguments, **options):
        """For a compiled sequence, most calls are graphs."""
        if self.is_compiled and self.draw.random() < 0.7:
            self.is_in_graph, function = (
                True,
                torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=False),
            )
            torch.compiler.reset()
        per_row = [given for given in (*arguments, options.get("counts")) if getattr(given, "ndim", 1) <= 1]
        self.log[-1] += f" {'compiled' * self.is_in_graph} {per_row}"
        return lambda: function(self.cache, *arguments, **options)

    def given(self, values):
        tensor = torch.tensor(values, dtype=self.draw.choice([torch.int32, torch.int64]))
        return self.draw.choice([values, tensor, tensor.to(self.device), tensor.to(self.device)])

    def is_unseen(self, given):
        """Whether the host cannot check these values."""
        return self.is_in_graph or (isinstance(given, torch.Tensor) and not given.is_cpu)

    def new_rows(self, batch, tokens, counts):
        """Those past a row's count are NaN."""
        rows = make_inputs((4, 2, self.dim), tokens, tokens, batch=batch, dtype=self.dtype, peaked=True)
        is_padding = (torch.arange(tokens) >= torch.tensor(counts)[:, None])[:, None, :, None]
        return [part.masked_fill(is_padding, torch.nan) for part in rows]

    def op_step(self):
        draw, batch = self.draw, len(self.singles)
        tokens = draw.choice([0, 1, 1, 1, 2, 5, 19])
        has_counts = draw.random() < 0.7
        counts = [draw.choice([0, tokens, draw.randint(0, tokens)]) if has_counts else tokens for _ in range(batch)]
        q, k, v = self.new_rows(batch, tokens, counts)
        choices = {"kv_start": draw.randint(0, 4)} | ({} if self.is_lean else {"alibi_slopes": torch.rand(4)})
        if not (self.is_lean or self.window):
            choices |= {"mask": torch.rand(batch, 1, tokens, POSITIONS) < 0.7, "window_size": (5, 0)}
        options = {name: value for name, value in choices.items() if draw.random() < 0.2}
        in_halves = not self.window and draw.random() < 0.3

        def step(cache, q, k, v, **options):
            if not in_halves:
                return cache(q, k, v, **options)
            cache.append(k, v, **{name: options[name] for name in options if name not in choices})
            return cache.attend(q, **options)

        own = {"counts": self.given(counts)} if has_counts else {}
        inputs = (part.to(self.device) for part in (q, k, v))
        call = self.bound(step, *inputs, **on_device(options | self.rotary, self.device), **own)
        expected = []
        for row, (single, count) in enumerate(zip(self.singles, counts, strict=True)):
            if single and single.capacity and not self.window and single.num_tokens + count > single.capacity:
                raise Refused(*[call] * (not self.is_in_graph))
            parts = [part[row : row + 1, :, :count] for part in (q, k, v)]
            expected.append(single and self.expected(single, row, *parts, options))

        def check(out):
            for row, count in enumerate(counts):
                found = out[row : row + 1].cpu()
                if expected[row] is None:
                    assert found.isnan().all()
                else:
                    assert_accurate(found[:, :, :count], *expected[row][0], **expected[row][1])
                    assert not found[:, :, count:].any()

        self.check = check
        return call

    def expected(self, single, row, q, k, v, options):
        """Appends to the single, and gives the arguments of the float64 definition for this step."""
        length, count = single.num_tokens, q.shape[2]
        if self.rotary:
            cos, sin, interleaved = self.rotary.values()
            q, k = (torch.ops.fm_attn.rotate(part, cos, sin, length, None, interleaved) for part in (q, k))
        keys, values = (part.to(self.dtype) for part in numbers_in(single.recent(None, k, v), single))
        single.append(k, v)
        options = options | ({"window_size": (self.window - 1, 0)} if self.window else {})
        if "mask" in options:
            options["mask"] = options["mask"][row : row + 1, :, :count, : length + count]
        if "kv_start" in options:
            options["kv_start"] = max(options["kv_start"] - (length + count - keys.shape[2]), 0)
        return (q, keys, values), options | {"causal": True}

    def op_bad_count(self):
        batch = len(self.singles)
        counts, row = [0] * batch, self.draw.randrange(batch)
        counts[row] = self.draw.choice([-1, 3])
        given, (_, k, v) = self.given(counts), self.new_rows(batch, 2, [2] * batch)
        if isinstance(given, list) and self.is_compiled:
            raise Refused
        call = self.bound(
            lambda cache, k, v, counts: cache.append(k, v, counts=counts), k.to(self.device), v.to(self.device), given
        )
        if not self.is_unseen(given):
            raise Refused(call)
        self.spoil([row])
        return call

    def spoil(self, rows):
        """One row stays valid, since a cache with none refuses every call that reads its lengths."""
        self.singles = [None if row in rows else single for row, single in enumerate(self.singles)]
        if not any(self.singles):
            raise Refused

    def op_rollback(self):
        amounts = [self.draw.choice([0, 0, 1, 2, 5, single.num_tokens if single else 0]) for single in self.singles]
        given = self.given(amounts)
        if self.draw.random() < 0.3:
            given, amounts = amounts[0], amounts[:1] * len(amounts)
        call, too_far = self.bound(lambda cache, n: cache.rollback(n), given), []
        for row, (single, amount) in enumerate(zip(self.singles, amounts, strict=True)):
            try:
                single and single.rollback(amount)
            except ValueError:
                too_far.append(row)
        if too_far and not self.is_unseen(given):
            raise Refused(lambda: (self.cache.num_tokens, call()))  # the host then knows every row
        self.spoil(too_far)
        return call

    def some_rows(self):
        return self.draw.sample(range(len(self.singles)), self.draw.randint(0, len(self.singles)))

    def op_reset(self):
        rows = self.some_rows()
        for row in rows:
            self.singles[row] = fa.KVCache(1, 2, self.dim, self.cache.capacity, **self.kind)
        return self.bound(lambda cache, rows: cache.reset(rows), self.given(rows))

    def op_reorder(self):
        batch = len(self.singles)
        indices = self.draw.choices(range(batch), k=self.draw.choice([batch, batch, self.draw.randint(1, 4)]))
        self.singles, given = [copy.deepcopy(self.singles[index]) for index in indices], self.given(indices)
        self.spoil([])
        if len(indices) != batch:
            return lambda: self.cache.reorder(given)
        return self.bound(lambda cache, indices: cache.reorder(indices), given)

    def op_copy_rows(self):
        rows = self.some_rows()
        batch, capacity = self.draw.choice([1, len(rows)]), self.capacity(can_grow=not self.is_compiled)
        counts = [self.draw.randint(0, 25) for _ in range(batch)]
        _, k, v = self.new_rows(batch, 25, counts) if batch else [torch.zeros(0, 2, 25, self.dim, dtype=self.dtype)] * 3
        source = poisoned_cache(batch, 2, self.dim, capacity, device=self.device, **self.kind)
        source.append(k.to(self.device), v.to(self.device), counts=self.given(counts))
        for nth, row in enumerate(rows):
            single, origin = fa.KVCache(1, 2, self.dim, capacity, **self.kind), nth % batch
            single.append(*(part[origin : origin + 1, :, : counts[origin]] for part in (k, v)))
            if not self.window and counts[origin] > (self.cache.capacity or POSITIONS):
                raise Refused
            single.capacity, self.singles[row] = self.cache.capacity, single
        return self.bound(lambda cache, rows, source: cache.copy_rows(rows, source), self.given(rows), source)

    def op_set_capacity(self):
        capacity = self.capacity(can_grow=not self.is_compiled)
        longest = max(single.num_tokens for single in self.singles if single)
        if not self.window and longest > (capacity or POSITIONS):
            raise Refused
        self.cache.capacity = capacity
        for single in filter(None, self.singles):
            single.capacity = capacity
        return lambda: None

    def op_save_and_load(self):
        if not all(self.singles):
            raise Refused(lambda: self.cache.save(self.path))
        self.cache.save(self.path)
        self.cache = fa.KVCache.load(self.path, device=self.device)
        return lambda: None


@pytest.mark.parametrize("is_long", [False, long_case(True)], ids=["quick", "long"])
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_random_sequences(device, is_compiled, is_long, tmp_path):
    count = 2 if is_compiled else 4 if device == "mps" and SIMULATED else 20 if device == "cpu" else 8
    for seed in range(count, 40 * count) if is_long else range(count):
        sequence = Sequence(seed, device, is_compiled, tmp_path)
        try:
            sequence.run(15 if is_compiled else 30)
        except (Exception, pytest.fail.Exception) as error:
            raise AssertionError(f"seed {seed}: " + "; ".join(sequence.log)) from error
