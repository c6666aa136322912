// The one form of matmul2d that PyTorch's and MLX's attention use. An assertion that names the simulator refuses
// something that Metal allows. The others are Apple's rules.
#pragma once

#ifdef SIMULATOR_BROKEN_TENSOR_HEADER
#error "FM_ATTN_SIMULATED_TENSOR_HEADER has broken this header"
#endif

#include <metal_tensor>

namespace simulator {

// Apple's compiler takes a descriptor as a template argument. C++17 takes no class there, so it travels as a number.
enum class PackedDescriptor : ulong {};

template <PackedDescriptor Descriptor, Operand RightRole, typename L, typename R, typename C>
struct TensorProduct {
#ifdef SIMULATOR_NO_COOPERATIVE_INPUTS
  static_assert(sizeof(L) == 0, "cooperative inputs need macOS 26.2");
#endif
  static_assert(__is_same(L, half) || __is_same(L, bfloat) || __is_same(L, float),
                "the simulator models a left operand of half, bfloat or float only");
  static_assert(__is_same(R, half) || __is_same(R, bfloat),
                "the simulator models a right operand of half or bfloat only");
  static_assert(__is_same(C, float), "the simulator models a destination of float only");

  using Left = metal::cooperative_tensor<L, Operand::kLeft, TensorProduct>;
  using Right = metal::cooperative_tensor<R, RightRole, TensorProduct>;
  using Destination = metal::cooperative_tensor<C, Operand::kDestination, TensorProduct>;

  static void run(const Left& left, const Right& right, Destination& destination, const Site& site) {
    static const char signature = 0;
    TensorShare share [[clang::uninitialized]];
    share.signature = &signature;
    share.right_operand = RightRole;
    share.destination = destination.slots_;
    SIMULATOR_FOR_EACH(i, Left::kCapacity) { share.left[i] = float(left.slots_[i]); }
    SIMULATOR_FOR_EACH(i, Right::kCapacity) { share.right[i] = float(right.slots_[i]); }
    machine->multiply_tensors(&site, &share);
  }
};

}  // namespace simulator

namespace mpp {
namespace tensor_ops {

struct matmul2d_descriptor {
  enum class mode { multiply, multiply_accumulate };

  int m, n, k;
  bool transpose_left, transpose_right, relaxed_precision;
  mode matmul_mode;

  constexpr matmul2d_descriptor(int m, int n, int k = int(metal::dynamic_extent), bool transpose_left = false,
                                bool transpose_right = false, bool relaxed_precision = false,
                                mode matmul_mode = mode::multiply)
      : m(m),
        n(n),
        k(k),
        transpose_left(transpose_left),
        transpose_right(transpose_right),
        relaxed_precision(relaxed_precision),
        matmul_mode(matmul_mode) {}

  constexpr operator simulator::PackedDescriptor() const {
    const ulong flags = transpose_left | transpose_right << 1 | relaxed_precision << 2 | int(matmul_mode) << 3;
    return simulator::PackedDescriptor(ulong(ushort(m)) << 48 | ulong(ushort(n)) << 32 | ulong(ushort(k)) << 16 |
                                       flags);
  }

  constexpr matmul2d_descriptor(simulator::PackedDescriptor, ulong bits)
      : matmul2d_descriptor(short(bits >> 48), short(bits >> 32), short(bits >> 16), bits & 1, bits & 2, bits & 4,
                            mode(bits >> 3 & 1)) {}
};

template <simulator::PackedDescriptor Descriptor, typename Scope>
class matmul2d {
  static constexpr matmul2d_descriptor kDescriptor{Descriptor, ulong(Descriptor)};
  static constexpr int kM = kDescriptor.m, kN = kDescriptor.n, kK = kDescriptor.k;

  static_assert(__is_same(Scope, metal::execution_simdgroup), "cooperative inputs need the scope of one SIMD-group");
  static_assert(kK != int(metal::dynamic_extent), "cooperative inputs need a static k");
  static_assert((kM == 16 || kM == 32) && (kN == 16 || kN == 32) && (kK == 16 || kK == 32),
                "with two cooperative inputs, each of m, n and k is 16 or 32");
  static_assert(kM == 32 || kN == 32 || kK == 32, "with two cooperative inputs, one of m, n and k must be 32");
  static_assert(kM == 16 && kN == 32 && kK == 16, "the simulator models the shape (16, 32, 16) only");
  static_assert(!kDescriptor.transpose_left, "the simulator does not model a transposed left operand");
  static_assert(kDescriptor.relaxed_precision, "the simulator models relaxed precision only");
  static_assert(kDescriptor.matmul_mode == matmul2d_descriptor::mode::multiply_accumulate,
                "the simulator models multiply_accumulate only");

  template <typename L, typename R, typename C>
  using Product = simulator::TensorProduct<
      Descriptor, kDescriptor.transpose_right ? simulator::Operand::kTransposedRight : simulator::Operand::kRight, L, R,
      C>;

  // The product of this descriptor that has these two inputs, or void.
  template <typename Left, typename Right>
  struct Inputs {
    using Of = void;
  };
  template <typename L, typename R, typename C, simulator::Operand RightRole>
  struct Inputs<
      metal::cooperative_tensor<L, simulator::Operand::kLeft, simulator::TensorProduct<Descriptor, RightRole, L, R, C>>,
      metal::cooperative_tensor<R, RightRole, simulator::TensorProduct<Descriptor, RightRole, L, R, C>>> {
    using Of = Product<L, R, C>;
  };

  template <typename Left, typename Right>
  struct Checked : Inputs<Left, Right> {
    static_assert(!__is_same(typename Inputs<Left, Right>::Of, void),
                  "the operands must be this matmul2d's left and right cooperative inputs, of the same <L, R, C>");
  };

 public:
  template <typename L, typename R, typename C>
  SIMULATOR_INLINE typename Product<L, R, C>::Left get_left_input_cooperative_tensor() const {
    return {};
  }

  template <typename L, typename R, typename C>
  SIMULATOR_INLINE typename Product<L, R, C>::Right get_right_input_cooperative_tensor() const {
    return {};
  }

  template <typename LeftOperand, typename RightOperand, typename C>
  SIMULATOR_INLINE auto get_destination_cooperative_tensor() const {
    typename Checked<LeftOperand, RightOperand>::Of::Destination destination;
    static_assert(__is_same(decltype(destination[0]), C&), "the destination's type must be the C of its inputs");
    return destination;
  }

  template <typename Left, typename Right, typename Destination>
  SIMULATOR_INLINE void run(Left& left, Right& right, Destination& destination, SIMULATOR_CALLER(matmul2d::run)) const {
    using Of = typename Checked<Left, Right>::Of;
    static_assert(__is_same(Destination, typename Of::Destination),
                  "the destination was made for other operands than those given to run");
    Of::run(left, right, destination, site);
  }
};

}  // namespace tensor_ops
}  // namespace mpp
