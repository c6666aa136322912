#include <cstdlib>
#include <string>

#include "frameworks/gpu.h"
#include "runner/kernel_abi.h"

namespace simulator {
namespace {

unsigned number_in(const char* variable, unsigned otherwise) {
  const char* text = std::getenv(variable);
  return text ? std::stoi(text) : otherwise;
}

}  // namespace

unsigned macos_version() { return number_in("FM_ATTN_SIMULATED_MACOS", 15); }

unsigned pipeline_thread_limit() { return number_in("FM_ATTN_SIMULATED_MAX_THREADS", 1024); }

unsigned reported_simd_width() { return number_in("FM_ATTN_SIMULATED_SIMD_WIDTH", kSimdWidth); }

bool has_other_matrix_layout() {
  const char* layout = std::getenv("FM_ATTN_SIMULATED_MATRIX_LAYOUT");
  return layout && layout == std::string("other");
}

}  // namespace simulator
