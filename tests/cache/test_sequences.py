"""A `KVCache` against a plain list of tokens, through random sequences of every public operation.

Each operation runs under a random grad mode, and may be stopped at a random line or allocation. A failure's message has
its seed and the operations so far.
"""

import copy
import random
from dataclasses import dataclass, replace

import pytest
import torch
from support import DTYPES, SIMULATED, assert_accurate, long_case, make_inputs, on_device
from support.caches import as_stored, numbers_in, pickled, poisoned_cache
from support.interrupts import is_stopped

MODES = [torch.no_grad, torch.enable_grad, torch.inference_mode]
CHUNKS = [0, 1, 1, 1, 2, 3, 7, 19, 45]


@dataclass(frozen=True)
class Tokens:
    """What a cache stands for. Nothing in it is ever written in place."""

    k: torch.Tensor  # every token since the start, as stored
    v: torch.Tensor
    capacity: int | None
    window: int | None
    lost: int = 0  # how many of the first tokens a ring has overwritten
    is_vague: bool = False  # a ring whose length was written unseen on a GPU cannot know `lost` exactly

    def __len__(self):
        return self.k.shape[2]

    def changed(self, **fields):
        new = replace(self, **fields)
        return replace(new, lost=max(new.lost, len(new) - new.capacity)) if self.window else new

    def each(self, change, **fields):
        return self.changed(k=change(self.k), v=change(self.v), **fields)

    def first(self, n, **fields):
        return self.each(lambda rows: rows[:, :, :n], **fields)

    def emptied(self, is_vague=False):
        return self.first(0, lost=0, is_vague=is_vague)

    def serves(self, position):
        """Whether a query there would find all its keys."""
        return position >= 0 and (not self.window or max(position - self.window + 1, 0) >= self.lost)


def holds(cache, tokens):
    """It looks at a copy, since a look could refresh what the cache has noted on the host."""
    cache = copy.deepcopy(cache)
    if (cache.num_tokens, cache.length.item(), cache.capacity) != (len(tokens), len(tokens), tokens.capacity):
        return False
    found = numbers_in(cache.recent(min(len(tokens), tokens.window - 1) if tokens.is_vague else None), cache)
    first = len(tokens) - found[0].shape[2] if tokens.is_vague else tokens.lost
    pairs = zip(found, (tokens.k, tokens.v), strict=True)
    return all(torch.equal(rows, expected[:, :, first:].double()) for rows, expected in pairs)


