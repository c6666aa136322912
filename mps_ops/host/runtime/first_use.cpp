#include "host/runtime/first_use.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/hash.h>
#include <torch/library.h>

#include <filesystem>
#include <fstream>
#include <mutex>
#include <unordered_map>

#include "host/runtime/probe.h"
#include "host/runtime/trial.h"

namespace fm {
namespace {

constexpr const char* kRequestForReport = "Please report this, with the output of `python -m torch_fm_attn check`.";

// The variants of one call. The others are zero.
//
// A user's functions may jump, as floor(log(x)) does, and then two right devices can differ by any amount. So the
// sample program is tried in their place.
struct TrialKey {
  int device;
  int count;
  std::array<Variant, kMaxCallVariants> variants = {};

  TrialKey(Variants given, at::Device on) : device(int(on.type()) << 8 | on.index()), count(int(given.size())) {
    std::copy(given.begin(), given.end(), variants.begin());
    for (Variant& variant : variants) variant.library.program = variant.library.program ? kSampleProgram : 0;
  }

  Variants to_try() const { return {variants.data(), size_t(count)}; }
};

struct Verdicts {
  std::array<std::atomic<bool>, c10::COMPILE_TIME_MAX_DEVICE_TYPES> is_on = {};  // for each type of device
  std::mutex mutex;              // held through a trial, so that no other thread uses its variants meanwhile
  std::filesystem::path folder;  // with an empty file for each pass. It is named for the build, and so for the source.
  std::unordered_map<TrialKey, Fault, ByBytes, ByBytes> found;
};

std::atomic<bool> tensors_failed = false;
Verdicts& verdicts = *new Verdicts;  // never destroyed: other threads may still run while the process exits

Fault recall_pass_or_try(const TrialKey& key, at::Device device) {
  Gpu& gpu = gpu_for(device);
  const std::string identity = c10::str(gpu.name(device), gpu.compiler_version(), ByBytes::bytes_in(key));
  const std::filesystem::path pass = verdicts.folder / c10::sha1(identity).str();
  if (std::ifstream(pass)) return {};
  if (Fault fault = fault_in_trials(key.to_try(), device)) return fault;
  std::error_code ignored;  // a pass that cannot be stored only costs the next process a trial
  std::filesystem::create_directories(verdicts.folder, ignored);
  std::ofstream{pass};
  return {};
}

Fault known_fault_in(Variants variants, at::Device device) {
  if (!verdicts.is_on[size_t(device.type())]) return {};
  const std::lock_guard lock(verdicts.mutex);
  const auto known = verdicts.found.find(TrialKey(variants, device));
  return known == verdicts.found.end() ? Fault() : known->second;
}

// Before torch 2.16, TORCH_WARN in an op only prints. See torch_fm_attn/_extension/first_use.py.
void warn(std::string message) {
  torch::jit::Stack stack{std::move(message)};
  c10::Dispatcher::singleton().findSchemaOrThrow("fm_attn_internal::warn", "").callBoxed(stack);
}

Plan plan_around_faults(const AttentionProblem& problem, at::Device device, const Plan& before, FindFault find_fault) {
  Target target = target_for(device);
  Plan plan = plan_attention(problem, target, before);
  if (!keeps_tensors(variants_of(plan), device, find_fault)) {
    target.allows_tensors = false;
    plan = plan_attention(problem, target, before);
  }
  const Fault fault = find_fault(variants_of(plan), device);
  if (!fault) return plan;

  AttentionProblem simpler = problem;
  simpler.kernel = Kernel::decode;
  plan = plan_attention(simpler, target, before);
  refuse(find_fault(variants_of(plan), device));
  static std::atomic<bool> has_warned = false;
  if (!has_warned.exchange(true)) {
    warn(c10::str("torch_fm_attn uses its slower decode kernel in place of matrix tiles: ", *fault, ". ",
                  kRequestForReport));
  }
  return plan;
}

void set_first_use_check(std::string folder, std::vector<at::Device> devices) {
  const std::lock_guard lock(verdicts.mutex);
  verdicts.folder = folder;
  for (size_t type = 0; type < verdicts.is_on.size(); ++type) {
    verdicts.is_on[type] =
        std::any_of(devices.begin(), devices.end(), [&](at::Device device) { return size_t(device.type()) == type; });
  }
}

// The tensors' lane layout can depend on how the program that loaded us was built, so no pass from another process
// counts. One trial for each dtype shows it, since every kernel takes both kinds of product.
Fault fault_in_tensor_layout(Type element, Variants variants, at::Device device) {
  static std::array<std::atomic<bool>, size_t(Type::chunk)> confirmed = {};
  if (confirmed[size_t(element)]) return {};
  const std::lock_guard lock(verdicts.mutex);
  try {
    const Fault fault = fault_in_trials(TrialKey(variants, device).to_try(), device);
    confirmed[size_t(element)] = !fault;
    return fault;
  } catch (const BuildError& error) {
    return error.what();
  }
}

}  // namespace

bool have_tensors_failed() { return tensors_failed; }

bool keeps_tensors(Variants variants, at::Device device, FindFault find_fault) {
  const auto uses_tensors = [](const Variant& variant) { return variant.library.lowering == Lowering::tensor; };
  const Variant* user = std::find_if(variants.begin(), variants.end(), uses_tensors);
  if (user == variants.end() || device.is_meta()) return true;
  Fault fault = fault_in_tensor_layout(user->library.element, variants, device);
  if (!fault) fault = find_fault(variants, device);
  if (!fault) return !why_no_tensors(device);  // another thread may have found one
  tensors_failed = true;
  if (!rule_out_tensors(*fault)) return false;
  warn(c10::str("torch_fm_attn uses simdgroup_matrix in place of this GPU's faster matrix units: ", *fault, ". ",
                kRequestForReport));
  return false;
}

Fault fault_in(Variants variants, at::Device device) {
  const auto needs_layout = [](const Variant& variant) { return variant.library.lowering == Lowering::apple; };
  const auto probed = [&] {
    return std::any_of(variants.begin(), variants.end(), needs_layout) ? fault_in_lane_layout(device) : Fault();
  };
  if (!verdicts.is_on[size_t(device.type())]) return probed();

  const TrialKey key(variants, device);
  const std::lock_guard lock(verdicts.mutex);
  if (const auto known = verdicts.found.find(key); known != verdicts.found.end()) return known->second;
  try {
    const Fault layout = probed();
    return verdicts.found[key] = layout ? layout : recall_pass_or_try(key, device);
  } catch (const BuildError& error) {
    return verdicts.found[key] = error.what();
  }
}

void refuse(const Fault& fault) {
  TORCH_CHECK_NOT_IMPLEMENTED(!fault, "torch_fm_attn has no working kernel for this call: ", *fault,
                              ". Use stock attention for it. ", kRequestForReport);
}

Plan plan_checked_attention(const AttentionProblem& problem, at::Device device, const Plan& before) {
  return plan_around_faults(problem, device, before, fault_in);
}

Plan predict_attention(const AttentionProblem& problem, at::Device device) {
  return plan_around_faults(problem, device, {}, known_fault_in);
}

TORCH_LIBRARY_FRAGMENT(fm_attn_internal, library) {
  library.def("set_first_use_check(str folder, Device[] devices) -> ()", &set_first_use_check);
}

}  // namespace fm
