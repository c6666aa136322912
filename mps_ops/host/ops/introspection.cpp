// torch.ops.fm_attn_internal: how Python asks for limits, checks and plans. No exported program names these.
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include "host/ops/ops.h"
#include "host/plan/problem.h"
#include "host/runtime/first_use.h"

namespace fm {
namespace {

template <typename Items, typename ToJson>
std::string json_list(const Items& items, ToJson to_json) {
  std::vector<std::string> parts;
  for (const auto& item : items) parts.push_back(to_json(item));
  return c10::str("[", c10::Join(", ", parts), "]");
}

std::string launch_json(const Launch& launch) {
  const Library& library = launch.variant.library;
  return c10::str(R"({"kernel": ")", name_of(library.kernel), R"(", "grid": [)", launch.grid.x, ", ", launch.grid.y,
                  ", ", launch.grid.z, R"(], "threads": )", library.threads, R"(, "threadgroup_bytes": )",
                  library.threadgroup_bytes, R"(, "tile_rows": )", library.rows, R"(, "tile_keys": )",
                  keys_per_step(library), R"(, "command_buffers": )", launch.command_buffers(), R"(, "rule": )",
                  launch.rule, R"(, "lowering": ")", name_of(library.lowering), R"(", "variant": [)",
                  c10::Join(", ", words_of(launch.variant)), "]}");
}

std::string plan_json(const Plan& plan, const std::string& profile, const std::vector<const char*>& copies) {
  return c10::str(R"({"profile": ")", profile, R"(", "launches": )", json_list(plan.launches, launch_json),
                  R"(, "splits": )", plan.splits, R"(, "scratch_bytes": )", plan.scratch_bytes, R"(, "copies": )",
                  json_list(copies, [](const char* name) { return c10::str('"', name, '"'); }), "}");
}

c10::Dict<std::string, int64_t> limits() {
  c10::Dict<std::string, int64_t> named;
  named.insert("head_size", kMaxHeadSize);
  named.insert("gradient_head_size", kMaxGradientHeadSize);
  named.insert("tokens", kMaxTokens);
  named.insert("ring_position", kMaxRingPosition);
  named.insert("split_alignment", kSplitAlignment);
  named.insert("chunk_bytes", kChunkBytes);
  named.insert("instructions", kMaxInstructions);
  named.insert("captured", kMaxCaptured);
  named.insert("captured_rank", kMaxCapturedRank);
  named.insert("numbers", kMaxNumbers);
  return named;
}

AttentionCall read_whole_flex(Arguments& arguments) { return read_flex(arguments); }

template <auto read = read_attention>
Results check_attention(Arguments& arguments) {
  read(arguments);
  return {};
}

// They are laid out as the real ones would be, and take no memory.
AttentionResults results_to_plan_for(const AttentionCall& call) {
  const at::Tensor q = at::empty_strided(call.q.sizes(), call.q.strides(), call.q.options().device(at::kMeta));
  const at::Tensor per_row = at::empty(q.sizes().slice(0, 3), q.options().dtype(at::kFloat));
  return {empty_rows(q, call.kv.v.columns()), per_row, per_row};
}

template <bool WithStatistics, auto read = read_attention>
Results explain(Arguments& arguments) {
  const AttentionCall call = read(arguments);
  AttentionResults results = results_to_plan_for(call);
  if (!WithStatistics) results = {results.out};
  const bool has_work = results.out.numel() > 0;
  std::vector<const char*> copies;
  for (const auto& [name, rows] : {std::pair{"q", &call.q}, {"k", &call.kv.k.data}, {"v", &call.kv.v.data}}) {
    if (has_work && !is_readable_in_place(*rows)) copies.push_back(name);
  }
  if (call.q.is_cpu()) return {plan_json({}, "cpu", copies)};
  const Target target = target_for(call.q.device());
  const Plan plan = has_work ? predict_attention(problem_of(call, results), call.q.device()) : Plan{};
  return {plan_json(plan, target.profile.name, copies)};
}

// The launches that give the gradients of q, k and v, for meta tensors too.
template <auto read = read_attention>
Results explain_backward(Arguments& arguments) {
  const AttentionCall forward = read(arguments);
  TORCH_CHECK_VALUE(forward.q.numel() > 0 && forward.kv.k.data.numel() > 0, "fm_attn: an empty backward has no plan");
  const AttentionResults results = results_to_plan_for(forward);
  const BackwardCall call{forward, results, results.out, {}};
  const Gradients gradients{results.row_max, forward.q, forward.kv.k.data, forward.kv.v.data};
  const Target target = target_for(forward.q.device());
  Plan all = plan_backward_rows(problem_of(Kernel::backward_rows, call, gradients));
  for (const Kernel kernel : {Kernel::backward_dq, Kernel::backward_dkv}) {
    const Plan plan = plan_gradient(kernel, problem_of(kernel, call, gradients), target);
    all.launches.append(plan.launches);
    all.splits = std::max(all.splits, plan.splits);
  }
  return {plan_json(all, target.profile.name, {})};
}

std::string explain_append(const at::Tensor& k_new, const at::Tensor& v_new, const at::Tensor& k_cache,
                           const at::Tensor& v_cache, const OptionalTensor& k_exponents,
                           const OptionalTensor& v_exponents) {
  const AppendCall call = checked_append({"k_new", k_new}, {"v_new", v_new}, {{"k_cache", k_cache}, k_exponents},
                                         {{"v_cache", v_cache}, v_exponents}, /*ring=*/true);
  return plan_json(plan_append(problem_of(call)), "any", {});
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fm_attn_internal, library) {
  const std::string arguments = "(" + attention_schema() + ")";
  library.def(("check_attention" + arguments + " -> ()").c_str(), kernel_of<check_attention<>>());
  library.def(("explain" + arguments + " -> str").c_str(), kernel_of<explain<false>>());
  library.def(("explain_with_statistics" + arguments + " -> str").c_str(), kernel_of<explain<true>>());
  library.def(("explain_backward" + arguments + " -> str").c_str(), kernel_of<explain_backward<>>());
  const std::string flex = "(" + flex_schema() + ")";
  library.def(("check_flex" + flex + " -> ()").c_str(), kernel_of<check_attention<read_whole_flex>>());
  library.def(("explain_flex" + flex + " -> str").c_str(), kernel_of<explain<false, read_whole_flex>>());
  library.def(("explain_flex_backward" + flex + " -> str").c_str(), kernel_of<explain_backward<read_whole_flex>>());
  library.def("limits() -> Dict(str, int)", &limits);
  library.def("operations() -> str[]", [] {
    std::vector<std::string> names;
    for (const Signature& signature : kSignatures) names.push_back(signature.name);
    return names;
  });
  library.def("empty_rows(Tensor like, SymInt columns) -> Tensor", &empty_rows);
  library.def(
      "explain_append(Tensor k_new, Tensor v_new, Tensor k_cache, Tensor v_cache, "
      "Tensor? k_exponents=None, Tensor? v_exponents=None) -> str",
      &explain_append);
  library.def("explain_probe() -> str", [] { return plan_json(plan_probe(), "any", {}); });
  library.def("metal_source(int[] variant) -> str",
              [](std::vector<int64_t> words) { return source_of(variant_from(words).library); });
}

}  // namespace fm
