"""The lengths of a cache's rows: how they are stored, what the host knows of them, and how they are written."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._compat.pytorch import BufferModule, break_graph, copy_all, is_jit_traced
from .._extension.limits import MAX_RING_POSITION
from .host_copy import HostCopy, Known
from .per_row import uploaded
from .ring import Ring

ROW_COUNTERS = ("_lags", "_oldest", "_next_length")
COUNTERS = ("length", *ROW_COUNTERS)
JIT_TRACED = "torch.jit.trace would freeze a cache's length: use torch.export or torch.compile"
_GROWING_IN_GRAPH = "a growing KVCache cannot be compiled, exported or captured: give it a capacity"


class CacheLengths(BufferModule):
    """The lengths on the device are the truth. The batch size and the capacity are read off the buffers.

    `length` is the longest row's, and `_lags` says how far each row is behind it. So a write to `length` moves all.
    """

    keys: Tensor
    sliding_window: int | None
    _grows: bool
    _host: HostCopy
    _lags: Tensor
    _oldest: Tensor  # see Ring; zeros in any other cache

    @property
    def length(self) -> Tensor:
        """The tokens appended so far to the longest row, as an int32 scalar on the device."""
        if "length" not in self._buffer_table():
            raise AttributeError("length")  # as `register_buffer` expects of a new name
        self._host.is_handed_out = True
        return self._counter()

    @property
    def lengths(self) -> Tensor:
        """A snapshot of each row's tokens, as int32 [B] on the device. It is negative for a row that gives NaN."""
        return self._counter() - self._lags

    @property
    def num_tokens(self) -> int:
        """`length` as an int. It waits for the GPU only if the host cannot know it, as after a graph."""
        known = self._known_rows()
        if known is None:
            raise ValueError("num_tokens is not known inside a graph: use the tensor `length`")
        return known.longest

    def _counter(self) -> Tensor:
        """`length`, for the cache's own use."""
        counter: Tensor = self._buffer_table()["length"]
        return counter

    def _batch(self) -> int:
        batch: int = self._buffer_table()["keys"].shape[0]
        return batch

    def _slots(self) -> int:
        slots: int = self._buffer_table()["keys"].shape[2]
        return slots

    def _use(self, buffers: dict[str, Tensor]) -> None:
        """Adopts them all in one step, which no interrupt can divide."""
        self._buffer_table().update(buffers)

    def _name_of_row(self, row: int) -> str:
        return "the cache" if self._host.last.are_equal else f"row {row} of the cache"

    def _known(self, exact: bool = False) -> Known | None:
        """None while the call is being traced or captured, where only the device knows the lengths.

        Unless it is `exact`, it may miss an uncounted write on a GPU. That is enough to size a step, whose kernels read
        the true lengths. Either way it may be only a bound.
        """
        counter = self._buffer_table()["length"]
        if self._joins_graph(counter):
            return None
        known = self._host.current(counter, exact)
        return known if known and known.longest >= 0 else self._read_valid()

    def _known_rows(self) -> Known | None:
        """Every row's length, at the price of any wait."""
        known = self._known(exact=True)
        return self._read_valid() if known and known.lags is None else known

    def _known_outside_graph(self) -> Known:
        if (known := self._known_rows()) is None:
            raise ValueError("the cache's buffers cannot move inside a graph")
        return known

    def _known_without_waiting(self) -> Known | None:
        """For a call that refuses no length. It waits only once after a write to `length`, which a ring must notice."""
        if not self._is_eager() or self._host.in_graph:
            return None
        known = self._host.current(self._counter()) or self._read()
        return self._host.current(self._counter(), exact=True) or Known(known.longest)

    def _has_equal_rows(self) -> bool:
        """As far as the host knows without a wait. An uncounted write to `length` leaves them equal."""
        known = None if is_compiling() else self._host.current(self._counter())
        return known is not None and known.are_equal

    def _read_valid(self) -> Known:
        if (known := self._read()).longest < 0:
            raise ValueError("the cache's length is negative, as after a bad count, index or rollback: reset() it")
        return known

    def _read(self) -> Known:
        """Waits for the device. A caller who set a ring's length back past its window vouches for its slots."""
        known = self._host.fetch(self._counter(), self._lags, self._oldest)
        if self.sliding_window:
            oldest = tuple(ring.oldest if ring.holds_window_of(ring.length) else 0 for ring in self._rings(known))
            if oldest != known.oldest:
                self._oldest.copy_(torch.tensor(oldest, device="cpu"))
                known = known._replace(oldest=oldest)
        return self._host.note(self._counter(), known)

    def _rings(self, known: Known) -> list[Ring]:
        assert self.sliding_window
        return [Ring(self.sliding_window, self._slots(), *row) for row in zip(known.lengths, known.oldest, strict=True)]

    def _tokens_held(self) -> list[int] | None:
        """For each row. None in a graph."""
        if (known := self._known_rows()) is None:
            return None
        if self.sliding_window:
            return [max(ring.length - ring.first_held(), 0) for ring in self._rings(known)]
        if known.longest > self._slots():
            raise ValueError(f"the cache has dropped the tokens past its {self._slots()} slots: roll them back first")
        return [max(length, 0) for length in known.lengths]

    def _lengths_and_oldest(self, known: Known | None) -> tuple[Tensor, Tensor]:
        """As int64 [B]: on the CPU from what is known, or else from the device."""
        if known is None:
            lengths, oldest = self._counter() - self._lags.long(), self._oldest.long()
        else:
            lengths, oldest = torch.tensor([known.lengths, known.oldest], dtype=torch.int64, device="cpu")
        return lengths, oldest.maximum(lengths - self._slots()) if self.sliding_window else oldest

    def _counters_for(self, lengths: Tensor, oldest: Tensor) -> tuple[Tensor, ...]:
        """`length`, `_lags` and `_oldest`, on the cache's device."""
        lengths = lengths.clamp(min=-1)
        longest = lengths.amax(0, keepdim=True) if len(lengths) else lengths.new_zeros(1)
        joined = torch.cat([longest, (longest - lengths).clamp(max=MAX_RING_POSITION), oldest]).int()
        length, *others = uploaded(joined, self.keys.device).split([1, len(lengths), len(lengths)])
        return length[0], *others

    def _set_lengths(
        self,
        lengths: Tensor,
        oldest: Tensor,
        bound: Known | None,
        targets: Sequence[Tensor] = (),
        sources: Sequence[Tensor] = (),
    ) -> None:
        """Writes them in one step with the other `targets`. `bound`, if any, holds for the new lengths too."""
        counters = self._counters_for(lengths, oldest)
        copy_all([self._counter(), self._lags, self._oldest, *targets], [*counters, *sources])
        self._note_lengths(lengths, oldest, bound)

    def _set_batch(self, lengths: Tensor, oldest: Tensor, bound: Known | None, buffers: dict[str, Tensor]) -> None:
        """Likewise, for `buffers` of another batch size."""
        length, lags, new_oldest = self._counters_for(lengths, oldest)
        counters = {name: part.clone() for name, part in zip(COUNTERS, (length, lags, new_oldest, lags), strict=True)}
        self._use(buffers | counters)
        self._note_lengths(lengths, oldest, bound)

    def _note_lengths(self, lengths: Tensor, oldest: Tensor, bound: Known | None) -> None:
        if self._is_eager() and lengths.is_cpu:
            self._host.note(self._counter(), Known.of(lengths.tolist(), oldest.tolist()))
        elif bound:
            self._host.note(self._counter(), Known(bound.longest))

    def _note_empty(self) -> None:
        self._host.note(self._counter(), Known(0, (0,) * self._batch(), (0,) * self._batch()))

    @torch.inference_mode(False)
    def _resize_equal_batch(self, batch: int, buffers: dict[str, Tensor]) -> None:
        """It keeps `length` itself, which a caller may hold."""
        known, counter = self._host.last, self._counter()
        oldest = self._rings(known)[0].first_held() if self.sliding_window and known.oldest else 0
        counters = {name: counter.new_full((batch,), oldest if name == "_oldest" else 0) for name in ROW_COUNTERS}
        self._host.note(counter, Known(known.longest))  # wherever this stops, the host's copy is right
        self._use(buffers | counters)
        self._host.note(counter, Known(known.longest, (0,) * batch, (oldest,) * batch))

    def _is_eager(self) -> bool:
        return not self._joins_graph(self._counter())

    def _joins_graph(self, counter: Tensor) -> bool:
        if not (is_compiling() or (counter.is_cuda and torch.cuda.is_current_stream_capturing())):
            if is_jit_traced():
                raise ValueError(JIT_TRACED)
            return False
        if self._grows:
            if torch.compiler.is_dynamo_compiling():
                # Dynamo answers an exception by running the function eagerly, but not from past a graph break.
                break_graph(_GROWING_IN_GRAPH)
            raise ValueError(_GROWING_IN_GRAPH)
        self._host.in_graph = True
        return True


def length_for_a_step(cache: CacheLengths) -> int | None:
    """Unlike `num_tokens`, it waits for the GPU only where an eager step would. It is None in a graph."""
    known = cache._known()
    return None if known is None else known.longest


def counter_of(cache: CacheLengths) -> Tensor:
    """`length`, for a caller that never writes it through `.data` or NumPy."""
    return cache._counter()
