#include "host/plan/profile.h"

namespace fm {

// No figure here was timed on an Apple GPU. They follow from what others report of an M1 core, the smallest.
//
// At 128 registers it holds 12 SIMD-groups, and fewer leave its ALUs waiting. So a threadgroup of tiles has at most
// four, and at most 5 KiB of threadgroup memory for each. Where staged rows would take more, they stay in registers,
// and a wide head is sliced until a SIMD-group's part fits them.
const Profile& apple_profile() {
  constexpr bool kInRegisters = true;
  // clang-format off
  static const Profile profile{
      .name = "apple",
      .lowering = Lowering::apple,
      .threadgroup_bytes = 32 * 1024,
      .core_registers = 52 * 1024,
      .core_threadgroup_bytes = 60 * 1024,
      .thinnest_wave = 1,
      // Half a second at a quarter of an M1 core's maximum. macOS ends command buffers that hold the display up.
      .products_per_core = 2e10,
      .min_keys_to_split = 0,  // a dispatch takes 0.14 us, which is less than one step's wait for memory
      // Memory gives a core 10 bytes a cycle. By ptxas's count, `decode` takes 2.3 instructions for each multiply-add, so
      // 8 rows of 16 bits would need 92 of the 128 ALUs in every cycle, which leaves no room for a stall.
      // A tile takes 1.5, but always has 8 rows, so it gains nothing on 4 of int8.
      .decode_rows = {4, 8, 4},
      .rules = {
      // bytes, head size, rows    SIMD-group rows, SIMD-groups, keys, buffers, registers, per core, split keys, in registers, slices; then only quantized
      //
      // Calls that wait for memory aim at 24 SIMD-groups a core: two whole waves on an M1, and about the 32 x 8 on 10
      // cores at which an M4 stops gaining. A split takes at least four steps or so, to outweigh its start and its merge.
      {Kernel::decode, {
          {2, 256, kAny,           {4, 4, 2, 2, 128, 6, 64}, true},  // a rule of its own, for the tuner
          {2,  64, kAny,           {4, 4, 2, 2, 128, 6, 128}},
          {2, 128, kAny,           {4, 4, 2, 2, 128, 6, 64}},
          {2, 256, kAny,           {4, 4, 2, 2, 128, 6, 32}},
          {4, 128, kAny,           {4, 4, 1, 2, 128, 6, 32}},
          {4, 256, kAny,           {4, 4, 1, 2, 128, 6, 16}},
          {2, 512, kAny,           {2, 4, 1, 1, 128, 6, 16}},
          {4, 576, kAny,           {1, 8, 1, 1, 128, 3, 16}},  // a SIMD-group has registers for only one row
      }},
      {Kernel::prefill, {
          // A few rows also wait for memory, and these leave no SIMD-group without rows.
          {2,  64,    8,           {8, 1, 16, 2, 128, 24, 64, kInRegisters}},
          {2, 128,    8,           {8, 2, 16, 2, 128, 12, 64, kInRegisters, 2}},
          {2, 256,    8,           {8, 4, 16, 2, 128,  6, 64, kInRegisters, 4}},
          {4,  64,   16,           {8, 2, 16, 2, 128, 12, 64, kInRegisters}},
          {4, 128,   16,           {8, 4, 16, 2, 128,  6, 64, kInRegisters, 2}},
          // More rows keep the ALUs busy with one wave. Where 16 fit a SIMD-group, two products share each load.
          {2, 128,   32,           {8, 4, 32, 2, 128, 3, 128, kInRegisters}},
          {2,  64, kAny,          {16, 4, 32, 2, 128, 3, 128, kInRegisters}},
          {2, 128, kAny,          {16, 4, 16, 2, 128, 3, 128, kInRegisters, 2}},
          {2, 256, kAny,           {8, 4, 16, 2, 128, 3, 128, kInRegisters, 2}},
          {2, 576, kAny,           {8, 4,  8, 2, 128, 3, 128, kInRegisters, 4}},
          {4,  64, kAny,           {8, 4, 32, 1, 128, 3, 128}},
          {4, 128, kAny,           {8, 4, 16, 2, 128, 3, 128, kInRegisters}},
          {4, 256, kAny,          {16, 4,  8, 2, 128, 3, 128, kInRegisters, 4}},
          {4, 576, kAny,           {8, 4,  8, 1, 128, 3, 128, kInRegisters, 4}},
      }},
      {Kernel::backward_dq, {
          {2,  64, kAny,          {16, 4, 16, 2, 128, 3, 128, kInRegisters}},
          {2, 128, kAny,          {16, 4, 16, 2, 128, 3, 128, kInRegisters, 2}},
          {2, 256, kAny,          {16, 4,  8, 2, 128, 3, 128, kInRegisters, 4}},
          {4,  64, kAny,           {8, 4, 16, 2, 128, 3, 128, kInRegisters}},
          {4, 128, kAny,           {8, 4,  8, 2, 128, 3, 128, kInRegisters, 2}},
          {4, 256, kAny,           {8, 4,  8, 2, 128, 3, 128, kInRegisters, 4}},
      }},
      {Kernel::backward_dkv, {  // it sums two gradients, so a slice has at most 64 columns
          {2,  64, kAny,           {8, 4, 32, 2, 128, 3, 128, kInRegisters}},
          {2, 128, kAny,           {8, 4, 16, 2, 128, 3, 128, kInRegisters, 2}},
          {4,  64, kAny,           {8, 4, 16, 2, 128, 3, 128, kInRegisters}},
          {4, 128, kAny,           {8, 4,  8, 2, 128, 3, 128, kInRegisters, 2}},
          {4, 256, kAny,           {8, 4,  8, 2, 128, 3, 128, kInRegisters, 4}},
      }},
  }};
  // clang-format on
  return profile;
}

// Apple's profile, behind rules for the matrix units. None was timed. The tile is that of MLX and PyTorch: four
// SIMD-groups of 16 rows, and 32 keys. About 6 SIMD-groups are reported to saturate a core, and the split target is
// twice that, since ours also wait for their loads. All three kernels change lowering at the same head sizes, because
// the backward needs the very scores that the forward had.
const Profile& m5_profile() {
  static const Profile profile = [] {
    Profile made = apple_profile();
    made.name = "m5";
    made.decode_rows = {8, 8, 8};  // a tensor product has 16 rows, and would read wide keys once for each column split
    const auto put_first = [&](Kernel kernel, Span head_sizes, int rows, int simdgroups) {
      const TilingRule rule{.element_bytes = 2,
                            .head_size = head_sizes.end,
                            .rows = rows,
                            .tiling = {16, simdgroups, 32, 2, 128, 12.0 / simdgroups, 128},
                            .uses_tensors = true,
                            .min_head_size = head_sizes.begin};
      made.rules[kernel].insert(made.rules[kernel].begin(), rule);
    };
    for (const Span head_sizes : {Span{257, kMaxHeadSize}, Span{129, 256}, Span{65, 128}, Span{0, 64}}) {
      put_first(Kernel::prefill, head_sizes, kAny, 4);
      put_first(Kernel::prefill, head_sizes, 16, 1);
      if (head_sizes.end > kMaxGradientHeadSize) continue;
      put_first(Kernel::backward_dq, head_sizes, kAny, 4);
      put_first(Kernel::backward_dkv, head_sizes, kAny, 4);
    }
    return made;
  }();
  return profile;
}

// Chosen on an H100 by the tuner's search and sweeps. Only `threadgroup_bytes` must hold elsewhere, so it is the
// smallest of any supported NVIDIA GPU.
const Profile& nvidia_profile() {
  // clang-format off
  static const Profile profile{
      .name = "nvidia",
      .lowering = Lowering::nvidia,
      .threadgroup_bytes = 99 * 1024,
      .core_registers = 64 * 1024,
      .core_threadgroup_bytes = 228 * 1024,
      .thinnest_wave = 0.7,
      .products_per_core = std::numeric_limits<double>::infinity(),
      .min_keys_to_split = 129,
      .decode_rows = {4, 16, 4},
      .rules = {
      // bytes, head size, rows    SIMD-group rows, SIMD-groups, keys, buffers, registers, per core, split keys; then only quantized, heads, max keys
      {Kernel::decode, {
          {2, 256,    4,           {4, 4, 4, 4, 168, 3, 32}, true},
          {2, 256,    4,           {4, 4, 8, 4, 255, 2, 32}, false, {0, 256}, 128},  // too short to split, so few steps
          {2, 128,    4,           {4, 8, 8, 4, 255, 1, 32}, false, {96, 133}},  // one unsplit wave, which needs no merge
          {2, 256,    4,           {4, 4, 4, 4, 128, 3, 32}},  // the spare registers let the merge start early
          {2,  64, kAny,           {8, 4, 4, 8, 255, 2, 32}},
          {2, 256, kAny,           {8, 8, 4, 8, 255, 1, 32}},
          {4, 256, kAny,           {8, 4, 4, 8, 255, 2, 32}},
          {4, 576, kAny,           {2, 8, 2, 2, 255, 1, 32}},
      }},
      {Kernel::prefill, {
          {2, 128,   16,           {16, 2, 32, 2, 168, 6, 32}, true},
          {2, 256,   16,           {16, 4, 32, 2, 255, 2, 64}, true},
          {2, 128, kAny,           {16, 4, 64, 2, 255, 2, 256}, true},  // quantized values wait in registers, so tiles are smaller
          {2, 256, kAny,           {16, 4, 32, 2, 255, 2, 256}, true},
          {2,  64,   16,           {16, 1, 64, 4, 255, 3, 64}, false, {64, kAny}},  // a large batch prefetches
          {2,  64,   16,           {16, 1, 64, 2, 255, 4, 64}},
          {2, 128,   16,           {16, 1, 64, 2, 255, 4, 64}},
          {2, 256,   16,           {16, 2, 32, 2, 255, 2, 32}},
          {2, 256,   64,           {16, 4, 64, 2, 255, 2, 256}},
          {2,  64, kAny,           {32, 4, 64, 2, 255, 2, 256}},
          {2, 128, kAny,           {32, 4, 64, 2, 255, 2, 256}},
          {2, 256, kAny,           {16, 4, 64, 2, 255, 2, 256}},
          {2, 576, kAny,           {16, 2, 16, 2, 255, 2, 64}},
          {4,  64, kAny,           {16, 4, 32, 2, 255, 2, 128}},
          {4, 128, kAny,           {32, 4, 32, 2, 255, 2, 128}},
          {4, 256, kAny,           {16, 4, 16, 2, 255, 2, 128}},
          {4, 576, kAny,           {16, 1, 16, 2, 255, 2, 64}},
      }},
      {Kernel::backward_dq, {
          {2,  64, kAny,           {32, 4, 64, 4, 255, 2, 256}},
          {2, 128, kAny,           {32, 4, 32, 2, 255, 2, 256}},
          {2, 256, kAny,           {16, 4, 16, 2, 255, 2, 256}},
          {4, 128, kAny,           {16, 4, 16, 2, 255, 2, 256}},
          {4, 256, kAny,           {16, 2, 16, 1, 255, 2, 256}},
      }},
      {Kernel::backward_dkv, {
          {2,  64, kAny,           {16, 4, 128, 4, 255, 2, 256}},
          {2, 128, kAny,           {16, 4, 64, 2, 255, 2, 256}},
          {2, 256, kAny,           {16, 4, 16, 2, 255, 2, 256}},
          {4, 128, kAny,           {16, 4, 16, 2, 255, 2, 256}},
          {4, 256, kAny,           {16, 2, 16, 1, 255, 2, 256}},
      }},
  }};
  // clang-format on
  return profile;
}

// NVIDIA's profile, behind rules for wgmma that come from sweeps on an H100 and an H200. Calls with up to 16 rows or 64
// keys would leave most of a wgmma idle. They stay on mma.sync, unless the heads are very wide.
const Profile& hopper_profile() {
  static const Profile profile = [] {
    Profile made = nvidia_profile();
    made.name = "hopper";
    made.threadgroup_bytes = 227 * 1024;
    const auto put_first = [&](Kernel kernel, std::vector<TilingRule> rules) {
      made.rules[kernel].insert(made.rules[kernel].begin(), rules.begin(), rules.end());
    };
    const auto rule = [](Span head_sizes, Span rows, Tiling tiling, int value_size = kAny) {
      return TilingRule{.element_bytes = 2,
                        .head_size = head_sizes.end,
                        .rows = rows.end,
                        .tiling = tiling,
                        .uses_wgmma = true,
                        .min_rows = rows.begin,
                        .min_keys = 65,
                        .value_size = value_size,
                        .min_head_size = head_sizes.begin};
    };
    const auto up_to = [](int keys, int rows_per_core, TilingRule bounded) {
      bounded.max_keys = keys;
      bounded.max_rows_per_core = rows_per_core;
      return bounded;
    };
    // clang-format off
    // min and max head size, and rows     SIMD-group rows, SIMD-groups, keys, buffers, registers, per core, split keys; then value size
    put_first(Kernel::prefill, {
        // Large tiles would leave cores idle, and there are too few keys to split.
        up_to(2048, 128, rule({0,  64}, {65, kAny}, {16, 4, 128, 2, 128, 1, 512})),
        up_to(2048, 128, rule({0, 128}, {65, kAny}, {16, 4,  64, 2, 128, 1, 512})),
        // Starting and storing a tile take longer than its products, so more run side by side.
        up_to(128, kAny, rule({0,  64}, {65, kAny}, {16, 4,  64, 2,  80, 3, 512})),
        rule({  0,  64}, {193,  256},       {16,  8, 128, 2, 168, 1, 256}),
        rule({  0,  64}, {129, kAny},       {16, 12, 128, 2, 128, 1, 256}),
        rule({  0, 128}, { 17,   64},       {16,  4,  64, 2, 128, 2, 128}),
        rule({  0, 128}, { 65, kAny},       {16,  8, 128, 2, 168, 1, 256}),
        rule({  0, 192}, { 65, kAny},       {16,  8, 128, 2, 168, 1, 256}, 128),
        rule({  0, 256}, { 17,   64},       {16,  4,  64, 2, 255, 1, 128}),
        rule({  0, 256}, { 65, kAny},       {16,  8,  64, 2, 168, 1, 256}),
        rule({257, 512}, { 65, kAny},       {16,  8,  32, 2, 168, 1, 128}),
        rule({257, 576}, {  0, kAny},       {16,  4,  32, 2, 255, 1, 128}),
    });
    put_first(Kernel::backward_dq, {
        rule({  0,  64}, {129, kAny},       {16, 12,  64, 4, 128, 1, 512}),
        rule({  0, 128}, { 65, kAny},       {16,  8, 128, 2, 168, 1, 512}),
        rule({  0, 256}, { 65, kAny},       {16,  8,  32, 2, 168, 1, 512}),
    });
    put_first(Kernel::backward_dkv, {
        rule({  0,  64}, { 65, kAny},       {16, 12,  64, 4, 128, 3, 1024}),
        rule({  0, 128}, { 65, kAny},       {16,  8,  64, 4, 168, 3, 1024}),
        rule({  0, 256}, { 65, kAny},       {16,  8,  32, 2, 168, 3, 1024}),
    });
    // clang-format on
    return made;
  }();
  return profile;
}

}  // namespace fm
