// What the host and the kernels agree on: buffer slots, function constants and parameter structs.
#pragma once

#include "visibility.h"

// Slots and constants are macros because Metal's attributes take them. A kernel lists its buffers in slot order,
// which is how CUDA binds them.
#define FM_SLOT_PARAMS 0

// The inputs of decode, prefill and the backward kernels
#define FM_SLOT_Q 1
#define FM_SLOT_K 2
#define FM_SLOT_V 3
#define FM_SLOT_KV_LEN 4
#define FM_SLOT_KV_START 5
#define FM_SLOT_QUERY_STARTS 6
#define FM_SLOT_KEY_STARTS 7
#define FM_SLOT_MASK 8
#define FM_SLOT_LABELS 9
#define FM_SLOT_SINKS 10
#define FM_SLOT_SLOPES 11
#define FM_SLOT_SEED 12
#define FM_SLOT_BLOCK_TABLE 13
#define FM_SLOT_K_EXPONENTS 14
#define FM_SLOT_V_EXPONENTS 15

// Then decode and prefill
#define FM_SLOT_OUT 16
#define FM_SLOT_ROW_MAX 17
#define FM_SLOT_ROW_SUM 18

// Or the backward kernels
#define FM_SLOT_GRAD_OUT 16
#define FM_SLOT_RECORDS 17

// Then backward_rows
#define FM_SLOT_SAVED_OUT 18
#define FM_SLOT_SAVED_MAX 19
#define FM_SLOT_SAVED_SUM 20
#define FM_SLOT_GRAD_LSE 21
#define FM_SLOT_ROW_DELTA 22

// Or backward_dq, with the gradients of q and the logits, and backward_dkv, with those of k and v
#define FM_SLOT_GRAD_KEYLIKE 18
#define FM_SLOT_GRAD_OTHER 19

// mask_blocks
#define FM_SLOT_MASK_TO_LABEL 1
#define FM_SLOT_NEW_LABELS 2

// reduce
#define FM_SLOT_SPLIT_OUT 1
#define FM_SLOT_SPLIT_MAX 2
#define FM_SLOT_SPLIT_SUM 3
#define FM_SLOT_MERGED_OUT 4
#define FM_SLOT_MERGED_MAX 5
#define FM_SLOT_MERGED_SUM 6

// kv_append
#define FM_SLOT_K_NEW 1
#define FM_SLOT_V_NEW 2
#define FM_SLOT_POSITION 3
#define FM_SLOT_K_CACHE 4
#define FM_SLOT_V_CACHE 5
#define FM_SLOT_NEW_K_EXPONENTS 6
#define FM_SLOT_NEW_V_EXPONENTS 7
#define FM_SLOT_APPEND_TABLE 8
#define FM_SLOT_COSINES 9
#define FM_SLOT_SINES 10
#define FM_SLOT_NEW_LENGTH 11

// probe
#define FM_SLOT_ELEMENTS 1

#define FM_SLOT_COUNT 23

// Function constants, all of type int. A feature that is off costs a pipeline nothing.
#define FM_CONSTANT_GROUP_SIZE 260
#define FM_CONSTANT_KEY_DIM 261
#define FM_CONSTANT_VALUE_DIM 262
#define FM_CONSTANT_TRANSFORM 263
#define FM_CONSTANT_ALIGNED_OUTPUT 264
#define FM_CONSTANT_MASK 265
#define FM_CONSTANT_SINKS 266
#define FM_CONSTANT_SLOPES 267
#define FM_CONSTANT_RING 268
#define FM_CONSTANT_PACKED 269
#define FM_CONSTANT_DROPOUT 270
#define FM_CONSTANT_GRAD_LOGITS 271
#define FM_CONSTANT_PAGE_SIZE 272

#define FM_CONSTANT_FIRST FM_CONSTANT_GROUP_SIZE
#define FM_CONSTANT_COUNT 13

namespace fm {

// What turns a product q.k into a score. Where the logit is just a positive multiple of the product, the softmax
// applies that factor for free, and the product itself serves.
FM_CONST int kKeepProduct = 0;
FM_CONST int kScaleProduct = 1;
FM_CONST int kCapProduct = 2;

// A page's size is a multiple of this.
FM_CONST int kPageGranule = 16;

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

// A mask's tiles are labelled in groups of this many, as a pair of words with a bit for each tile. In the first word it
// says that the tile shows a key, and in the second that it holds anything but "shown, with no bias".
FM_CONST int kTilesPerLabel = 32;

// A threadgroup's place in a launch's grid. A grid can be dispatched in pieces, so every parameter struct starts with
// the place of its piece's first threadgroup.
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
  int most_queries;  // of a valid sequence
  int most_keys;
  int has_kv_len;  // otherwise a sequence has all the keys up to the next one's
};

struct Paging {
  int64_t table_stride;  // between sequences
  int pool_size;
  int unused;
};

struct DropoutParams {
  uint32_t threshold;  // see Lottery
  int first_batch;     // the lottery's number for batch row 0
  float boost;         // of the probabilities that are kept
};

struct AttentionParams {
  Group origin;
  int label_pairs;  // for each row tile; 0 if the mask has not been labelled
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
  Packing packing;
  Paging paging;
  Reach reach;
  DropoutParams dropout;
  int heads;
  int tokens;
  int later_tokens;  // queries that follow q's own, in a part of a larger call
  int key_limit;     // the largest valid kv_len, or a ring's slots
  int row_tiles;
  int splits;
  int split_length;  // 0 divides the live keys evenly
  int writes_stats;
  int has_grad_lse;
  int unused;
  float scale;
  float softcap;
  float inverse_softcap;
  float score_unit;       // turns a score into a logit
  float score_unit_log2;  // score_unit * log2(e)
};

struct LabelParams {
  Group origin;
  int unused;
  Strides mask;
  Strides labels;
  int kv_heads;    // 1 if the mask is the same for all heads
  int mask_heads;  // for each key/value head: the group size, or 1 likewise
  int tokens;      // 1 if it is the same for all tokens
  int keys;
  int group_size;
  int tile_rows;
  Span reachable;  // holds every key that token 0 can see, at any valid length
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

// The tables are dense, [positions, pairs].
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
  LengthSource position;
  Paging paging;
  RotaryParams rotary;
  int tokens;
  int capacity;
  int key_columns;
  int value_columns;
  int new_length;  // for a cache's counter, or -1
};

struct ProbeParams {
  Group origin;
};

// Each size is the sum of the members' sizes, so no compiler has padded anything and all offsets agree.
static_assert(sizeof(Strides) == 4 * 8, "Strides is padded");
static_assert(sizeof(LengthSource) == 8 + 2 * 4, "LengthSource is padded");
static_assert(sizeof(Packing) == 2 * 16 + 4 * 4, "Packing is padded");
static_assert(sizeof(AttentionParams) == 16 + 12 * 32 + 3 * 16 + 48 + 20 * 4, "AttentionParams is padded");
static_assert(sizeof(LabelParams) == 16 + 2 * 32 + 8 * 4, "LabelParams is padded");
static_assert(sizeof(ReduceParams) == 16 + 32 + 6 * 4, "ReduceParams is padded");
static_assert(sizeof(AppendParams) == 16 + 6 * 32 + 2 * 16 + 10 * 4, "AppendParams is padded");

// Tiles are made of square blocks of this size.
FM_CONST int kBlock = 8;

// The columns of a row that a decode lane holds: 8, or more where a whole SIMD-group would not span the row.
FM_FUNC constexpr int lane_columns(int width) { return most(width / kSimdWidth, 8); }

}  // namespace fm
