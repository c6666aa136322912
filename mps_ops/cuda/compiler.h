// Compiles a variant's Metal source for an NVIDIA GPU, with NVRTC. It needs no GPU.
#pragma once

#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <random>
#include <sstream>

#include "cuda/shared_library.h"
#include "host/plan/variant.h"

namespace fm::cuda {

using Program = struct OpaqueProgram*;

struct Nvrtc {
  SharedLibrary library{"libnvrtc.so.13", "libnvrtc.so.12"};
  int (*version)(int*, int*) = library["nvrtcVersion"];
  int (*architecture_count)(int*) = library["nvrtcGetNumSupportedArchs"];
  int (*architectures)(int*) = library["nvrtcGetSupportedArchs"];
  const char* (*error_text)(int) = library["nvrtcGetErrorString"];
  int (*create)(Program*, const char*, const char*, int, const char* const*,
                const char* const*) = library["nvrtcCreateProgram"];
  int (*destroy)(Program*) = library["nvrtcDestroyProgram"];
  int (*compile)(Program, int, const char* const*) = library["nvrtcCompileProgram"];
  int (*log_size)(Program, size_t*) = library["nvrtcGetProgramLogSize"];
  int (*log)(Program, char*) = library["nvrtcGetProgramLog"];
  int (*cubin_size)(Program, size_t*) = library["nvrtcGetCUBINSize"];
  int (*cubin)(Program, char*) = library["nvrtcGetCUBIN"];
  int (*ptx_size)(Program, size_t*) = library["nvrtcGetPTXSize"];
  int (*ptx)(Program, char*) = library["nvrtcGetPTX"];
};

inline const Nvrtc& nvrtc() {
  static const Nvrtc api;
  return api;
}

inline void check_nvrtc(int status) { TORCH_CHECK(status == 0, "fm_attn: NVRTC failed: ", nvrtc().error_text(status)); }

inline std::pair<int, int> nvrtc_version() {
  std::pair<int, int> version;
  check_nvrtc(nvrtc().version(&version.first, &version.second));
  return version;
}

constexpr int kHopper = 90;  // no other architecture, earlier or later, has wgmma

// NVRTC's name for what to compile to. A GPU that it does not know gets PTX, which the driver compiles. That is for the
// newest x.0 below the GPU, since a minor version may be a side branch, as 10.1 was.
inline std::string target_for(int architecture) {
  int count = 0;
  check_nvrtc(nvrtc().architecture_count(&count));
  std::vector<int> supported(count);
  check_nvrtc(nvrtc().architectures(supported.data()));
  int older = 0;
  for (const int known : supported) {
    if (known == architecture) return c10::str("sm_", known);
    if (known < architecture && known % 10 == 0) older = std::max(older, known);
  }
  return c10::str("compute_", older);
}

// Inline assembly takes no arrays, so each width of wgmma needs its operands spelled out. See wgmma.h.
inline std::string wgmma_widths() {
  std::string widths, names, sums;
  for (int block = 0; block < 32; ++block) {
    const int next = 4 * (block + 1);
    names += c10::str(block ? "," : "", "%", next - 4, ",%", next - 3, ",%", next - 2, ",%", next - 1);
    sums += c10::str(", FM_SUMS(", block, ")");
    widths += c10::str(" WIDTH(", kBlock * (block + 1), ", \"", names, "\", ",
                       c10::Join(", ", std::array{next, next + 1, next + 2, next + 3, next + 4}), sums, ")");
  }
  return "#define FM_FOR_EACH_WIDTH(WIDTH)" + widths + "\n";
}

// Everything that decides the compiled code.
struct Job {
  std::string target;
  std::string source;
  std::vector<const char*> header_names = {"metal_stdlib", "nvidia_lowering", "nvidia_stream"};
  std::vector<const char*> headers = {embedded_source("device_stdlib.h"), embedded_source("device_lowering.h"),
                                      embedded_source("device_hopper_stream.h")};
  std::vector<std::string> options;

