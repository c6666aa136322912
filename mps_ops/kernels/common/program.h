// FlexAttention's score and mask functions. The host writes their instructions out as FM_PROGRAM, in
// host/program/source.cpp.
#pragma once

#include "kernels/common/dialect.h"

// The functions' arguments b, h, q_idx and kv_idx.
struct Indices {
  int batch;
  int head;
  int query;
  int key;

  FM_FUNC Indices ahead_by(int keys) const { return Indices{batch, head, query, key + keys}; }
};

// The compiler drops whatever leads only to a result that the caller does not use.
struct Evaluated {
  float score;
  float derivative;  // of that score, by the one that came in or by one of the loads
  bool is_shown;
};

FM_CONST bool kHasProgram = FM_HAS_PROGRAM != 0;

#if FM_HAS_PROGRAM
#include "kernels/abi/operations.h"

using namespace operations;

// clang-format off
#define FM_CAPTURED_ARGUMENTS ,                                                                                  \
  const device uchar* captured_0, const device uchar* captured_1, const device uchar* captured_2,                \
  const device uchar* captured_3, const device uchar* captured_4, const device uchar* captured_5,                \
  const device uchar* captured_6, const device uchar* captured_7
#define FM_CAPTURED                                                                                              \
  Captured{{captured_0, captured_1, captured_2, captured_3, captured_4, captured_5, captured_6, captured_7}}
// clang-format on

struct Captured {
  const device uchar* tensors[kMaxCaptured];

  template <typename Stored>
  FM_FUNC Stored read(int tensor_number, int offset) const {
    return reinterpret_cast<const device Stored*>(tensors[tensor_number])[uint(offset)];
  }
};

FM_FUNC Evaluated evaluate(float product, Indices at, const constant AttentionParams& params, Captured captured) {
  const constant ProgramParams& given = params.program;
  const float score = op_mul(product, float(params.score.scale));
  FM_PROGRAM
}
#else
#define FM_CAPTURED_ARGUMENTS
#define FM_CAPTURED \
  Captured {}

struct Captured {};

FM_FUNC Evaluated evaluate(float product, Indices, const constant AttentionParams&, Captured) {
  return Evaluated{product, 1.0f, true};
}
#endif

FM_FUNC bool has_score_mod() { return kHasProgram && score_transform == kModifyProduct; }
