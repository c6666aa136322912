// Brings tiles of rows from device memory into threadgroup memory, and owns the barriers that this takes.
#pragma once

#include "kernels/mma/lowering.h"

// With one buffer, keys and values take turns in it, at the cost of a second barrier each.
FM_CONST bool kSharedBuffer = FM_SHARED_BUFFER != 0;
FM_CONST bool kFetchesAhead = FM_FETCHES_AHEAD != 0;

FM_CONST int kLineChunks = 128 / kChunkBytes;  // that one prefetch brings

// Quantized values pass through registers, where they are widened.
template <int Format>
struct CacheTransfer {
  using Type = HeldTransfer<typename Reader<Format>::Loaded>;
};

template <>
struct CacheTransfer<kPlain> {
  using Type = Transfer;
};

// All threads of the threadgroup call each verb together. Two stages must alternate: the barrier in one's receive()
// is what shows that the other's last tile has been read, and may be requested anew.
template <int Rows, int Width, typename Carrier = Transfer>
struct Stage {
  FM_CONST int kRowChunks = PaddedRows<Width>::kChunks;
  FM_CONST int kChunks = Rows * kRowChunks;
  FM_CONST int kTurns = (kChunks + kThreads - 1) / kThreads;

  PaddedRows<Width> staged;
  uint thread_index;
  Carrier transfers[kTurns];

  FM_FUNC Stage(threadgroup Chunk* buffer, uint index) : staged{buffer}, thread_index(index) {}

  // Starts fetching the tile that begins at `first`. Absent rows arrive as zeros.
  template <typename Source>
  FM_FUNC void request(Source source, int first) {
    // All addresses come first: the compiler would not share a page's look-up across a transfer.
    const int common = kWholeRows ? row(0) : 0;
    typename Source::Located located[kTurns];
    FM_EACH (turn, kTurns) located[turn] = source.at(first + common, row(turn) - common, chunk(turn));
    FM_EACH (turn, kTurns) {
      if (has_chunk(turn)) transfers[turn].start(destination(turn), located[turn]);
    }
  }

  // Starts a later tile on its way to the GPU's cache, while the buffer is still in use. A thread takes whole rows.
  template <typename Source>
  FM_FUNC void prefetch(Source source, int first) const {
    FM_EACH (turn, ceil_div(Rows, kThreads)) {
      if (turn * kThreads + int(thread_index) >= Rows) continue;
      FM_EACH (line, ceil_div(kRowChunks, kLineChunks))
        Carrier::prefetch(source.at(first + int(thread_index), turn * kThreads, line * kLineChunks));
    }
  }

  FM_FUNC void receive() const {
    if (kSharedBuffer) sync_threadgroup();
    finish_transfers();
    await_transfers();
    sync_threadgroup();
  }

  FM_FUNC void finish_transfers() const {
    FM_EACH (turn, kTurns) {
      if (has_chunk(turn)) transfers[turn].finish(destination(turn));
    }
  }

  // Adjacent threads take adjacent chunks. Where a turn is whole rows, a thread keeps its column, and saying so lets
  // the compiler step each address by a constant.
  FM_CONST bool kWholeRows = kThreads % kRowChunks == 0;
  FM_FUNC uint position(int turn) const { return uint(turn * kThreads) + thread_index; }
  FM_FUNC bool has_chunk(int turn) const { return (turn + 1) * kThreads <= kChunks || position(turn) < uint(kChunks); }
  FM_FUNC int chunk(int turn) const { return int(position(kWholeRows ? 0 : turn) % uint(kRowChunks)); }
  FM_FUNC int row(int turn) const {
    return kWholeRows ? turn * (kThreads / kRowChunks) + int(thread_index / uint(kRowChunks))
                      : int(position(turn) / uint(kRowChunks));
  }
  FM_FUNC threadgroup Chunk* destination(int turn) const { return staged.chunk_at(row(turn), chunk(turn)); }
};

// Copies a tile without keeping registers for it. The caller owns the barriers, and must await the transfers.
template <int Rows, int Width, typename Source>
FM_FUNC void send(PaddedRows<Width> to, Source source, int first, uint thread_index) {
  Stage<Rows, Width> stage(to.base, thread_index);
  stage.request(source, first);
  stage.finish_transfers();
}
