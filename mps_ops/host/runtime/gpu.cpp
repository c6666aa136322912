// Finds a device's back end, and what to plan for on it.
#include "host/runtime/gpu.h"

#include <torch/library.h>

#include <atomic>
#include <mutex>

namespace fm {
namespace {

std::array<Gpu*, c10::COMPILE_TIME_MAX_DEVICE_TYPES> back_ends = {};

std::atomic<const std::string*> tensors_ruled_out = nullptr;  // never freed: other threads may be reading it

// Every call asks, so this makes no string.
bool allows_tensors(at::Device device) {
  if (!device.is_mps() || tensors_ruled_out) return false;
  static const bool qualifies = !gpu_for(device).why_no_tensors();
  return qualifies;
}

// Process-wide departures from a GPU's own profile, for tests and sweeps. See `tuned` in Python.
struct Tuning {
  const Profile* profile = nullptr;
  std::optional<int> cores;
  std::map<std::string, double> settings;
};

std::mutex tuning_mutex;
std::shared_ptr<const Tuning> tuning = std::make_shared<Tuning>();

void apply(TilingRule& rule, const std::string& setting, double value) {
  bool is_known = false;
  for_each_field(rule, [&](const char* name, auto& field) {
    if (name != setting) return;
    field = static_cast<std::remove_reference_t<decltype(field)>>(value);
    is_known = true;
  });
  TORCH_CHECK_VALUE(is_known, "fm_attn: there is no tuning setting called '", setting, "'");
}

Profile with_settings(Profile profile, const std::map<std::string, double>& settings) {
  for (const auto& [name, value] : settings) {
    if (name == "splits") {
      profile.splits = int(value);
    } else if (name == "products_per_core") {
      profile.products_per_core = value;
    } else if (name == "decode_rows") {
      profile.decode_rows.fill(int(value));
    } else {
      for (auto& [kernel, rules] : profile.rules) {
        for (TilingRule& rule : rules) apply(rule, name, value);
      }
    }
  }
  return profile;
}

void set_tuning(std::string profile, c10::Dict<std::string, double> settings) {
  Tuning next;
  for (const Profile* known : {&apple_profile(), &m5_profile(), &nvidia_profile(), &hopper_profile()}) {
    if (known->name == profile) next.profile = known;
  }
  TORCH_CHECK_VALUE(next.profile || profile.empty(),
                    "fm_attn: the profile is 'apple', 'm5', 'nvidia' or 'hopper', not '", profile, "'");
  for (const auto& setting : settings) {
    const auto [name, value] = std::pair(setting.key(), setting.value());
    const bool may_be_zero =
        name == "decode_rows" || name == "min_rows" || name == "min_keys" || name == "rows_in_registers";
    const bool in_range = may_be_zero ? value >= 0 : name == "threadgroups_per_core" ? value > 0 : value >= 1;
    TORCH_CHECK_VALUE(in_range && (value <= 65536 || name == "products_per_core"), "fm_attn: ", value,
                      " is out of range for the setting '", name, "'");
    if (name == "cores") {
      next.cores = int(value);
    } else {
      next.settings[name] = value;
    }
  }
  with_settings(apple_profile(), next.settings);  // refuses an unknown name now, not at the next call
  const std::lock_guard lock(tuning_mutex);
  tuning = std::make_shared<Tuning>(std::move(next));
}

}  // namespace

bool register_gpu(at::DeviceType type, Gpu* gpu) {
  back_ends[size_t(type)] = gpu;
  return true;
}

Gpu& gpu_for(at::Device device) {
  Gpu* gpu = back_ends[size_t(device.type())];
  TORCH_CHECK_VALUE(gpu, "fm_attn: this build has no back end for ", device, " tensors");
  return *gpu;
}

Fault why_no_tensors(at::Device device) {
  if (const std::string* reason = tensors_ruled_out) return *reason;
  return gpu_for(device).why_no_tensors();
}

bool rule_out_tensors(std::string reason) {
  const std::string* none = nullptr;
  return !tensors_ruled_out && tensors_ruled_out.compare_exchange_strong(none, new std::string(std::move(reason)));
}

// The meta device stands for the GPU that the tuning describes.
Target target_for(at::Device device) {
  std::unique_lock lock(tuning_mutex);
  const std::shared_ptr<const Tuning> current = tuning;
  lock.unlock();
  TORCH_CHECK_VALUE(!device.is_meta() || (current->profile && current->cores),
                    "fm_attn: meta tensors are on no GPU, so planning for them needs a profile and a core count");
  const Target own = device.is_meta() ? Target{*current->profile, 0} : gpu_for(device).target(device);
  std::shared_ptr<const Profile> made = current->profile ? nullptr : saved_profile_for(device);
  const Profile& base = current->profile ? *current->profile : made ? *made : own.profile;
  TORCH_CHECK_VALUE(base.lowering == Lowering::apple || !device.is_mps(), "fm_attn: the ", base.name,
                    " profile cannot run on ", device);
  if (!current->settings.empty()) made = std::make_shared<Profile>(with_settings(base, current->settings));
  return {
      made ? *made : base, current->cores.value_or(own.cores), made, {}, device.is_meta() || allows_tensors(device)};
}

TORCH_LIBRARY_FRAGMENT(fm_attn_internal, library) {
  library.def("tune(str profile, Dict(str, float) settings) -> ()", &set_tuning);
  library.def("rule_out_tensors(str reason) -> bool", &rule_out_tensors);
  library.def("why_no_tensors(Device device) -> str?", &why_no_tensors);
}

}  // namespace fm
