// Runs the kernel compiler in a child process and loads its product. Calling back into this process's Python instead
// would need the GIL, under locks that the extension holds.
#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <sstream>
#include <system_error>

#include "frameworks/metal.h"

namespace simulator {
namespace {

std::vector<std::string> compiler_command;

using SourceFilter = const char* (*)(const char* source);
SourceFilter source_filter;

void check_system_call(int error, const char* what) {
  if (error != 0) {
    throw std::system_error(error, std::generic_category(), what);
  }
}

// Unlike a pipe, it never fills up and so needs no one to read it meanwhile.
class MemoryFile {
 public:
  MemoryFile() : descriptor_(memfd_create("metal", MFD_CLOEXEC)) {
    check_system_call(descriptor_ < 0 ? errno : 0, "memfd_create");
  }
  MemoryFile(const MemoryFile&) = delete;
  ~MemoryFile() { close(descriptor_); }

  int descriptor() const { return descriptor_; }
  void write(const std::string& text) const { std::ofstream(path()) << text; }
  std::string read() const { return (std::ostringstream() << std::ifstream(path()).rdbuf()).str(); }

 private:
  std::string path() const { return "/proc/self/fd/" + std::to_string(descriptor_); }

  int descriptor_;
};

// With the arguments of `main` in compiler/__init__.py.
std::vector<std::string> command_for(MTLLanguageVersion language) {
  std::vector<std::string> command = compiler_command;
  command.push_back(language == kMetal4 ? "400" : "310");
  if (language == kMetal4 && has_broken_tensor_header()) {
    command.push_back("SIMULATOR_BROKEN_TENSOR_HEADER");
  }
  if (language == kMetal4 && macos_version() < Version{26, 2}) {
    command.push_back("SIMULATOR_NO_COOPERATIVE_INPUTS");
  }
  return command;
}

bool run_compiler(std::vector<std::string> command, const MemoryFile& input, const MemoryFile& output,
                  const MemoryFile& errors) {
  std::vector<char*> arguments;
  for (std::string& argument : command) {
    arguments.push_back(argument.data());
  }
  arguments.push_back(nullptr);

  posix_spawn_file_actions_t redirections;
  posix_spawn_file_actions_init(&redirections);
  posix_spawn_file_actions_adddup2(&redirections, input.descriptor(), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&redirections, output.descriptor(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&redirections, errors.descriptor(), STDERR_FILENO);
  pid_t child;
  const int error = posix_spawn(&child, arguments.front(), &redirections, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&redirections);
  check_system_call(error, "starting the simulator's Metal compiler");

  int status;
  while (waitpid(child, &status, 0) < 0) {
    check_system_call(errno == EINTR ? 0 : errno, "waiting for the simulator's Metal compiler");
  }
  return status == 0;
}

}  // namespace

extern "C" void simulator_set_compiler(const char* const* command, size_t length) {
  compiler_command.assign(command, command + length);
}

// For planting.py, whose callers have one thread and so can wait for the GIL.
extern "C" void simulator_set_source_filter(SourceFilter filter) { source_filter = filter; }

const Kernel* compile(const std::string& source, MTLLanguageVersion language, std::string& errors) {
  if (language == kMetal4 && macos_version().major < 26) {
    errors = "error: Metal 4.0 needs macOS 26, and this is macOS " + macos_version().text();
    return nullptr;
  }
  const MemoryFile input, library_path, messages;
  input.write(source_filter ? source_filter(source.c_str()) : source);
  if (!run_compiler(command_for(language), input, library_path, messages)) {
    errors = messages.read();
    return nullptr;
  }
  void* library = dlopen(library_path.read().c_str(), RTLD_NOW | RTLD_LOCAL);
  void* kernel = library ? dlsym(library, "simulator_kernel") : nullptr;
  if (!kernel) {
    throw std::runtime_error(dlerror());
  }
  return static_cast<const Kernel*>(kernel);
}

}  // namespace simulator
