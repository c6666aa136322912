// Small calls that exercise given kernel variants, for the check on first use. The same variants give the same numbers
// on every device. Nothing here draws from PyTorch's generators.
#pragma once

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

#include <bit>
#include <random>

#include "host/call.h"
#include "host/plan/plan.h"
#include "host/plan/profile.h"

namespace fm {

// Each variant is tried on both, since they differ in what a kernel decides at run time.
enum class Form {
  ragged,  // a window, lengths on the device, a mask for each row, a gradient for the lse; an append to dense rows
  causal,  // a length on the host, rows that see no key, huge scores, a padding mask; an append to a ring
};

class Samples {
 public:
  Samples(Form form, at::Device device) : is_causal_(form == Form::causal), device_(device) {}

  // Two sequences, each of more than a tile of rows and several steps of keys, with every feature that the variants
  // have. `main` is the one among them whose constants say which. Unused slots hold NaN.
  AttentionCall attention(const Variant& main, Variants variants) {
    const Constants& constants = main.constants;
    const at::ScalarType dtype = scalar_type_of(main.library.element);
    const Tile tile = largest_tile(variants);
    const int tokens = ceil_div(tile.rows + tile.rows / 4, constants.group_size) + 2;
    const int steps = find(variants, Kernel::mask_blocks) && !is_causal_ ? kTilesPerLabel + 1 : 3;
    const int keys = round_up(steps * tile.keys + tokens, kPageAlignment);
    const int batch = constants.is_packed ? 1 : kSequences, in_a_row = kSequences / batch;
    const int kv_heads = constants.group_size > tile.rows ? 1 : 2 + is_causal_, heads = kv_heads * constants.group_size;

    // The keys that count in each sequence. In the causal form, the second's first token sees none.
    const int wraps = constants.is_ring ? keys + 5 : 0,
              end = constants.is_packed && is_causal_ ? keys : wraps + keys - 1;
    const Span ragged = {constants.is_packed ? 0 : 3, keys - tile.keys - 2};
    const Span causal = constants.is_packed ? Span{0, tokens - 2} : Span{end - tokens + 1, end};
    const Span first = {0, end}, second = is_causal_ ? causal : ragged;

    const at::Tensor q = on_host({batch, heads, in_a_row * tokens, constants.key_dim});
    if (is_causal_) q.select(2, huge_token(q.size(2))).mul_(64);
    AttentionCall call{.q = q.to(dtype).to(device_),
                       .kv = cache(main, dtype, batch, kv_heads, keys, {first, second}),
                       .window = is_causal_ ? Window{kOpenWindow, 0} : Window{keys - tokens - tile.keys / 2, 1}};
    const bool has_kv_len = !is_causal_ || constants.commits_length || (constants.is_packed && call.kv.is_paged());
    call.kv.len = has_kv_len ? Length{0, integers({first.end, second.end})} : Length{constants.is_packed ? 0 : end};
    if (constants.is_packed) {
      const Length query_starts{0, integers({0, tokens, 2 * tokens - 1})};
      const Length key_starts{0, integers({0, keys, keys + second.end})};
      call.packed = {query_starts, call.kv.is_paged() ? Length{} : key_starts, tokens, keys, has_kv_len};
    } else {
      call.kv.start.per_row = integers({first.begin, second.begin}, at::kLong);
    }

    if (constants.has_counts) call.counts = integers({tokens - 1, is_causal_ ? 0 : 1});

    const auto stored_as = [&](int storage) { return storage == kFloats ? at::kFloat : dtype; };
    call.scoring = {score_params(constants), constants.score_transform};
    if (std::any_of(variants.begin(), variants.end(), [](const Variant& each) { return each.library.program; })) {
      call.scoring.functions = functions(heads, keys);
    }
    if (constants.block_keys) {
      call.scoring.block = {constants.block_tokens, constants.block_keys};
      call.scoring.mask = block_mask(
          {batch, heads, ceil_div(kFirstQuery + tokens, constants.block_tokens), ceil_div(keys, constants.block_keys)});
    } else if (constants.mask_storage) {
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

  // The token whose scores would overflow an exponential.
  static int64_t huge_token(int64_t tokens) { return (tokens - 1) / 2; }

  // The forms also differ in the kind of RoPE.
  AppendCall append(Variant variant) {
    const bool in_chunks = variant.library.element == Type::chunk;
    const at::ScalarType dtype = in_chunks ? at::kFloat : scalar_type_of(variant.library.element);
    constexpr int kTokens = 7, kHeads = 3, kSlots = 2 * kPageAlignment, kColumns = 8 * (kSimdWidth + 1);
    variant.constants.key_dim = variant.constants.value_dim = kColumns;
    variant.constants.is_ring = is_causal_ && !variant.constants.page_size;
    AppendCall call{.k_new = numbers({kSequences, kHeads, kTokens, kColumns}, dtype),
                    .v_new = numbers({kSequences, kHeads, kTokens, kColumns}, dtype),
                    .cache = cache(variant, dtype, kSequences, kHeads, kSlots, {Span{0, kAny}, Span{0, kAny}}),
                    .end = integers({-1, -1})};
    call.cache.len =
        is_causal_ ? Length{call.cache.is_ring() ? kSlots - 3 : 1} : Length{0, integers({kPageAlignment - 3, 1})};
    if (!is_causal_) call.counts = integers({kTokens, 2});
    if (!call.cache.is_paged()) {
      call.lags = integers({0, 1});
      call.oldest = integers({0, 9});
      call.committed_length = integers({-1})[0];
    }
    if (!in_chunks) {
      const auto table = [&] { return numbers({2 * kSlots, kColumns / 2 - 4}, is_causal_ ? at::kFloat : dtype); };
      call.rotary = {table(), table(), is_causal_};
    }
    return call;
  }

  // Every SIMD-group folds more than one batch of splits. The output is left to the caller.
  ReduceCall reduce(const Library& library) {
    const int heads = 3, splits = 9 * library.threads / kSimdWidth + 1, columns = library.value_width + 5;
    const at::Tensor out = on_host({heads, splits, columns}), max = on_host({heads, splits}), sum = max.add(2);
    if (is_causal_) {  // one head has a huge maximum, and one has only empty splits
      max[0].mul_(128);
      out[1].zero_(), max[1].fill_(-INFINITY), sum[1].zero_();
    }
    return {out.to(device_), max.to(device_), sum.to(device_)};
  }

  // Zero for the huge token, whose gradients would dwarf all others. An overflow there still shows, as NaN.
  at::Tensor grad_out(at::IntArrayRef sizes, at::ScalarType dtype) {
    const at::Tensor made = on_host(sizes);
    if (is_causal_) made.select(2, huge_token(sizes[2])).zero_();
    return made.to(dtype).to(device_);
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
  static constexpr int kSequences = 2, kFirstQuery = 3;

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

  // The scores have a deviation of 1 to 2, so that a few keys stand out. A power of two keeps huge ones exact.
  static ScoreParams score_params(const Constants& constants) {
    const float scale = std::exp2(std::floor(std::log2(6 / std::sqrt(float(constants.key_dim))))), softcap = 2;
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

  at::Tensor integers(std::initializer_list<int> values, at::ScalarType dtype = at::kInt) {
    return at::tensor(at::ArrayRef<int>(values)).to(dtype).to(device_);
  }

  Stored stored(const at::Tensor& is_unused, int heads, int columns, int format, at::ScalarType dtype) {
    const auto drawn = [&](int width) { return on_host({is_unused.size(0), heads, is_unused.size(2), width}); };
    if (format == kPlain) return {drawn(columns).masked_fill(is_unused, NAN).to(dtype).to(device_)};
    const auto bytes = [&](int width, double middle, double spread) {
      return drawn(width).mul(spread).add(middle).to(at::kByte);
    };
    const int groups = columns / kGroupSize;
    const at::Tensor exponents =
        bytes(groups, format == kInt4 ? 110 : 120, format == kInt4 ? 5 : 1).masked_fill(is_unused, int(kNanExponent));
    if (format == kInt8) return {drawn(columns).mul(kMaxInt8).to(at::kChar).to(device_), exponents.to(device_)};
    const at::Tensor grids = at::stack({bytes(groups, 127.5, 127.5), exponents}, 4).flatten(3);
    return {bytes(columns / 2, 127.5, 127.5).to(device_), grids.to(device_)};
  }

  // Each sequence has room for `keys`, of which it uses a span. Pages lie in the pool in reverse order.
  KVView cache(const Variant& variant, at::ScalarType dtype, int batch, int heads, int keys,
               std::array<Span, kSequences> used) {
    const Constants& constants = variant.constants;
    KVView kv{.storage = constants.page_size ? Storage::pages : constants.is_ring ? Storage::ring : Storage::dense};
    // The rest of a page that is larger than the sequence is never read, so it is left out.
    const int page = 0 < constants.page_size && constants.page_size < keys ? constants.page_size : keys;
    const int pages = ceil_div(keys, page);
    at::Tensor is_unused = at::full({kSequences, pages * page}, true, at::kBool);
    for (int nth = 0; nth < kSequences; ++nth) {
      const bool has_wrapped = used[nth].end > keys;
      is_unused[nth].slice(0, has_wrapped ? 0 : used[nth].begin, used[nth].end).fill_(false);
    }
    is_unused = kv.is_paged() ? is_unused.view({-1, 1, page, 1}).flip(0) : is_unused.view({batch, 1, -1, 1});
    kv.slots = kv.is_paged() ? pages * page : int(is_unused.size(2));
    if (kv.is_paged()) {
      kv.block_table = at::arange(kSequences * pages - 1, -1, -1, at::kInt).view({kSequences, pages}).to(device_);
    }
    kv.k = stored(is_unused, heads, constants.key_dim, variant.library.formats.key, dtype);
    kv.v = stored(is_unused, heads, constants.value_dim, variant.library.formats.value, dtype);
    if (variant.library.values_in_keys) kv.v.data = kv.k.data.narrow(3, 0, constants.value_dim);
    return kv;
  }

  // Its steps of keys are in turn mixed, hidden and clear. In the ragged form, it hides every key from one token.
  at::Tensor mask(at::IntArrayRef sizes, int step_keys, at::ScalarType dtype) {
    const at::Tensor kind = at::arange(sizes[3], at::kInt).floor_divide(step_keys).remainder(3);
    const at::Tensor bias =
        (is_causal_ ? on_host({sizes[0], 1, 1, sizes[3]}) : on_host(sizes)).masked_fill(kind.eq(2), 0);
    const at::Tensor hidden = bias.lt(-0.5).logical_or(kind.eq(1));
    if (!is_causal_) hidden[1].select(1, 1).fill_(true);
    const at::Tensor made = dtype == at::kBool ? hidden.logical_not() : bias.masked_fill(hidden, -INFINITY).to(dtype);
    return made.to(device_).expand(sizes);
  }

  // Along a row, blocks are in turn partial, empty and full.
  at::Tensor block_mask(at::IntArrayRef sizes) {
    const at::Tensor row = at::arange(sizes[0] * sizes[1] * sizes[2], at::kInt).view({sizes[0], sizes[1], sizes[2], 1});
    const at::Tensor kind = at::arange(sizes[3], at::kInt).add(row.mul(!is_causal_)).remainder(3);
    return kind.eq(0).mul(kPartialBlock).to(at::kFloat).masked_fill(kind.eq(1), -INFINITY).to(device_);
  }

  // For kSampleProgram. The table is too short, so that some indices are clamped.
  std::shared_ptr<const Functions> functions(int heads, int keys) {
    const int distances = keys / 4;
    return std::make_shared<Functions>(
        Functions{.program = program_with_id(kSampleProgram),
                  .captured = {numbers({heads, distances}, at::kFloat), numbers({keys}, at::kLong, 64)},
                  .params = {.captured = {{{heads, distances}, {uint32_t(distances), 1}}, {{keys}, {1}}},
                             .numbers = {3, 1, std::bit_cast<uint32_t>(0.25f)}},
                  .first_query = kFirstQuery});
  }

  bool is_causal_;
  at::Device device_;
  std::minstd_rand random_;
};

}  // namespace fm
