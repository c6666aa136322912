// Follows cuda/device_simdgroup_matrix.h, and replaces its load and its product by what they cost on an Apple GPU.
// The results mean nothing.

namespace metal {

// Apple's ALUs widen 16-bit operands for nothing, so such a pair is used as the one register that holds it.
template <typename T>
METAL_FUNC float operand(vec<T, 2> pair, int nth) {
  if constexpr (sizeof(pair) == sizeof(float)) {
    return as_type<float>(pair);
  } else {
    return pair[nth];
  }
}

template <typename T>
METAL_FUNC void modeled_load(simdgroup_matrix<T, 8, 8>& matrix, const T* source, ulong pitch, ulong2 origin,
                             bool transposed) {
  const int row = int(own_row()), column = 2 * int(own_pair()), step = int(pitch);
  const T* own = source + (transposed ? column * step + row : row * step + column);
  const int block = int(origin[1]) * step + int(origin[0]);
  if (transposed) {
    matrix.pair = {own[block], own[block + step]};
  } else {
    matrix.pair = *reinterpret_cast<const vec<T, 2>*>(own + block);
  }
}

// 16 multiply-adds a lane, and no traffic between lanes. The fabsf is free, and keeps the two chains from being merged.
template <typename Left, typename Right>
METAL_FUNC void modeled_product(simdgroup_matrix<float, 8, 8>& result, simdgroup_matrix<Left, 8, 8> left,
                                simdgroup_matrix<Right, 8, 8> right, simdgroup_matrix<float, 8, 8> addend) {
  FM_UNROLL for (int inner = 0; inner < 8; ++inner) {
    const float factor = operand(left.pair, inner % 2);
    addend.pair[0] = fmaf(factor, operand(right.pair, 0), addend.pair[0]);
    addend.pair[1] = fmaf(factor, fabsf(operand(right.pair, 1)), addend.pair[1]);
  }
  result = addend;
}

}  // namespace metal

#define simdgroup_load modeled_load
#define simdgroup_multiply_accumulate modeled_product
