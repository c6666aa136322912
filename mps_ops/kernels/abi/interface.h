// What the host and the kernels agree on: function constants and parameter structs. A kernel's buffers are bound in the
// order of its arguments, as the planner lists them.
#pragma once

#include "kernels/abi/formats.h"
#include "kernels/abi/visibility.h"

// The function constants, all of type int, and their indices. A feature that is off costs a pipeline nothing.
#define FM_FOR_EACH_CONSTANT(CONSTANT)                                   \
  CONSTANT(group_size, 260)                                              \
  CONSTANT(key_dim, 261)                                                 \
  CONSTANT(value_dim, 262)                                               \
  CONSTANT(score_transform, 263)                                         \
  CONSTANT(aligned_output, 264) /* four outputs can be written as one */ \
  CONSTANT(mask_storage, 265)                                            \
  CONSTANT(sink_storage, 266)                                            \
  CONSTANT(slope_storage, 267)                                           \
  CONSTANT(is_ring, 268)                                                 \
  CONSTANT(is_packed, 269)                                               \
  CONSTANT(has_dropout, 270)                                             \
  CONSTANT(stores_grad_logits, 271)                                      \
  CONSTANT(page_size, 272) /* 0 without a block table, or kOnePage */    \
  CONSTANT(commits_length, 273)                                          \
  CONSTANT(has_counts, 274)                                              \
  CONSTANT(block_tokens, 275) /* these two are 0 without a block mask */ \
  CONSTANT(block_keys, 276)                                              \
  CONSTANT(mask_keys_are_adjacent, 277)

