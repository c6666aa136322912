// Small calls that exercise given kernel variants, for the check on first use. The same variants give the same numbers
// on every device. Nothing here draws from PyTorch's generators.
#pragma once

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/tensor.h>

#include <random>

#include "host/call.h"
#include "host/plan/plan.h"

namespace fm {

class Samples {
 public:
  explicit Samples(at::Device device) : device_(device) {}

  // Two ragged sequences, each of more than a tile of rows and several steps of keys, with every feature that the
  // variants have. `main` is the one among them that sizes the call.
  AttentionCall attention(const Variant& main, Variants variants) {
    const Constants& constants = main.constants;
    const at::ScalarType dtype = scalar_type_of(main.library.element);
    const Tile tile = largest_tile(variants);
    const int tokens = ceil_div(tile.rows + tile.rows / 2, constants.group_size);
    const int steps = find(variants, Kernel::mask_blocks) ? kTilesPerLabel + 1 : 4;
    const int keys = round_up(steps * tile.keys + tokens, kPageAlignment);
    const int batch = constants.is_packed ? 1 : kSequences, in_a_row = kSequences / batch;
    const int kv_heads = constants.group_size > tile.rows ? 1 : 2, heads = kv_heads * constants.group_size;

    AttentionCall call{.q = numbers({batch, heads, in_a_row * tokens, constants.key_dim}, dtype),
                       .kv = cache(main, dtype, batch, kv_heads, in_a_row * keys),
                       .window = {keys - tokens - tile.keys / 2, 1}};
    const int wraps = constants.is_ring ? keys + 5 : 0;
    call.kv.len.per_row = integers({wraps + keys - 1, keys - tile.keys - 2});
    if (constants.is_packed) {
      const Length query_starts{0, integers({0, tokens, 2 * tokens - 1})}, key_starts{0, integers({0, keys, 2 * keys})};
      call.packed = {query_starts, call.kv.is_paged() ? Length{} : key_starts, tokens, keys, /*has_kv_len=*/true};
    } else {
      call.kv.start.per_row = integers({0, 3});
    }

    const auto stored_as = [&](int storage) { return storage == kFloats ? at::kFloat : dtype; };
    call.scoring = {score_params(constants), constants.score_transform};
    if (constants.mask_storage) {
      call.scoring.mask = mask({batch, heads, tokens, call.kv.slots}, tile.keys,
                               constants.mask_storage == kBools ? at::kBool : stored_as(constants.mask_storage));
    }
    if (constants.sink_storage) call.scoring.sinks = numbers({heads}, stored_as(constants.sink_storage), 4);
    if (constants.slope_storage) {
      call.scoring.slopes = numbers({kSequences, heads}, stored_as(constants.slope_storage), 4.0 / keys);
    }
    if (constants.has_dropout) {
      call.dropout = {at::full({}, 0x123456789abc, at::kLong).to(device_), {.threshold = 1u << 30, .boost = 4 / 3.0f}};
    }
    return call;
  }

  // Its two forms differ in what the kernel decides at run time: a ring or not, and the kind of RoPE.
  AppendCall append(Variant variant, bool second_form) {
    const bool in_chunks = variant.library.element == Type::chunk;
    const at::ScalarType dtype = in_chunks ? at::kFloat : scalar_type_of(variant.library.element);
    constexpr int kTokens = 7, kHeads = 2, kSlots = 2 * kPageAlignment, kColumns = 8 * (kSimdWidth + 1);
    variant.constants.key_dim = variant.constants.value_dim = kColumns;
    variant.constants.is_ring = second_form && !variant.constants.page_size;
    AppendCall call{.k_new = numbers({kSequences, kHeads, kTokens, kColumns}, dtype),
                    .v_new = numbers({kSequences, kHeads, kTokens, kColumns}, dtype),
                    .cache = cache(variant, dtype, kSequences, kHeads, kSlots),
                    .end = integers({-1})[0]};
    call.cache.len.per_row = integers({kPageAlignment - 3, call.cache.is_ring() ? kSlots - 3 : 1});
    if (!in_chunks) {
      const auto table = [&] { return numbers({2 * kSlots, kColumns / 2 - 4}, second_form ? at::kFloat : dtype); };
      call.rotary = {table(), table(), second_form};
    }
    return call;
  }

  // Every SIMD-group folds more than one batch of splits. The output is left to the caller.
  ReduceCall reduce(const Library& library) {
    const int heads = 3, splits = 9 * library.threads / kSimdWidth + 1, columns = library.value_width + 5;
    return {numbers({heads, splits, columns}, at::kFloat), numbers({heads, splits}, at::kFloat),
            on_host({heads, splits}).add(2).to(device_)};
  }

