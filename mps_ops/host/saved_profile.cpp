#include "host/saved_profile.h"

#include <torch/library.h>

#include <cmath>
#include <map>
#include <mutex>

#include "host/gpu.h"
#include "host/tiling.h"

namespace fm {
namespace {

// A table's row is the index of its kernel here, then a rule's fields as `Rule` in torch_fm_attn/_profile.py has them.
constexpr std::pair<Kernel, std::vector<TilingRule> Profile::*> kTunedKernels[] = {
    {Kernel::decode, &Profile::decode},
    {Kernel::prefill, &Profile::prefill},
    {Kernel::backward_dq, &Profile::backward_dq},
    {Kernel::backward_dkv, &Profile::backward_dkv}};

using Table = std::vector<std::vector<double>>;

struct SavedProfile {
  std::shared_ptr<const Profile> profile;
  std::string gpu;
  std::string file;
  std::map<int, bool> fits_card = {};
};

std::mutex saved_mutex;
std::map<c10::DeviceType, SavedProfile> saved_profiles;

const Profile& built_in(c10::Device device) { return device.is_cuda() ? nvidia_profile() : apple_profile(); }

std::string identity_of(c10::Device device) {
  return c10::str(gpu_for(device).name(device), ", ", gpu_for(device).target(device).cores, " cores");
}

std::tuple<std::vector<int64_t>, Table> built_in_table(c10::Device device) {
  const Profile& profile = built_in(device);
  Table table;
  for (size_t kernel = 0; kernel < std::size(kTunedKernels); ++kernel) {
    for (const TilingRule& rule : profile.*kTunedKernels[kernel].second) {
      const auto& [bytes, head_size, rows, tiling, only_quantised, heads, most_keys] = rule;
      const auto& [simdgroup_rows, simdgroups, keys, buffers, registers, per_core, min_split_keys] = tiling;
      const int whole[] = {int(kernel), bytes,          head_size,  rows, only_quantised, heads.begin, heads.end,
                           most_keys,   simdgroup_rows, simdgroups, keys, buffers,        registers,   min_split_keys};
      table.emplace_back(std::begin(whole), std::end(whole)).push_back(per_core);
    }
  }
  return {{profile.decode_rows.begin(), profile.decode_rows.end()}, table};
}

// The built-in rules stay behind the table's, so every call still finds one.
void use_table(c10::Device device, std::string gpu, std::string file, std::vector<int64_t> decode_rows, Table table) {
  Profile profile = built_in(device);
  TORCH_CHECK_VALUE(decode_rows.size() == profile.decode_rows.size(), "decode_rows has ", decode_rows.size(),
                    " entries, but it must have ", profile.decode_rows.size());
  for (size_t nth = 0; nth < decode_rows.size(); ++nth)
    profile.decode_rows[nth] = int(std::clamp<int64_t>(decode_rows[nth], 0, kAny));
  for (auto row = table.rbegin(); row != table.rend(); ++row) {
    const auto at = [&](int column) { return int(std::clamp<double>(row->at(column), -1, kAny)); };
    TORCH_CHECK_VALUE(size_t(at(0)) < std::size(kTunedKernels), "a rule names no kernel");
    const auto [kernel, rules] = kTunedKernels[at(0)];
    const Tiling tiling{at(8), at(9), at(10), at(11), at(12), row->at(14), at(13)};
    const TilingRule rule{at(1), at(2), at(3), tiling, at(4) != 0, {at(5), at(6)}, at(7)};
    check_rule(kernel, rule, profile);
    (profile.*rules).insert((profile.*rules).begin(), rule);
  }
  const std::lock_guard lock(saved_mutex);
  saved_profiles[device.type()] = {std::make_shared<Profile>(std::move(profile)), gpu, file};
}

void forget_table(c10::Device device) {
  const std::lock_guard lock(saved_mutex);
  saved_profiles.erase(device.type());
}

}  // namespace

// The GPU is asked its name only now, since doing so on import would keep a process from forking.
std::shared_ptr<const Profile> saved_profile_for(c10::Device device) {
  const std::lock_guard lock(saved_mutex);
  const auto found = saved_profiles.find(device.type());
  if (found == saved_profiles.end()) return nullptr;
  SavedProfile& saved = found->second;
  if (!saved.fits_card.count(device.index())) {
    const std::string own = identity_of(device);
    saved.fits_card[device.index()] = own == saved.gpu;
    if (own != saved.gpu) {
      TORCH_WARN("torch_fm_attn uses its defaults and not ", saved.file, ": it was made for ", saved.gpu,
                 ", and this is ", own, ". Run `python -m torch_fm_attn tune` again, or delete the file.");
    }
  }
  return saved.fits_card[device.index()] ? saved.profile : nullptr;
}

TORCH_LIBRARY_FRAGMENT(fm_attn_internal, library) {
  library.def("gpu_identity(Device device) -> str", &identity_of);
  library.def("built_in_table(Device device) -> (int[], float[][])", &built_in_table);
  library.def("use_table(Device device, str gpu, str file, int[] decode_rows, float[][] table) -> ()", &use_table);
  library.def("forget_table(Device device) -> ()", &forget_table);
}

}  // namespace fm