namespace fm {

// That a kernel takes beside its parameter struct.
FM_CONST int kMaxBuffers = 29;

// What turns a product q.k into a score. Where the logit is just a positive multiple of the product, the softmax
// applies that factor for free, and the product itself serves.
FM_CONST int kKeepProduct = 0;
FM_CONST int kScaleProduct = 1;
FM_CONST int kCapProduct = 2;
FM_CONST int kModifyProduct = 3;  // by FlexAttention's score function, which also scales it

// A page's size is a multiple of this.
FM_CONST int kPageAlignment = 16;

// The page size of a table with one column. Such a page is a whole cache, and no variant may depend on its length.
FM_CONST int kOnePage = -1;

// Where kv_append puts token t.
FM_CONST int kSlotOfPosition = 0;  // position + t, or nowhere if that is past the end
FM_CONST int kSlotInRing = 1;
FM_CONST int kSlotOfToken = 2;  // t itself, when it only rotates

// What the mask, the sinks, the slopes or the rotary tables are stored as.
FM_CONST int kAbsent = 0;
FM_CONST int kBools = 1;
FM_CONST int kElements = 2;  // q's dtype
FM_CONST int kFloats = 3;

// A mask's tiles are labeled in groups of this many, as a pair of words with a bit for each tile. In the first word it
// says that the tile shows a key, and in the second that it holds anything but "shown, with no bias".
FM_CONST int kTilesPerLabel = 32;

// A block mask is a float32 mask with an entry for each block. That is -inf where the block is empty, 0 where it is
// full, and any other number where the mask function decides.
FM_CONST float kPartialBlock = 1;

// What score and mask functions may capture. Metal binds at most 31 buffers.
FM_CONST int kMaxCaptured = 8;
FM_CONST int kMaxCapturedRank = 4;
FM_CONST int kMaxNumbers = 64;

// A threadgroup's place in a launch's grid. A grid may take several dispatches, so every parameter struct starts with
// the place of its dispatch's first threadgroup.
struct Group {
  int x;
  int y;
  int z;
};

// Of a [batch, head, token, column] tensor, in units of the type that the kernel's pointer has.
struct Strides {
  int64_t batch;
  int64_t head;
  int64_t token;
  int64_t column;
};

// A length or position for each batch row: `offset`, plus that row's entry of an integer buffer if there is one.
struct LengthSource {
  int64_t stride;  // between batch rows, in 32-bit words
  int offset;
  int words;  // in an entry: 1 for int32, 2 for int64, 0 when there is no buffer
};

// Sequences that lie end to end in one batch row. Each source has one entry more than there are sequences.
struct Packing {
  LengthSource query_starts;
  LengthSource key_starts;
  int sequences;
  int max_queries;  // of a valid sequence
  int max_keys;
  int has_kv_len;  // otherwise a sequence has all the keys up to the next one's
};

struct Paging {
  int64_t table_stride;  // between sequences
  int pool_size;
  int unused;
};

struct DropoutParams {
  uint32_t threshold;  // see DropoutRng
  int first_batch;     // the RNG's number for batch row 0, in a part of a larger call
  float boost;         // of the probabilities that are kept
};

// From a product q.k to its score. The host fills it in once, for the kernels and the CPU back end alike.
struct ScoreParams {
  float scale;
  float softcap;  // 0 for none
  float inverse_softcap;
  float unit;       // turns a kernel's score into a logit
  float unit_log2;  // unit * log2(e)
};

struct CapturedLayout {
  int sizes[kMaxCapturedRank];
  uint32_t strides[kMaxCapturedRank];  // in elements
};

struct ProgramParams {
  CapturedLayout captured[kMaxCaptured];
  uint32_t numbers[kMaxNumbers];  // the bits of an int or a float
};

struct AttentionParams {
  Group origin;
  int label_pairs;  // for each row tile; 0 if the mask has not been labeled
  Strides q;
  Strides k;
  Strides v;
  Strides k_exponents;
  Strides v_exponents;
  Strides out;  // or the gradient of q or k. A row's splits follow one another.
  Strides grad_out;
  Strides grad_v;
  Strides mask;
  Strides labels;  // by batch row, key/value head and row tile
  Strides sinks;   // by head
  Strides slopes;  // by batch row and head
  LengthSource kv_len;
  LengthSource kv_start;
  LengthSource counts;  // of the queries that are real
  Packing packing;
  Paging paging;
  Window window;
  DropoutParams dropout;
  int batch;
  int first_query;  // FlexAttention's q_idx for token 0, in a part of a larger call
  int heads;
  int tokens;
  int later_tokens;  // queries that follow q's own, in a part of a larger call
  int key_limit;     // the largest valid kv_len, or a ring's slots
  int row_tiles;
  int splits;
  int first_split;  // a launch may take only some of `all_splits`
  int all_splits;
  int split_length;  // 0 divides the live keys evenly
  int writes_stats;
  int has_grad_lse;
  int band_keys;  // in a row of the logits' gradient
  ScoreParams score;
#if !defined(FM_KERNEL) || FM_HAS_PROGRAM  // last, so that other kernels can do without it
  ProgramParams program;
#define FM_PROGRAM_BYTES (kMaxCaptured * 32 + kMaxNumbers * 4)
#else
#define FM_PROGRAM_BYTES 0
#endif
};

struct LabelParams {
  Group origin;
  int misalignment;  // how many entries into a chunk of memory the mask starts
  Strides mask;
  Strides labels;
  int kv_heads;    // 1 if the mask is the same for all heads
  int mask_heads;  // for each key/value head: the group size, or 1 likewise
  int tokens;      // 1 if it is the same for all tokens
  int keys;
  int group_size;
  int tile_rows;
  Span visible;  // holds every key that token 0 can see, at any valid length
  int first_query;
  int unused;
};

struct ReduceParams {
  Group origin;
  int unused;
  Strides out;
  int heads;
  int tokens;
  int splits;
  int value_dim;
  int column_blocks;
  int writes_stats;
};

// The tables are [positions, pairs].
struct RotaryParams {
  int pairs;  // 0 for no rotation
  int positions;
  int storage;
  int is_interleaved;  // a pair is two adjacent columns, and not a column of each half
  int step;            // between the positions of adjacent tokens
};

struct AppendParams {
  Group origin;
  int placement;
  Strides k_new;
  Strides v_new;
  Strides k_cache;
  Strides v_cache;
  Strides k_exponents;
  Strides v_exponents;
  Strides cosines;  // by token and column
  Strides sines;
  LengthSource position;
  LengthSource counts;  // of the tokens that are real
  Paging paging;
  RotaryParams rotary;
  int tokens;
  int capacity;
  int key_columns;
  int value_columns;
  int has_lags;        // which are taken off `position`. A ring then also has `oldest`.
  int ends;            // how many batch rows write the position that follows their new tokens
  int committed_rows;  // if not 0, the launch only commits that many lengths
};

struct ProbeParams {
  Group origin;
};

// Each size is the sum of the members' sizes, so no compiler has padded anything and all offsets agree.
static_assert(sizeof(Strides) == 4 * 8, "Strides is padded");
static_assert(sizeof(LengthSource) == 8 + 2 * 4, "LengthSource is padded");
static_assert(sizeof(Packing) == 2 * 16 + 4 * 4, "Packing is padded");
static_assert(sizeof(AttentionParams) == 16 + 12 * 32 + 4 * 16 + 48 + 24 * 4 + FM_PROGRAM_BYTES,
              "AttentionParams is padded");
static_assert(sizeof(LabelParams) == 16 + 2 * 32 + 10 * 4, "LabelParams is padded");
static_assert(sizeof(ReduceParams) == 16 + 32 + 6 * 4, "ReduceParams is padded");
static_assert(sizeof(AppendParams) == 16 + 8 * 32 + 3 * 16 + 12 * 4, "AppendParams is padded");

// Tiles are made of square blocks of this size.
FM_CONST int kBlock = 8;

// On simdgroup_matrix, q.k is summed in this many equal parts, however many SIMD-groups share them. Every tiling then
// gives a score the same bits, which the backward relies on.
FM_FUNC constexpr int score_parts(int head_size) { return head_size <= 64 ? 1 : head_size <= 128 ? 2 : 4; }

// Those of one tensor product on an M5.
FM_CONST int kTensorColumns = 32;

// The columns of a row that a decode lane holds: 8, or more where a whole SIMD-group would not span the row.
FM_FUNC constexpr int lane_columns(int width) { return max_of(width / kSimdWidth, 8); }

}  // namespace fm
