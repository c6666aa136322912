#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>

#include "frameworks/gpu.h"
#include "runner/fault.h"
#include "runner/kernel_abi.h"

namespace simulator {
namespace {

unsigned number_in(const char* variable, unsigned otherwise) {
  const char* text = std::getenv(variable);
  return text ? std::stoi(text) : otherwise;
}

std::string text_in(const char* variable) {
  const char* text = std::getenv(variable);
  return text ? text : "";
}

bool is_m5() { return chip().apple_family == 10; }

}  // namespace

Chip chip() {
  static const std::map<std::string, Chip> chips = {
      {"", {"Simulated Apple GPU", 7}},    {"M1", {"Apple M1 (simulated)", 7}}, {"M2", {"Apple M2 (simulated)", 8}},
      {"M3", {"Apple M3 (simulated)", 9}}, {"M4", {"Apple M4 (simulated)", 9}}, {"M5", {"Apple M5 (simulated)", 10}},
  };
  const std::string name = text_in("FM_ATTN_SIMULATED_CHIP");
  if (!chips.contains(name)) {
    fault("bad setting", "FM_ATTN_SIMULATED_CHIP must be one of M1 to M5, not ", name);
  }
  return chips.at(name);
}

std::string Version::text() const {
  return std::to_string(major) + "." + std::to_string(minor) + (patch ? "." + std::to_string(patch) : "");
}

Version macos_version() {
  const std::string text = text_in("FM_ATTN_SIMULATED_MACOS");
  if (text.empty()) {
    return is_m5() ? Version{26, 2} : Version{15};
  }
  Version version = {};
  if (std::sscanf(text.c_str(), "%u.%u.%u", &version.major, &version.minor, &version.patch) < 1) {
    fault("bad setting", "FM_ATTN_SIMULATED_MACOS must be a version such as 26.2, not ", text);
  }
  return version;
}

unsigned pipeline_thread_limit() { return number_in("FM_ATTN_SIMULATED_MAX_THREADS", 1024); }

unsigned reported_simd_width() { return number_in("FM_ATTN_SIMULATED_SIMD_WIDTH", kSimdWidth); }

bool has_other_matrix_layout() { return text_in("FM_ATTN_SIMULATED_MATRIX_LAYOUT") == "other"; }

bool has_m5_tensor_layout() { return is_m5() && text_in("FM_ATTN_SIMULATED_TENSOR_LAYOUT") != "M1"; }

bool has_broken_tensor_header() { return text_in("FM_ATTN_SIMULATED_TENSOR_HEADER") == "broken"; }

}  // namespace simulator