  Job(const Variant& variant, int architecture)
      : target(target_for(architecture)),
        source(c10::str("#define FM_REGISTERS ", variant.library.registers, "\n")),
        options{"--gpu-architecture=" + target, "--std=c++17", "--device-as-default-execution-space",
                "--generate-line-info",
                "--diag-suppress=1097",     // Metal's attributes are unknown here
                "--diag-suppress=128,177",  // each variant leaves some code and constants unused
                "--ptxas-options=--verbose"} {
    if (variant.library.lowering == Lowering::hopper) {
      TORCH_CHECK_VALUE(architecture == kHopper, "fm_attn: the hopper profile needs compute capability 9.0");
      options.front() += "a";
      source += wgmma_widths();
      headers[1] = embedded_source("device_hopper_lowering.h");
      if (variant.library.kernel != Kernel::prefill) headers[2] = embedded_source("device_hopper_pair_stream.h");
    }
    variant.constants.for_each(
        [&](auto name, int, int value) { source += c10::str("#define FM_VALUE_OF_", name, " ", value, "\n"); });
    source += source_of(variant.library) + embedded_source("device_entry.h");
    // From 12.9 on NVRTC has a cache of its own, and gives no report on registers for what it finds there.
    if (nvrtc_version() >= std::pair(12, 9)) options.push_back("--no-cache");
  }

  std::string digest() const {
    const auto [major, minor] = nvrtc_version();
    return c10::sha1(c10::str(major, ".", minor, c10::Join(" ", options), c10::Join("", headers), source)).str();
  }
};

struct Compiled {
  std::string image;  // a cubin, or PTX
  std::string log;
};

inline std::string read(Program program, int (*size_of)(Program, size_t*), int (*copy)(Program, char*)) {
  size_t size = 0;
  check_nvrtc(size_of(program, &size));
  std::string bytes(size, '\0');
  check_nvrtc(copy(program, bytes.data()));
  return bytes;
}

inline Compiled compile(const Job& job, const Variant& variant) {
  Program program = nullptr;
  check_nvrtc(nvrtc().create(&program, job.source.c_str(), name_of(variant.library.kernel), int(job.headers.size()),
                             job.headers.data(), job.header_names.data()));
  const auto cleanup = c10::make_scope_exit([&] { nvrtc().destroy(&program); });
  std::vector<const char*> options;
  for (const std::string& option : job.options) options.push_back(option.c_str());
  const int status = nvrtc().compile(program, int(options.size()), options.data());
  const std::string log = read(program, nvrtc().log_size, nvrtc().log).c_str();
  TORCH_CHECK(status == 0, "fm_attn: NVRTC could not build ", describe(variant), ":\n", log);
  if (job.target.starts_with("compute_")) return {read(program, nvrtc().ptx_size, nvrtc().ptx), log};
  return {read(program, nvrtc().cubin_size, nvrtc().cubin), log};
}

// Python sets it on import. Without it nothing is kept.
inline std::filesystem::path cache_directory;

// An entry starts with its content's digest, since the driver trusts the bytes that it is given.
inline std::string seal(const std::string& image) { return c10::sha1(image).str() + image; }

inline std::optional<std::string> load(const Job& job) {
  if (cache_directory.empty()) return std::nullopt;
  std::ostringstream entry;
  entry << std::ifstream(cache_directory / job.digest(), std::ios::binary).rdbuf();
  const std::string image = entry.str().erase(0, seal("").size());
  return !image.empty() && seal(image) == entry.str() ? std::optional(image) : std::nullopt;
}

// The rename keeps readers from seeing half an entry. The draft's name is random, because threads share a process id,
// and so may containers that share the folder.
inline void store(const Job& job, const std::string& image) {
  if (cache_directory.empty()) return;
  const std::filesystem::path path = cache_directory / job.digest();
  std::random_device random;
  const std::filesystem::path draft = c10::str(path.string(), ".", random(), ".", random());
  try {
    std::filesystem::create_directories(cache_directory);
    std::ofstream file(draft, std::ios::binary);
    file << seal(image);
    file.close();
    if (!file) throw std::system_error(errno, std::generic_category());
    std::filesystem::rename(draft, path);
  } catch (const std::system_error& error) {
    std::error_code ignored;
    std::filesystem::remove(draft, ignored);
    TORCH_WARN_ONCE("fm_attn: compiled kernels cannot be kept in ", cache_directory, " (", error.code().message(),
                    "), so each process compiles them again. Set FM_ATTN_CACHE to a writable folder with free space.");
  }
}

// Fills the cache ahead of use, and gives the compiler's report. `words` is a variant as `explain` gives it.
inline std::string compile_and_report(std::vector<int64_t> words, int64_t architecture) {
  const Variant variant = variant_from(words);
  const Job job(variant, int(architecture));
  const Compiled compiled = compile(job, variant);
  store(job, compiled.image);
  return compiled.log;
}

// What the driver loads, from the disk cache if it is there. `architecture` is 90 for compute capability 9.0.
inline std::string image_for(const Variant& variant, int architecture) {
  const Job job(variant, architecture);
  if (auto cached = load(job)) return *cached;
  const std::string image = compile(job, variant).image;
  store(job, image);
  return image;
}

}  // namespace fm::cuda
