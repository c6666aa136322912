// What the host and the kernels agree on: buffer slots, function constants and parameter structs.
#pragma once

#include "portable.h"

// Slots and constants are macros because Metal's attributes take them. A kernel lists its buffers in slot order,
// which is how CUDA binds them.
#define FM_SLOT_PARAMS 0

// decode and prefill
#define FM_SLOT_Q 1
#define FM_SLOT_K 2
#define FM_SLOT_V 3
#define FM_SLOT_KV_LEN 4
#define FM_SLOT_KV_START 5
#define FM_SLOT_OUT 6
#define FM_SLOT_ROW_MAX 7
#define FM_SLOT_ROW_SUM 8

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

// probe
#define FM_SLOT_ELEMENTS 1

#define FM_SLOT_COUNT 9

// Function constants, all of type int. Only decode and prefill have any.
#define FM_CONSTANT_GROUP_SIZE 260
#define FM_CONSTANT_KEY_DIM 261
#define FM_CONSTANT_VALUE_DIM 262
#define FM_CONSTANT_SCALE_SIGN 263
#define FM_CONSTANT_ALIGNED_OUTPUT 264

#define FM_CONSTANT_FIRST FM_CONSTANT_GROUP_SIZE
#define FM_CONSTANT_COUNT 5

namespace fm {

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

struct AttentionParams {
  Group origin;
  int unused;
  Strides q;
  Strides k;
  Strides v;
  Strides out;  // a row's splits follow one another
  LengthSource kv_len;
  LengthSource kv_start;
  int heads;
  int tokens;
  int key_limit;  // the largest valid kv_len
  int reach;      // see Visibility
  int row_tiles;
  int splits;
  int split_length;  // 0 divides the live keys evenly
  int writes_stats;
  float scale;       // its magnitude, or 1 in place of 0; the sign is a function constant
  float scale_log2;  // scale * log2(e)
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

struct AppendParams {
  Group origin;
  int wraps;  // a ring wraps; otherwise rows past the capacity are dropped
  Strides k_new;
  Strides v_new;
  Strides k_cache;
  Strides v_cache;
  LengthSource position;
  int tokens;
  int capacity;
  int key_columns;
  int value_columns;
};

struct ProbeParams {
  Group origin;
};

// Each size is the sum of the members' sizes, so no compiler has padded anything and all offsets agree.
static_assert(sizeof(Strides) == 4 * 8, "Strides is padded");
static_assert(sizeof(LengthSource) == 8 + 2 * 4, "LengthSource is padded");
static_assert(sizeof(AttentionParams) == 16 + 4 * 32 + 2 * 16 + 10 * 4, "AttentionParams is padded");
static_assert(sizeof(ReduceParams) == 16 + 32 + 6 * 4, "ReduceParams is padded");
static_assert(sizeof(AppendParams) == 16 + 4 * 32 + 16 + 4 * 4, "AppendParams is padded");

// Tiles are made of square blocks of this size.
FM_CONST int kBlock = 8;

// A decode lane holds this many columns of a row.
FM_CONST int kLaneColumns = 8;

}  // namespace fm
