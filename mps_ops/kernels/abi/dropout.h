// Which probabilities dropout keeps. The answer depends only on the seed and on the probability's place, so every back
// end and tiling gives the same one, forward and backward. torch_fm_attn/reference.py spells it out too.
#pragma once

#include "kernels/abi/portable.h"

namespace fm {

// The finalizer of MurmurHash3. Philox would take ten times the multiplications, which are slow on an Apple GPU.
FM_FUNC uint32_t scramble(uint32_t word) {
  word = (word ^ word >> 16) * 0x85ebca6bu;
  word = (word ^ word >> 13) * 0xc2b2ae35u;
  return word ^ word >> 16;
}

// Each query row and each key gets a random word, and their sum decides. Positions and keys count from the start of
// their own sequence.
struct DropoutRng {
  uint32_t seed_low;
  uint32_t seed_high;
  uint32_t threshold;  // the chance of being dropped, in units of 2^-32

  FM_FUNC uint32_t key_word(int key) const { return scramble(uint32_t(key) ^ seed_high); }

  // `flat_head` is batch row x H + query head.
  FM_FUNC uint32_t row_word(uint32_t flat_head, int position) const {
    return scramble(scramble(flat_head ^ seed_low) + key_word(position));
  }

  FM_FUNC bool keeps(uint32_t row, uint32_t key) const { return scramble(row + key) >= threshold; }
};

}  // namespace fm
