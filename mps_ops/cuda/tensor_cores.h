// What the lowerings for NVIDIA's tensor cores have in common.
#pragma once

FM_CONST int kKeyBlocks = kTileKeys / kBlock;

static_assert(kLaneRows % 2 == 0 && kKeyBlocks % 2 == 0, "an mma takes 16 rows, and an ldmatrix 16 keys");

FM_FUNC int block_row_of(uint lane) { return lane / 4; }
FM_FUNC int block_column_of(uint lane) { return lane % 4 * 2; }

FM_CONST int kRowLaneBitLow = 1;
FM_CONST int kRowLaneBitHigh = 2;

FM_FUNC uint shared_address(const void* pointer) { return uint(__cvta_generic_to_shared(pointer)); }

// An asynchronous copy, which takes no registers. With a source size of 0 it reads nothing and writes zeros. A miss
// fetches the whole cache line, which neighbouring lanes want too.
struct Transfer {
  FM_CONST bool kWritesAtStart = true;

  FM_FUNC void start(Chunk* destination, ChunkSource source) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(destination)),
                 "l"(source.address), "r"(source.present ? kChunkBytes : 0));
  }
  FM_FUNC void finish(Chunk*) const {}

  static FM_FUNC void prefetch(ChunkSource source) {
    if (source.present) asm volatile("prefetch.global.L2 [%0];" ::"l"(source.address));
  }
};

FM_FUNC void await_transfers() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Tensor cores take the weights in the values' dtype. Dividing by the sum of the unrounded ones would bias the output,
// so 16-bit kernels also multiply them by a block of ones, and keep that sum as the output's last column block.
FM_CONST bool kRoundsWeights = sizeof(Element) == 2;
FM_CONST bool kHalfWeights = is_same_v<Element, half>;
FM_CONST uint kTwoOnes = kHalfWeights ? 0x3c003c00u : 0x3f803f80u;

using OutputTile = Tile<kValueWidth + kRoundsWeights * kBlock>;

FM_FUNC float applied_weight(const OutputTile& output, int row, float sum) {
  return kRoundsWeights ? output.runs[row][kValueWidth / kBlock][0] : sum;
}

FM_FUNC uint round_pair(float2 pair) {
  uint word;
  if constexpr (is_same_v<Element, half>) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(pair[0]), "f"(pair[1]));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(pair[0]), "f"(pair[1]));
  }
  return word;
}

// The left operand for 16 rows and the keys of one mma. In float32 the lane's two columns stand in for tf32's columns
// c and c + 4, which only reorders the sum as long as the values follow suit.
FM_FUNC uint4 weights_operand(const ScoreTile& weights, int row, int inner) {
  uint4 words;
  FM_EACH (nth, 4) {
    words[nth] = kRoundsWeights ? round_pair(weights.runs[2 * row + nth % 2][2 * inner + nth / 2])
                                : as_type<uint>(weights.runs[2 * row + nth % 2][inner][nth / 2]);
  }
  return words;
}
