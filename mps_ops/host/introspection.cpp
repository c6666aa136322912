// torch.ops.fm_attn_internal: how Python asks for checks and plans, and sets the tuning. No exported program names
// these.
#include <torch/library.h>

#include "host/check.h"
#include "host/ops.h"
#include "host/problem.h"
#include "host/tuning.h"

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
                  keys_per_step(library), R"(, "command_buffers": )", launch.command_buffers(), R"(, "variant": [)",
                  c10::Join(", ", words_of(launch.variant)), "]}");
}

std::string plan_json(const Plan& plan, const std::string& profile, const std::vector<const char*>& copies) {
  return c10::str(R"({"profile": ")", profile, R"(", "launches": )", json_list(plan.launches, launch_json),
                  R"(, "splits": )", plan.splits, R"(, "scratch_bytes": )", plan.scratch_bytes, R"(, "copies": )",
                  json_list(copies, [](const char* name) { return c10::str('"', name, '"'); }), "}");
}

void do_nothing(const AttentionCall&) {}

std::string explain(const AttentionCall& call) {
  const AttentionResults results = empty_results(call, at::kMeta);
  const bool has_work = results.out.numel() > 0;
  std::vector<const char*> copies;
  for (const auto& [name, rows] : {std::pair{"q", &call.q}, {"k", &call.k}, {"v", &call.v}}) {
    if (has_work && !is_readable_in_place(*rows)) copies.push_back(name);
  }
  if (call.q.is_cpu()) return plan_json({}, "cpu", copies);
  const TunedTarget target(call.q.device());
  const Plan plan = has_work ? plan_attention(problem_of(call, results), target.get()) : Plan{};
  return plan_json(plan, target.get().profile.name, copies);
}

// The launches that give the gradients of q, k and v, for meta tensors too.
std::string explain_backward(const AttentionCall& forward) {
  TORCH_CHECK_VALUE(forward.q.numel() > 0 && forward.k.numel() > 0, "fm_attn: an empty backward has no plan");
  const AttentionResults results = empty_results(forward, at::kMeta);
  const BackwardCall call{forward, results, results.out, {}};
  const Gradients gradients{results.row_max, forward.q, forward.k, forward.v};
  const TunedTarget target(forward.q.device());
  Plan all = plan_backward_rows(problem_of(Kernel::backward_rows, call, gradients));
  for (const Kernel kernel : {Kernel::backward_dq, Kernel::backward_dkv}) {
    const Plan plan = plan_gradient(kernel, problem_of(kernel, call, gradients), target.get());
    all.launches.append(plan.launches);
    all.splits = std::max(all.splits, plan.splits);
  }
  return plan_json(all, target.get().profile.name, {});
}

std::string explain_append(const at::Tensor& k_new, const at::Tensor& v_new, const at::Tensor& k_cache,
                           const at::Tensor& v_cache, const OptionalTensor& k_exponents,
                           const OptionalTensor& v_exponents) {
  return plan_json(
      plan_append(problem_of(checked_append(k_new, v_new, k_cache, v_cache, true, {}, k_exponents, v_exponents))),
      "any", {});
}

void tune(std::string profile, c10::Dict<std::string, double> settings) {
  std::map<std::string, double> ordered;
  for (const auto& setting : settings) ordered[setting.key()] = setting.value();
  set_tuning(profile, ordered);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fm_attn_internal, library) {
  const std::string arguments = c10::str("(", kAttentionSchema, ")");
  library.def(("check_attention" + arguments + " -> ()").c_str(), &After<checked_attention, do_nothing>::call);
  library.def(("explain" + arguments + " -> str").c_str(), &After<checked_attention, explain>::call);
  library.def(("explain_backward" + arguments + " -> str").c_str(), &After<checked_attention, explain_backward>::call);
  library.def("check_head_size(str name, int size) -> ()",
              [](std::string name, int64_t size) { check_head_size(name, size); });
  library.def(
      "explain_append(Tensor k_new, Tensor v_new, Tensor k_cache, Tensor v_cache, "
      "Tensor? k_exponents=None, Tensor? v_exponents=None) -> str",
      &explain_append);
  library.def("explain_probe() -> str", [] { return plan_json(plan_probe(), "any", {}); });
  library.def("metal_source(int[] variant) -> str",
              [](std::vector<int64_t> words) { return source_of(variant_from(words).library); });
  library.def("tune(str profile, Dict(str, float) settings) -> ()", &tune);
}

}  // namespace fm