  // Multiples of 1/64 up to `scale`, which every dtype holds exactly where `scale` is a power of two.
  at::Tensor numbers(at::IntArrayRef sizes, at::ScalarType dtype, double scale = 1) {
    return on_host(sizes).mul(scale).to(dtype).to(device_);
  }

  // For a result, so that an element which the kernel fails to write shows.
  at::Tensor unwritten(at::IntArrayRef sizes, at::ScalarType dtype) { return at::full(sizes, NAN, dtype).to(device_); }

  static at::ScalarType scalar_type_of(Type type) {
    return type == Type::float32 ? at::kFloat : type == Type::float16 ? at::kHalf : at::kBFloat16;
  }

 private:
  static constexpr int kSequences = 2;
  static constexpr int kLargestCrossedPage = 1024;  // a larger page holds a sample's whole sequence

  struct Tile {
    int rows = 2;
    int keys = kPageAlignment;
  };

  static Tile largest_tile(Variants variants) {
    Tile tile;
    for (const auto& [library, constants] : variants) {
      if (library.kernel == Kernel::backward_rows) continue;
      const bool owns_keys = library.kernel == Kernel::backward_dkv;
      tile.rows = max_of(tile.rows, owns_keys ? library.keys : library.rows);
      tile.keys = max_of(tile.keys, owns_keys ? library.rows : keys_per_step(library));
    }
    return tile;
  }

  // The scores have a deviation of about 2, so that each row has a few keys that stand out.
  static ScoreParams score_params(const Constants& constants) {
    const float scale = 6 / std::sqrt(float(constants.key_dim)), softcap = 4;
    const float unit = constants.score_transform == kKeepProduct ? scale : 1;
    const bool is_capped = constants.score_transform == kCapProduct;
    return {scale, is_capped ? softcap : 0, is_capped ? 1 / softcap : 0, unit, unit * float(M_LOG2E)};
  }

  at::Tensor on_host(at::IntArrayRef sizes) {
    const at::Tensor made = at::empty(sizes, at::kFloat);
    std::generate_n(static_cast<float*>(made.mutable_data_ptr()), made.numel(),
                    [&] { return float(int(random_() % 129) - 64) / 64; });
    return made;
  }

  at::Tensor integers(std::initializer_list<int> values) { return at::tensor(at::ArrayRef<int>(values)).to(device_); }

  Stored stored(at::IntArrayRef rows, int format, at::ScalarType dtype) {
    if (format == kPlain) return {numbers(rows, dtype)};
    const at::Tensor exponents = on_host({rows[0], rows[1], rows[2], rows[3] / kInt8GroupSize}).add(120);
    return {numbers(rows, at::kChar, kMaxInt8), exponents.to(at::kByte).to(device_)};
  }

  // Pages lie in the pool in reverse order.
  KVView cache(const Variant& variant, at::ScalarType dtype, int batch, int heads, int slots) {
    const Constants& constants = variant.constants;
    KVView kv{.storage = constants.page_size ? Storage::pages : constants.is_ring ? Storage::ring : Storage::dense};
    kv.slots = slots;
    if (kv.is_paged()) {
      const bool crosses_pages = 0 < constants.page_size && constants.page_size <= kLargestCrossedPage;
      const int page = crosses_pages ? constants.page_size : slots, pages = ceil_div(slots, page);
      kv.block_table = at::arange(kSequences * pages - 1, -1, -1, at::kInt).view({kSequences, pages}).to(device_);
      kv.slots = pages * page, batch = kSequences * pages, slots = page;
    }
    kv.k = stored({batch, heads, slots, constants.key_dim}, variant.library.formats.key, dtype);
    kv.v = stored({batch, heads, slots, constants.value_dim}, variant.library.formats.value, dtype);
    return kv;
  }

  // Its steps of keys are in turn mixed, hidden and clear.
  at::Tensor mask(at::IntArrayRef sizes, int step_keys, at::ScalarType dtype) {
    const at::Tensor kind = at::arange(sizes[3], at::kInt).floor_divide(step_keys).remainder(3);
    const at::Tensor bias = on_host(sizes).masked_fill(kind.eq(2), 0), hidden = bias.lt(-0.5).logical_or(kind.eq(1));
    return (dtype == at::kBool ? hidden.logical_not() : bias.masked_fill(hidden, -INFINITY).to(dtype)).to(device_);
  }

  at::Device device_;
  std::minstd_rand random_;
};

}  // namespace fm
