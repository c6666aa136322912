"""What changes a cache's rows one by one: rolling back, emptying, reordering and replacing them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._compat.pytorch import copy_all, zero_all
from .._dispatch.arguments import integer_in
from . import rows as stored
from .host_copy import Known
from .per_row import Integers, for_each_row, on_device, row_indices
from .ring import Ring
from .state import CacheState


def _if_exact(known: Known | None, values: Integers) -> Known | None:
    """New lengths are worked out on the host if it can see all that they depend on, and otherwise on the device."""
    return None if known is None or known.lags is None or isinstance(values, Tensor) else known


def _matches(rows: Integers, lengths: Tensor) -> Tensor:
    """[B, len(rows)]. An index out of range, which only a GPU can hold, matches no row."""
    return torch.arange(len(lengths), device=lengths.device)[:, None] == on_device(rows, lengths.device)


class CacheBatch(CacheState):
    def rollback(self, n: int | Sequence[int] | Tensor) -> None:
        """Forgets the last n tokens of every row, or `n[b]` of row b."""
        amounts = for_each_row("n", integer_in("n", n, 0) if isinstance(n, int) else n, self._batch(), self._is_eager())
        known = self._known_without_waiting() if isinstance(amounts, Tensor) else self._known(exact=True)
        if known and isinstance(amounts, list):
            if known.lags is None and max(amounts, default=0) > known.longest:
                known = self._read_valid()
            if known.lags is not None:
                return self._roll_back_known(known, amounts)
        lengths, oldest = self._lengths_and_oldest(None)
        kept = lengths - on_device(amounts, lengths.device)
        is_possible = (kept >= 0) & (kept <= lengths)
        if self.sliding_window:
            is_possible = is_possible & Ring(self.sliding_window, self._slots(), lengths, oldest).holds_window_of(kept)
        self._set_lengths(kept.where(is_possible, -1), oldest, known)

    def _roll_back_known(self, known: Known, amounts: list[int]) -> None:
        rings = self._rings(known) if self.sliding_window else []
        for row, (length, n) in enumerate(zip(known.lengths, amounts, strict=True)):
            if 0 <= length < n:
                raise ValueError(f"n is {n}, but {self._name_of_row(row)} holds only {length} tokens")
            if rings and length >= 0 and not (ring := rings[row]).holds_window_of(length - n):
                raise ValueError(
                    f"n is {n}, but the ring's capacity of {ring.slots} allows a rollback of only "
                    f"{length - ring.first_held() - ring.window + 1} in {self._name_of_row(row)}"
                )
        if len(set(amounts)) == 1:  # the lags stay, so one small write does it
            oldest = tuple(ring.first_held() for ring in rings) or known.oldest
            self._host.note(self._counter().sub_(amounts[0]), Known(known.longest - amounts[0], known.lags, oldest))
        else:
            lengths, held_from = self._lengths_and_oldest(known)
            self._set_lengths(lengths - on_device(amounts, lengths.device), held_from, known)

    def reset(self, rows: int | Sequence[int] | Tensor | None = None) -> None:
        """Empties those batch rows, or all of them, and keeps the buffers."""
        is_eager = self._is_eager()
        if rows is None:
            zero_all([self._counter(), self._lags, self._oldest])
            if is_eager:
                self._note_empty()
            return
        indices, known = self._named(rows), self._known_without_waiting()
        lengths, oldest = self._lengths_and_oldest(_if_exact(known, indices))
        is_chosen = _matches(indices, lengths).any(1)
        self._set_lengths(lengths.masked_fill(is_chosen, 0), oldest.masked_fill(is_chosen, 0), known)

    def _named(self, rows: int | Sequence[int] | Tensor) -> Integers:
        return row_indices("rows", [rows] if isinstance(rows, int) else rows, self._batch(), self._is_eager())

    def reorder(self, indices: Sequence[int] | Tensor) -> None:
        """Makes batch row i what row `indices[i]` was, as in beam search. Repeats are allowed.

        Another number of indices becomes the batch size. That moves the buffers, so a graph cannot do it.
        """
        self._reorder(indices, is_trusted=False)

    def _reorder(self, indices: Sequence[int] | Tensor, is_trusted: bool) -> None:
        is_eager, batch = self._is_eager(), self._batch()
        chosen = row_indices("indices", indices, batch, is_eager)
        if len(chosen) != batch and not is_eager:
            raise ValueError(f"indices has {len(chosen)} entries, but a graph must keep the batch size, {batch}")
        known = self._known_without_waiting()
        keeps_lengths = is_eager and self._has_equal_rows() and (is_trusted or isinstance(chosen, list))
        choice = stored.Choice.of(on_device(chosen, self.keys.device), batch)
        if len(chosen) == batch:
            # Copying the free slots too costs less than a wait for the lengths.
            live = self._host.current(self._counter(), exact=True) if known else None
            targets = [part[:, :, : max(live.longest, 0) if live else None] for part in self._rows().values()]
            sources = [choice.of_rows(part) for part in targets]
            if keeps_lengths:
                copy_all(targets, sources)
            else:
                self._set_lengths(*self._reordered_lengths(known, chosen), known, targets, sources)
            return
        with torch.inference_mode(False):
            buffers = {name: choice.of_rows(part) for name, part in self._rows().items()}
            if keeps_lengths:
                self._resize_equal_batch(len(chosen), buffers)
            else:
                self._set_batch(*self._reordered_lengths(known, chosen), known, buffers)

    def _reordered_lengths(self, known: Known | None, indices: Integers) -> tuple[Tensor, Tensor]:
        lengths, oldest = self._lengths_and_oldest(_if_exact(known, indices))
        choice = stored.Choice.of(on_device(indices, lengths.device), len(lengths))
        return lengths[choice.indices].where(choice.is_valid, -1), oldest[choice.indices]

    def copy_rows(self, rows: int | Sequence[int] | Tensor, source: CacheState) -> None:
        """Makes row `rows[i]` a copy of row i of another cache. A source with one row goes to all of `rows`.

        The source must have the same heads, window, dtype and number formats. It may have any capacity and device.
        """
        is_eager, device = self._is_eager(), self.keys.device
        self._require_same_kind(source)
        indices = self._named(rows)
        if source._batch() not in (1, len(indices)):
            raise ValueError(f"source has {source._batch()} rows, but it must have one, or one for each entry of rows")
        if source._grows and not is_eager:
            raise ValueError("source is a growing KVCache, which cannot be part of a graph: give it a capacity")
        if isinstance(indices, list) and len(set(indices)) < len(indices):
            raise ValueError(f"rows is {indices}, but it must not name a row twice")
        if len(indices) == 0:
            return
        theirs, own = self._make_room_for(source), self._known_without_waiting()
        is_on_host = _if_exact(theirs, indices) and _if_exact(own, indices)
        lengths, oldest = self._lengths_and_oldest(own if is_on_host else None)
        new_lengths, new_oldest = (
            part.to(lengths.device) for part in source._lengths_and_oldest(theirs if is_on_host else None)
        )
        if self.sliding_window:
            new_oldest = new_oldest.maximum(new_lengths - self._slots())
        else:
            new_lengths = new_lengths.where(new_lengths <= source._slots(), -1)  # a graph may have overfilled it
        matches = _matches(indices, lengths)
        is_chosen, origin = matches.any(1), matches.int().argmax(1).clamp(max=source._batch() - 1)

        targets, sources = [], []
        for part, new in zip(self._rows().values(), self._laid_out_alike(source, theirs), strict=True):
            part, new = part[:, :, : new.shape[2]], new.to(device, copy=source is self)
            if isinstance(indices, Tensor):
                targets.append(part)
                sources.append(new[origin].where(is_chosen.view(-1, 1, 1, 1), part))
            else:
                targets += [part[row] for row in indices]
                sources += new.expand(len(indices), -1, -1, -1).unbind()
        lengths, oldest = new_lengths[origin].where(is_chosen, lengths), new_oldest[origin].where(is_chosen, oldest)
        bound = Known(max(own.longest, theirs.longest)) if own and theirs else None
        self._set_lengths(lengths, oldest, bound, targets, sources)

    def _require_same_kind(self, source: CacheState) -> None:
        if not isinstance(source, CacheState):
            raise TypeError(f"source is a {type(source).__name__}, but it must be a KVCache")
        for (name, own), theirs in zip(self._kind().items(), source._kind().values(), strict=True):
            if theirs != own:
                raise ValueError(f"source has {name}={theirs!r}, but it must match the cache's, {own!r}")

    def _make_room_for(self, source: CacheState) -> Known | None:
        """Gives what is known of the source's rows."""
        theirs = source._known(exact=True)
        if theirs and not self.sliding_window and theirs.longest > min(self._slots(), source._slots()):
            longest, theirs = max(source._tokens_held() or [0]), source._known_rows()
            if longest > self._slots():
                if not self._grows:
                    raise ValueError(
                        f"source holds {longest} tokens, which would pass the cache's capacity of {self._slots()}"
                    )
                self._resize(stored.grown_capacity(longest), self._known_without_waiting() or Known(0))
        return theirs

    def _laid_out_alike(self, source: CacheState, theirs: Known | None) -> list[Tensor]:
        """The source's tensors, with each token in the slot that it has in this cache."""
        parts, slots = source._rows().values(), self._slots()
        if self.sliding_window and slots != source._slots():
            return [stored.in_ring_of(slots, part, *source._lengths_and_oldest(None)) for part in parts]
        return [part[:, :, : min(theirs.longest, slots) if theirs else slots] for part in parts]


def reorder_beams(cache: CacheBatch, indices: Tensor) -> None:
    """`reorder`, for a caller that needs the length on the host at every step.

    Indices on a GPU then leave equal rows equal, and a bad one only fills its row's keys and values with NaN.
    """
    cache._reorder(indices, is_trusted=True)
