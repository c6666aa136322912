"""`hf.Cache` against `DynamicCache`, through random sequences of every operation of transformers' cache protocol.

Each operation runs under a random grad mode, and may be stopped at a random line or allocation. A failure's message has
its seed and the operations so far.
"""

import copy
import random

import pytest
import torch
import transformers
from support import SIMULATED, assert_accurate, long_case, make_inputs
from support.caches import pickled
from support.interrupts import is_stopped
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask

from torch_fm_attn import hf, reference

MODES = [torch.no_grad, torch.no_grad, torch.enable_grad, torch.inference_mode]
CHUNKS = [1, 1, 1, 2, 3, 7, 19, 45]
CAPACITY = 200


def layers_copied(cache):
    twin = copy.copy(cache)
    twin.layers = [copy.copy(layer) for layer in cache.layers]
    return twin


class Sequence:
    """Each `op_` method applies one operation to `self.ours` and `self.stock`."""

    def __init__(self, seed, device):
        torch.manual_seed(seed)
        self.draw = draw = random.Random(seed)
        self.device, self.is_lean = device, device == "mps" and SIMULATED  # where each kernel variant takes seconds
        self.dtype = torch.float16 if self.is_lean else draw.choice([torch.float32, torch.float16])
        self.sizes = [draw.choice([5, 8] if self.is_lean else [5, 8, 64]) for _ in "kv"]
        kinds = draw.choices(["sliding_attention", "full_attention"], k=3)
        sizes = {"num_hidden_layers": 3, "layer_types": kinds, "sliding_window": draw.randint(2, 9)}
        self.config = transformers.Gemma2Config(attn_implementation="fm_attn", **sizes)
        self.capacity, self.quantize = draw.choice([None, None, CAPACITY]), draw.choice([None, None, "int8", "int4"])
        self.pairs = [
            [hf.Cache(self.config, self.capacity, self.quantize), transformers.DynamicCache(config=self.config)]
        ]
        self.log, self.was_stopped = [f"{sizes} {self.capacity} {self.quantize}"], False
        self.batch = draw.randint(1, 3)

    def run(self, steps):
        names = [name for name in dir(self) if name.startswith("op_")] + ["op_forward"] * 5 + ["op_crop"]
        for _ in range(steps):
            pair, name, self.mode = self.draw.choice(self.pairs), self.draw.choice(names), self.draw.choice(MODES)
            self.ours, self.stock = pair
            name = name if self.stock.get_seq_length() or name in ("op_record", "op_copy", "op_start") else "op_forward"
            self.log.append(f"{name} under {self.mode.__name__}")
            getattr(self, name)()
            pair[1] = self.stock
            assert self.agree(*pair)
        assert all(self.agree(*pair) for pair in self.pairs)

    def agree(self, ours, stock):
        """It looks at copies, since reading a layer's keys changes how it takes its next step."""
        for mine, theirs in zip(ours.layers, stock.layers, strict=True):
            twin = object.__new__(type(mine))
            vars(twin).update(vars(mine))
            if twin.get_seq_length() != theirs.get_seq_length():
                return False
            pairs = [(twin.keys, theirs.keys), (twin.values, theirs.values)] if theirs.get_seq_length() else []
            for found, expected in pairs:
                if self.was_stopped and theirs.is_sliding:  # it may still show recorded tokens that stock has dropped
                    found = found[:, :, -expected.shape[2] :]
                if not torch.equal(found.cpu(), expected):
                    return False
        return True

    def stops(self, call, lines):
        with self.mode():
            stopped = is_stopped(self.draw, call, lines=lines, ops=lines // 8)
        self.log += ["stopped"] * stopped
        self.was_stopped |= stopped
        return stopped

    def apply(self, change):
        """To the whole cache, which must then be in the old state or the new one."""
        after = copy.deepcopy(self.stock)
        change(after, "cpu")
        if not self.stops(lambda: change(self.ours, self.device), lines=500) or not self.agree(self.ours, self.stock):
            self.stock = after
        elif self.agree(self.ours, after):  # the keys do not show how far it came
            change(self.ours, self.device)
            self.stock = after

    def rows_now(self):
        if self.stock.is_initialized:
            return len(self.stock.layers[0].keys)
        return self.ours.batch_size if self.ours.batch_size > 0 else self.batch

    def as_stored(self, rows):
        if not self.quantize:
            return rows
        return reference.dequantize(*reference.quantize(rows, self.quantize))[..., : rows.shape[3]].to(rows.dtype)

    def op_start(self):
        if self.sizes[0] == self.sizes[1] or not self.capacity:
            with self.mode():
                self.ours.early_initialization(self.rows_now(), 1, self.sizes[0], self.dtype, self.device)
            assert self.ours.is_initialized

    def op_forward(self):
        tokens, batch, length = self.draw.choice(CHUNKS), self.rows_now(), self.stock.get_seq_length()
        if length + tokens > CAPACITY:
            return self.op_reset()
        padding = torch.rand(batch, length + tokens) < 0.8 if not self.is_lean and self.draw.random() < 0.3 else None
        embeds = torch.zeros(batch, tokens, 1, dtype=self.dtype).to(self.device)
        with self.mode():
            given = self.config, embeds, None if padding is None else padding.to(self.device), self.ours
            makers = {False: create_causal_mask, True: create_sliding_window_causal_mask}
            masks = {is_sliding: makers[is_sliding](*given) for is_sliding in set(self.ours.is_sliding)}
        for index, layer in enumerate(self.stock.layers):
            q, *new = make_inputs(
                (2, 1, self.sizes[0]),
                tokens,
                tokens,
                batch=batch,
                dtype=self.dtype,
                value_dim=self.sizes[1],
                peaked=True,
            )
            stored = self.updated(index, *(rows.to(self.device) for rows in new))
            k, v = layer.update(*map(self.as_stored, new))
            if stored:
                with self.mode():
                    attend = transformers.AttentionInterface()["fm_attn"]
                    out, _ = attend(torch.nn.Identity(), q.to(self.device), *stored, masks[layer.is_sliding])
                options = {"window_size": (layer.sliding_window - 1, 0)} if layer.is_sliding else {}
                options |= {} if padding is None else {"mask": padding[:, None, None, -k.shape[2] :]}
                assert_accurate(out.transpose(1, 2), q, k, v, causal=True, **options)
        return None

    def emptied(self, layer):
        """The stock `reset` of transformers 5.17 keeps the tokens, as zeros."""
        fresh = type(layer)(layer.sliding_window) if layer.is_sliding else type(layer)()
        fresh.record_past = getattr(layer, "record_past", False)
        return fresh

    def updated(self, index, k, v):
        """What `update` gives, or None if it was stopped after it had stored the tokens."""
        results = []
        if self.stops(lambda: results.append(self.ours.update(k, v, index)), lines=250):
            if self.ours.layers[index].get_seq_length() != self.stock.layers[index].get_seq_length():
                return None
            with self.mode():
                return self.ours.update(k, v, index)
        return results[0]

    def op_another_batch(self):
        tokens = self.draw.choice([1, 3])
        k, v = (torch.zeros(self.rows_now() + 1, 1, tokens, size, dtype=self.dtype) for size in self.sizes)
        with (
            torch.no_grad(),
            pytest.raises(ValueError, match=f"k has batch size {len(k)}, but it must match the cache's"),
        ):
            self.ours.update(k.to(self.device), v.to(self.device), self.draw.randrange(3))

    def op_record(self):
        for cache in (self.ours, self.stock):
            cache.activate_past_recording()

    def op_crop(self):
        length, window = self.stock.get_seq_length(), self.config.sliding_window
        rings = [layer for layer in self.stock.layers if layer.is_sliding and length >= window]
        n = self.draw.choice([0, 1, 2, 5, 18, 30, length])
        if all(
            ring.record_past and n <= length and ring.keys.shape[2] - n >= min(window - 1, length - n) for ring in rings
        ):
            self.apply(lambda cache, device: cache.crop(-n))
        elif not rings[0].record_past and length > window + 16 and n > 17:
            with pytest.raises(ValueError, match="allows a rollback of only"):
                self.ours.crop(-n)

    def op_reset(self):
        if not self.stops(self.ours.reset, lines=200) or not self.agree(self.ours, self.stock):
            self.stock.layers = [self.emptied(layer) for layer in self.stock.layers]
            self.batch = self.draw.randint(1, 3)

    def op_reorder(self):
        batch = self.rows_now()
        indices = torch.tensor(self.draw.choices(range(batch), k=self.draw.choice([batch, self.draw.randint(1, 4)])))
        is_kept = torch.arange(batch) != self.draw.randrange(1, batch + 1)
        changes = [
            lambda cache, device: cache.reorder_cache(indices.to(device)),
            lambda cache, device: cache.batch_select_indices(indices.to(device)),
            lambda cache, device: cache.batch_select_indices(is_kept),
            lambda cache, device: cache.batch_repeat_interleave(1 + (batch < 3)),
        ]
        self.apply(self.draw.choice(changes))

    def op_edit(self):
        index, name = self.draw.randrange(3), self.draw.choice(["keys", "values"])
        edits = [
            lambda cache: setattr(cache.layers[index], name, -getattr(cache.layers[index], name)),
            lambda cache: getattr(cache.layers[index], name).neg_(),
            lambda cache: getattr(cache.layers[index], name).data[:, :, -1].zero_(),
            lambda cache: [values.neg_() for _, values, *_ in cache],
        ]
        edit = self.draw.choice(edits)
        self.stock = copy.deepcopy(self.stock)
        edit(self.stock)
        with torch.inference_mode():  # where a stock layer's tensors, too, can be written whatever mode made them
            edit(self.ours)

    def op_read(self):
        ours, stock = self.ours, self.stock
        with self.mode():
            rebuilt = transformers.DynamicCache(ours)
        assert rebuilt.is_sliding == ours.is_sliding == stock.is_sliding
        assert (len(ours), ours.is_croppable, ours.is_initialized) == (3, True, True)
        like = transformers.StaticCache(self.config, self.capacity) if self.capacity else stock
        assert (ours.get_max_length(), ours.is_compileable) == (like.get_max_length(), like.is_compileable)
        assert ours.batch_size == (self.rows_now() if self.capacity else stock.batch_size)
        if not self.capacity:
            assert [ours.get_mask_sizes(4, nth) for nth in range(3)] == [
                stock.get_mask_sizes(4, nth) for nth in range(3)
            ]

    def op_offload(self):
        index = self.draw.randrange(3)
        self.stops(lambda: self.ours.offload(index, only_non_sliding=False), lines=120)
        assert self.agree(self.ours, self.stock)
        if self.stops(self.ours.layers[index].prefetch, lines=120):
            self.ours.layers[index].prefetch()

    def op_copy(self):
        duplicate = self.draw.choice([copy.copy, layers_copied, copy.deepcopy] + [pickled] * (not self.is_lean))
        self.stops(lambda: self.pairs.append([duplicate(self.ours), copy.deepcopy(self.stock)]), lines=200)


def run(seeds, device, steps=20):
    for seed in seeds:
        sequence = Sequence(seed, device)
        try:
            sequence.run(steps)
        except (Exception, pytest.fail.Exception) as error:
            raise AssertionError(f"seed {seed}: " + "; ".join(sequence.log)) from error


@pytest.mark.parametrize("is_long", [False, long_case(True)], ids=["quick", "long"])
def test_random_sequences(device, is_long):
    count = 3 if device == "mps" and SIMULATED else 25 if device == "cpu" else 10  # a GPU compiles each new variant
    run(range(count, 40 * count) if is_long else range(count), device)
