// What instrument.py calls from a kernel's code. `place` is the source line of the checked instruction.
#pragma once

#define SIMULATOR_CHECK extern "C" __attribute__((used, always_inline, no_sanitize("undefined"))) void

SIMULATOR_CHECK simulator_report(const char* name, const char* deed, const char* place) {
  simulator::machine->report(name, deed, place);
  __builtin_unreachable();
}

SIMULATOR_CHECK simulator_check_read(const void* address, ulong bytes, ulong alignment, const char* place) {
  simulator::machine->check_access(address, bytes, alignment, false, place);
}

SIMULATOR_CHECK simulator_check_write(const void* address, ulong bytes, ulong alignment, const char* place) {
  simulator::machine->check_access(address, bytes, alignment, true, place);
}

// For a thread's own variable. It looks only at the offset, so the optimizer can drop it when an index is in range.
SIMULATOR_CHECK simulator_check_local(const char* address, ulong bytes, ulong alignment, const char* variable,
                                      ulong variable_bytes, const char* place) {
  const ulong offset = address - variable;
  if (bytes > variable_bytes || offset > variable_bytes - bytes) {
    simulator_report("out of bounds", "accesses thread memory outside its variable", place);
  }
  if (offset % alignment != 0) {
    simulator_report("misaligned access", "accesses thread memory at an offset that its type does not allow", place);
  }
}

SIMULATOR_CHECK simulator_check_remainder_i64(long left, long right, const char* place) {
  if (left < 0 || right < 0) {
    simulator_report("undefined arithmetic", "takes % of a negative operand", place);
  }
}

SIMULATOR_CHECK simulator_check_remainder_i32(int left, int right, const char* place) {
  simulator_check_remainder_i64(left, right, place);
}

#undef SIMULATOR_CHECK
