// simdgroup_matrix on an NVIDIA GPU, so that Apple's lowering can be tested there. It is not meant to be fast.
#pragma once

namespace metal {

// Apple's layout: bits 4, 2 and 1 of a lane are its row, and bits 3 and 0 its pair of columns.
METAL_FUNC uint own_row() { return (threadIdx.x & 16) / 4 + (threadIdx.x & 6) / 2; }
METAL_FUNC uint own_pair() { return (threadIdx.x & 8) / 4 + (threadIdx.x & 1); }
METAL_FUNC uint lane_holding(uint row, uint pair) {
  return (row & 4) * 4 + (row & 3) * 2 + (pair & 2) * 4 + (pair & 1);
}

template <typename T, int Columns, int Rows>
struct simdgroup_matrix {
  static_assert(Columns == 8 && Rows == 8);

  vec<T, 2> pair;

  METAL_FUNC vec<T, 2>& thread_elements() { return pair; }
};

template <typename T>
METAL_FUNC void simdgroup_load(simdgroup_matrix<T, 8, 8>& matrix, const T* source, ulong pitch, ulong2 origin,
                               bool transposed) {
  const int row_step = transposed ? 1 : int(pitch), column_step = transposed ? int(pitch) : 1;
  source += origin[1] * pitch + origin[0];
  source += int(own_row()) * row_step + int(own_pair()) * 2 * column_step;
  FM_UNROLL for (int nth = 0; nth < 2; ++nth) matrix.pair[nth] = source[nth * column_step];
}

template <typename T>
METAL_FUNC vec<T, 2> pair_of_lane(vec<T, 2> pair, uint lane) {
  if constexpr (sizeof(pair) == sizeof(uint)) {
    return as_type<vec<T, 2>>(__shfl_sync(~0u, as_type<uint>(pair), lane));
  } else {
    return {__shfl_sync(~0u, pair[0], lane), __shfl_sync(~0u, pair[1], lane)};
  }
}

// Plain float32 FMAs, as on an Apple GPU. Tensor cores would round differently.
template <typename Left, typename Right>
METAL_FUNC void simdgroup_multiply_accumulate(simdgroup_matrix<float, 8, 8>& result, simdgroup_matrix<Left, 8, 8> left,
                                              simdgroup_matrix<Right, 8, 8> right,
                                              simdgroup_matrix<float, 8, 8> addend) {
  // Left rolled: unrolled in every product of a tile, it takes many seconds to compile.
  _Pragma("unroll 1") for (uint inner = 0; inner < 4; ++inner) {
    const vec<Left, 2> factors = pair_of_lane(left.pair, lane_holding(own_row(), inner));
    FM_UNROLL for (uint nth = 0; nth < 2; ++nth) {
      const vec<Right, 2> columns = pair_of_lane(right.pair, lane_holding(2 * inner + nth, own_pair()));
      addend.pair[0] = fmaf(float(factors[nth]), float(columns[0]), addend.pair[0]);
      addend.pair[1] = fmaf(float(factors[nth]), float(columns[1]), addend.pair[1]);
    }
  }
  result = addend;
}

}  // namespace metal
