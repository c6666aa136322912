#include "cpu/cpu.h"

namespace fm::cpu {

void differentiate(const BackwardCall&, const Gradients&) { TORCH_CHECK_NOT_IMPLEMENTED(false, "no CPU backward"); }

}  // namespace fm::cpu
