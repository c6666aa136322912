#pragma once

#include <cstdio>
#include <sstream>
#include <stdexcept>

namespace simulator {

// Reports something that on a Mac would crash, hang or silently compute nonsense. The report is also printed, so
// that it survives code that swallows the exception and frames that cannot pass one on.
template <typename... Parts>
[[noreturn]] void fault(const char* name, const Parts&... parts) {
  std::ostringstream report;
  report << "simulated Metal fault [" << name << "]: ";
  (report << ... << parts);
  std::fprintf(stderr, "%s\n", report.str().c_str());
  throw std::runtime_error(report.str());
}

}  // namespace simulator
