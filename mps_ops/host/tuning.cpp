#include "host/tuning.h"

#include <memory>
#include <mutex>

#include "host/gpu.h"
#include "host/saved_profile.h"

namespace fm {
namespace {

struct Tuning {
  const Profile* profile = nullptr;
  std::optional<int> cores;
  std::map<std::string, double> settings;
};

std::mutex tuning_mutex;
std::shared_ptr<const Tuning> tuning = std::make_shared<Tuning>();

void apply(Tiling& tiling, const std::string& name, double value) {
  static const std::map<std::string, int Tiling::*> integers = {{"simdgroup_rows", &Tiling::simdgroup_rows},
                                                                {"simdgroups", &Tiling::simdgroups},
                                                                {"keys", &Tiling::keys},
                                                                {"buffers", &Tiling::buffers},
                                                                {"registers", &Tiling::registers},
                                                                {"min_split_keys", &Tiling::min_split_keys}};
  if (name == "threadgroups_per_core") {
    tiling.threadgroups_per_core = value;
    return;
  }
  TORCH_CHECK_VALUE(integers.count(name), "fm_attn: there is no tuning setting called '", name, "'");
  tiling.*integers.at(name) = int(value);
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
      for (auto* rules : {&profile.decode, &profile.prefill, &profile.backward_dq, &profile.backward_dkv}) {
        for (TilingRule& rule : *rules) apply(rule.tiling, name, value);
      }
    }
  }
  return profile;
}

}  // namespace

void set_tuning(const std::string& profile, const std::map<std::string, double>& settings) {
  Tuning next;
  for (const Profile* known : {&apple_profile(), &nvidia_profile()}) {
    if (known->name == profile) next.profile = known;
  }
  TORCH_CHECK_VALUE(next.profile || profile.empty(), "fm_attn: the profile is 'apple' or 'nvidia', not '", profile,
                    "'");
  for (const auto& [name, value] : settings) {
    const bool in_range = name == "decode_rows" ? value >= 0 : name == "threadgroups_per_core" ? value > 0 : value >= 1;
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

TunedTarget::TunedTarget(c10::Device device) {
  const auto current = [] {
    const std::lock_guard lock(tuning_mutex);
    return tuning;
  }();
  if (device.is_meta()) {
    TORCH_CHECK_VALUE(current->profile && current->cores,
                      "fm_attn: meta tensors are on no GPU, so planning for them needs a profile and a core count");
    profile_ = current->profile;
    cores_ = *current->cores;
  } else {
    const Target own = gpu_for(device).target(device);
    saved_ = current->profile ? nullptr : saved_profile_for(device);
    profile_ = current->profile ? current->profile : saved_ ? saved_.get() : &own.profile;
    cores_ = current->cores.value_or(own.cores);
    TORCH_CHECK_VALUE(profile_->lowering == Lowering::apple || device.is_cuda(), "fm_attn: the ", profile_->name,
                      " profile cannot run on ", device);
  }
  if (!current->settings.empty()) changed_ = with_settings(*profile_, current->settings);
}

}  // namespace fm
