// Profiles that `python -m torch_fm_attn tune` made. Python reads the files, and hands their rules over.
#include <torch/library.h>

#include <cmath>
#include <map>
#include <mutex>
#include <sstream>

#include "host/plan/tiling.h"
#include "host/runtime/gpu.h"

namespace fm {
namespace {

using Fields = c10::Dict<std::string, double>;

struct SavedProfile {
  std::array<int, 3> decode_rows;
  std::map<Kernel, std::vector<TilingRule>> rules;
  std::string gpu;
  std::string file;
  std::map<int, std::shared_ptr<const Profile>> by_card = {};  // null for a card that it was not made for
};

std::mutex saved_mutex;
std::map<c10::DeviceType, SavedProfile> saved_profiles;

const Profile& built_in(c10::Device device) { return gpu_for(device).target(device).profile; }

std::string identity_of(c10::Device device) {
  return c10::str(gpu_for(device).name(device), ", ", gpu_for(device).target(device).cores, " cores");
}

// As the fields `decode_rows` and `rules` of a saved profile.
std::string built_in_json(c10::Device device) {
  const Profile& profile = built_in(device);
  std::ostringstream json;
  json << std::boolalpha << R"({"decode_rows": [)" << c10::Join(", ", profile.decode_rows) << R"(], "rules": [)";
  const char* separator = "";
  for (const auto& [kernel, rules] : profile.rules) {
    for (const TilingRule& rule : rules) {
      json << std::exchange(separator, ", ") << R"({"kernel": ")" << name_of(kernel) << '"';
      for_each_field(rule, [&](const char* name, auto value) { json << ", \"" << name << "\": " << value; });
      json << "}";
    }
  }
  return json.str() + "]}";
}

TilingRule rule_from(const Fields& given) {
  // A file may leave these out, and format 1 has only the first.
  std::map<std::string, double> unread = {
      {"most_keys", kAny},      {"uses_wgmma", 0},    {"uses_tensors", 0},  {"min_rows", 0},
      {"min_keys", 0},          {"value_size", kAny}, {"min_head_size", 0}, {"max_rows_per_core", kAny},
      {"rows_in_registers", 0}, {"head_slices", 1}};
  for (const auto& field : given) unread[field.key()] = field.value();
  TilingRule rule = {};
  for_each_field(rule, [&](const char* name, auto& field) {
    using Field = std::remove_reference_t<decltype(field)>;
    TORCH_CHECK_VALUE(unread.count(name), "a rule has no ", name);
    const double value = unread.at(name);
    TORCH_CHECK_VALUE(std::is_floating_point_v<Field> || value == std::floor(value), name, " is ", value);
    field = static_cast<Field>(std::clamp<double>(value, -1, kAny));
    unread.erase(name);
  });
  TORCH_CHECK_VALUE(unread.empty(), "a rule has the unknown field ", unread.begin()->first);
  return rule;
}

// It does not start the GPU, so it checks the rules against what every GPU of that vendor can do.
void use_profile(c10::Device device, std::string gpu, std::string file, std::vector<int64_t> decode_rows,
                 std::vector<std::string> kernels, std::vector<Fields> rules) {
  const Profile& common = device.is_cuda() ? nvidia_profile() : apple_profile();
  SavedProfile saved{.gpu = gpu, .file = file};
  TORCH_CHECK_VALUE(decode_rows.size() == saved.decode_rows.size(), "decode_rows has ", decode_rows.size(),
                    " entries, but it must have ", saved.decode_rows.size());
  for (size_t nth = 0; nth < decode_rows.size(); ++nth)
    saved.decode_rows[nth] = int(std::clamp<int64_t>(decode_rows[nth], 0, kAny));
  for (size_t nth = 0; nth < kernels.size(); ++nth) {
    const auto found = std::find_if(common.rules.begin(), common.rules.end(),
                                    [&](const auto& entry) { return name_of(entry.first) == kernels[nth]; });
    TORCH_CHECK_VALUE(found != common.rules.end(), "there is no kernel '", kernels[nth], "'");
    check_rule(found->first, saved.rules[found->first].emplace_back(rule_from(rules.at(nth))), common);
  }
  const std::lock_guard lock(saved_mutex);
  saved_profiles[device.type()] = std::move(saved);
}

// The built-in rules stay behind the saved ones, so every call still finds one. Rules that were measured without a
// newer lowering do not take calls away from it.
Profile merged(Profile profile, const SavedProfile& saved) {
  const auto is_newer = [](const TilingRule& rule) { return rule.uses_wgmma || rule.uses_tensors; };
  profile.decode_rows = saved.decode_rows;
  for (const auto& [kernel, own] : saved.rules) {
    std::vector<TilingRule>& rules = profile.rules[kernel];
    const bool knows_newer = std::any_of(own.begin(), own.end(), is_newer);
    rules.insert(knows_newer ? rules.begin() : std::find_if_not(rules.begin(), rules.end(), is_newer), own.begin(),
                 own.end());
  }
  return profile;
}

void forget_profile(c10::Device device) {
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
  if (!saved.by_card.count(device.index())) {
    const std::string own = identity_of(device);
    saved.by_card[device.index()] =
        own == saved.gpu ? std::make_shared<Profile>(merged(built_in(device), saved)) : nullptr;
    if (own != saved.gpu) {
      TORCH_WARN("torch_fm_attn uses its defaults and not ", saved.file, ": it was made for ", saved.gpu,
                 ", and this is ", own, ". Run `python -m torch_fm_attn tune` again, or delete the file.");
    }
  }
  return saved.by_card[device.index()];
}

TORCH_LIBRARY_FRAGMENT(fm_attn_internal, library) {
  library.def("gpu_identity(Device device) -> str", &identity_of);
  library.def("built_in_profile(Device device) -> str", &built_in_json);
  library.def(
      "use_profile(Device device, str gpu, str file, int[] decode_rows, str[] kernels, Dict(str, float)[] rules) -> ()",
      &use_profile);
  library.def("forget_profile(Device device) -> ()", &forget_profile);
}

}  // namespace fm