class Sequence:
    """Each `op_` method gives a call, and the tokens after it, or None if it must be refused."""

    def __init__(self, seed, device):
        torch.manual_seed(seed)
        self.draw = draw = random.Random(seed)
        self.device, self.is_lean = device, device == "mps" and SIMULATED  # where each kernel variant takes seconds
        self.dtype = torch.float16 if self.is_lean else draw.choice(DTYPES)
        self.sizes = [draw.choice([5, 8] if self.is_lean else [5, 8, 20, 64]) for _ in "kv"]
        self.kv_heads, batch = draw.randint(1, 2), draw.randint(1, 3)
        window = draw.choice([None, None, draw.randint(1, 9), draw.randint(1, 9)])
        capacity = window + draw.randint(0, 9) if window else draw.choice([None, draw.randint(1, 120)])
        kind = {
            "sliding_window": window,
            "quantize": draw.choice([None, None, "int8", "int4"]),
            "value_dim": self.sizes[1],
        }
        cache = poisoned_cache(batch, self.kv_heads, self.sizes[0], capacity, dtype=self.dtype, device=device, **kind)
        empty = (torch.zeros(batch, self.kv_heads, 0, size) for size in self.sizes)
        self.pairs, self.log = [[cache, Tokens(*empty, capacity, window)]], [repr(cache)]

    def run(self, steps):
        names = [name for name in dir(self) if name.startswith("op_")] + ["op_step"] * 5 + ["op_rollback"] * 2
        for _ in range(steps):
            pair, name, mode = self.draw.choice(self.pairs), self.draw.choice(names), self.draw.choice(MODES)
            self.cache, self.tokens = pair
            self.check = lambda result: None
            self.log.append(f"{name} under {mode.__name__}")
            pair[1] = self.outcome(mode, *getattr(self, name)())
            if name == "op_convert":
                self.cache.to(self.device, self.dtype)
            assert holds(*pair)
        assert all(holds(*pair) for pair in self.pairs)

    def outcome(self, mode, call, after):
        results, before, stopped = [], self.tokens, False
        if after is None:
            if not before.is_vague:
                with mode(), pytest.raises(ValueError, match=r"cache|ring|must"):
                    call()
            return before
        try:
            with mode():
                if not before.is_vague:  # `holds` sees too little of a vague ring to tell old from new
                    stopped = is_stopped(self.draw, lambda: results.append(call()), lines=90, ops=12)
                else:
                    results.append(call())
        except ValueError as error:
            if before.is_vague and any(word in str(error) for word in ("ring", "n is", "holds only")):
                return before
            raise
        if stopped:
            self.log.append("stopped")
            return after if holds(self.cache, after) else before
        self.check(*results)
        return after

    def new(self, count):
        """q, k and v on the device, and the tokens with k and v appended."""
        heads, old = (2 * self.kv_heads, self.kv_heads, self.sizes[0]), self.tokens
        rows = make_inputs(
            heads, count, count, batch=len(old.k), dtype=self.dtype, value_dim=self.sizes[1], peaked=True
        )
        k, v = (
            torch.cat([a, b.float()], 2) for a, b in zip((old.k, old.v), as_stored(self.cache, *rows[1:]), strict=True)
        )
        return *(part.to(self.device) for part in rows), old.changed(k=k, v=v)

    def if_it_fits(self, tokens):
        return tokens if tokens.window or len(tokens) <= (tokens.capacity or len(tokens)) else None

    def options(self, q, tokens):
        """Also sets the check of the result."""
        choices = {"scale": 0.3, "kv_start": self.draw.randint(0, 4)}
        if not self.is_lean:
            choices |= {"softcap": 5.0, "sinks": torch.randn(q.shape[1]), "alibi_slopes": torch.rand(q.shape[1])}
        if not (self.is_lean or tokens.window):
            choices |= {"window_size": (5, 0), "mask": torch.rand(q.shape[2], len(tokens)) < 0.7}
        given = {name: value for name, value in choices.items() if self.draw.random() < 0.2}
        window = {"window_size": (tokens.window - 1, 0)} if tokens.window else {}
        k, v = tokens.k.to(self.dtype), tokens.v.to(self.dtype)
        self.check = lambda result: assert_accurate(result[0], q, k, v, result[1], causal=True, **given, **window)
        return on_device(given, self.device) | {"return_lse": True}

    def op_step(self):
        q, k, v, after = self.new(self.draw.choice(CHUNKS))
        options = self.options(q, after)
        return lambda: self.cache(q, k, v, **options), self.if_it_fits(after)

    def op_append(self):
        _, k, v, after = self.new(self.draw.choice(CHUNKS))
        return lambda: self.cache.append(k, v), self.if_it_fits(after)

    def op_attend(self):
        count = self.draw.randint(0, min(len(self.tokens), 8))
        q = self.new(count)[0]
        options = self.options(q, self.tokens)
        return lambda: self.cache.attend(q, **options), self.tokens if self.tokens.serves(
            len(self.tokens) - count
        ) else None

    def op_another_batch(self):
        q, k, v = (torch.cat([rows, rows]) for rows in self.new(self.draw.choice([1, 45]))[:3])
        cache = self.cache
        return self.draw.choice(
            [lambda: cache(q, k, v), lambda: cache.recent(0, k, v), lambda: cache.overwrite(k, v)]
        ), None

    def op_rollback(self):
        n = self.draw.choice([0, 1, 2, 3, 5, 9, len(self.tokens)])
        kept = len(self.tokens) - n
        return lambda: self.cache.rollback(n), self.tokens.first(kept) if self.tokens.serves(kept) else None

    def op_reset(self):
        if self.draw.random() < 0.5:
            return self.cache.reset, self.tokens.emptied()
        model = torch.nn.Sequential(self.cache)
        return lambda: model.to_empty(device=self.device), self.tokens.emptied()

    def op_reorder(self):
        batch = len(self.tokens.k)
        indices = self.draw.choices(range(batch), k=self.draw.choice([batch, batch, self.draw.randint(1, 4)]))
        given = self.draw.choice([indices, torch.tensor(indices).to(self.device)])
        return lambda: self.cache.reorder(given), self.tokens.each(lambda rows: rows[indices])

    def op_reserve(self):
        slots, capacity = self.draw.randint(0, 25 if self.tokens.window else 150), self.tokens.capacity
        return lambda: self.cache.reserve(slots), self.tokens.changed(capacity=capacity and max(capacity, slots))

    def op_set_capacity(self):
        tokens = self.tokens
        slots = self.draw.randint(1, 20) if tokens.window else self.draw.choice([None, self.draw.randint(1, 150)])
        is_possible = slots is None or slots >= (tokens.window or len(tokens))
        return lambda: setattr(self.cache, "capacity", slots), tokens.changed(capacity=slots) if is_possible else None

    def op_recent(self):
        n, (_, k, v, longer) = self.draw.randint(0, 12), self.new(self.draw.choice([0, 2]))
        first = len(self.tokens) - n

        def check(view):
            for found, rows in zip(numbers_in(view, self.cache), (longer.k, longer.v), strict=True):
                assert torch.equal(found, rows[:, :, first:].double())

        self.check = check
        return lambda: self.cache.recent(n, k, v), self.tokens if first >= self.tokens.lost else None

    def op_overwrite(self):
        n, tokens = self.draw.randint(0, 6), self.tokens
        first = len(tokens) - n
        self.tokens = tokens.first(max(first, 0))
        _, k, v, after = self.new(n)
        self.tokens = tokens
        return lambda: self.cache.overwrite(k, v), after if first >= tokens.lost else None

    def op_read(self):
        cache = self.cache
        reads = [lambda: cache.num_tokens, lambda: cache.length.item(), lambda: cache.view().kv_len.max().item()]

        def check(length):
            assert length == len(self.tokens)

        self.check = check
        return self.draw.choice(reads), self.tokens

    def op_write_length(self):
        cache, tokens = self.cache, self.tokens
        n = len(tokens) - self.draw.randint(1, 4)
        n = n if tokens.serves(n) and not tokens.is_vague else 0
        value = torch.tensor(n, dtype=torch.int32).to(self.device)
        counted = [lambda: cache.length.fill_(n), lambda: setattr(cache, "length", value + 0)]
        unseen = [lambda: cache.length.data.fill_(n), lambda: setattr(cache.length, "data", value)]
        unseen += [lambda: cache.length.numpy().fill(n)] * (self.device == "cpu")
        write = self.draw.choice(counted + unseen)
        is_vague = bool(tokens.window) and (tokens.is_vague or (write in unseen and self.device != "cpu"))
        return write, tokens.first(n, is_vague=is_vague) if n else tokens.emptied(is_vague)

    def op_edit_values(self):
        cache = self.cache
        if cache.quantize == "int4":
            return self.op_read()
        edit = self.draw.choice([lambda: setattr(cache, "values", -cache.values), lambda: cache.values.neg_()])
        return edit, self.tokens.changed(v=-self.tokens.v)

    def op_convert(self):
        model, dtype = torch.nn.Sequential(self.cache), self.dtype
        conversions = [lambda: model.to(memory_format=torch.channels_last), lambda: model.type(dtype), model.state_dict]
        conversions += [model.share_memory] * (self.device == "cpu")
        away = self.draw.choice([model.cpu, model.float])
        return self.draw.choice([*conversions, away]), self.tokens

    def op_copy(self):
        duplicate = self.draw.choice([copy.copy, copy.deepcopy] + [pickled] * (not self.is_lean))  # no simulated load
        self.check = lambda twin: self.pairs.append([twin, self.tokens])
        return lambda: duplicate(self.cache), self.tokens


def run(seeds, device, steps=30):
    for seed in seeds:
        sequence = Sequence(seed, device)
        try:
            sequence.run(steps)
        except (Exception, pytest.fail.Exception) as error:
            raise AssertionError(f"seed {seed}: " + "; ".join(sequence.log)) from error


@pytest.mark.parametrize("is_long", [False, long_case(True)], ids=["quick", "long"])
def test_random_sequences(device, is_long):
    count = 6 if device == "mps" and SIMULATED else 30 if device == "cpu" else 12  # a GPU compiles each new variant
    run(range(count, 40 * count) if is_long else range(count), device)
