// Hopper's wgmma instruction. Four warps, a warpgroup, multiply 64 rows together while their threads do other work.
#pragma once

// Of 16 columns of staged rows, or 16 of the rows. See "matrix descriptor" in NVIDIA's PTX manual.
struct Descriptor {
  ulong bits;

  FM_FUNC Descriptor advanced(int bytes) const { return {bits + bytes / kChunkBytes}; }
};

// FM_FOR_EACH_WIDTH comes from compiler.h. It gives a width, the names of its sums, the numbers a to e of the operands
// that follow them, and the sums themselves.
// clang-format off
#define FM_SUMS(block)                                                                        \
  "+f"(tile.runs[0][kFirstBlock + block][0]), "+f"(tile.runs[0][kFirstBlock + block][1]), \
  "+f"(tile.runs[1][kFirstBlock + block][0]), "+f"(tile.runs[1][kFirstBlock + block][1])

#define FM_TYPES_half ".f16.f16"
#define FM_TYPES_bfloat ".bf16.bf16"
#define FM_TYPES_OF(element) FM_TYPES_##element
#define FM_WGMMA(columns, element, names) \
  "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32" FM_TYPES_OF(element) " {" names "}, "

#define FM_BOTH_STAGED(columns, names, a, b, c, d, e, ...)                                     \
  if constexpr (Columns == columns)                                                            \
    asm volatile(FM_WGMMA(columns, FM_ELEMENT, names) "%" #a ", %" #b ", %" #c ", 1, 1, 0, 0;" \
                 : __VA_ARGS__ : "l"(left.bits), "l"(right.bits), "n"(int(Adds)));

#define FM_LEFT_HELD(columns, names, a, b, c, d, e, ...)                                                         \
  if constexpr (Count == columns)                                                                                \
    asm volatile(FM_WGMMA(columns, FM_ELEMENT, names) "{%" #a ",%" #b ",%" #c ",%" #d "}, %" #e ", 1, 1, 1, 1;" \
                 : __VA_ARGS__ : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right.bits));
// clang-format on

FM_CONST int kMaxProductColumns = 256;

// Starts left x right^T, both staged, over 16 of their columns. Unless it `Adds`, it overwrites the tile.
template <bool Adds, int Columns>
FM_FUNC void wgmma_transposed(Tile<Columns>& tile, Descriptor left, Descriptor right) {
  static_assert(Columns <= kMaxProductColumns, "no wgmma is that wide");
  constexpr int kFirstBlock = 0;
  FM_FOR_EACH_WIDTH(FM_BOTH_STAGED)
}

// Starts adding the product of 16 weights a row and 16 staged rows to `Count` of the tile's columns, from `First` on.
template <int First, int Count, int Columns>
FM_FUNC void wgmma_add(Tile<Columns>& tile, uint4 left, Descriptor right) {
  static_assert(Count <= kMaxProductColumns, "no wgmma is that wide");
  constexpr int kFirstBlock = First / kBlock;
  FM_FOR_EACH_WIDTH(FM_LEFT_HELD)
}

// The compiler does not know that wgmma is asynchronous. This keeps it from moving the tile's uses across a wait.
template <int Columns>
FM_FUNC void pin(Tile<Columns>& tile) {
  constexpr int kFirstBlock = 0;
  FM_EACH (block, Columns / kBlock) asm volatile("" : FM_SUMS(block)::"memory");
}

// A product's instructions stand between these two.
FM_FUNC void begin_product() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FM_FUNC void end_product() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Products finish in order. The last `Later` of them may still run.
template <int Later = 0, int Columns>
FM_FUNC void await_product(Tile<Columns>& tile) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Later) : "memory");
  pin(tile);
}

// wgmma reads threadgroup memory by another path than the threads write it.
FM_FUNC void show_to_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
