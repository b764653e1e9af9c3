// Modules and launches. The PTX says which kernels there are, with their parameters and bounds.
// What runs is the host build of the same source, which is found by name.

#include <dlfcn.h>

#include <cstdio>
#include <string_view>

#include "driver.h"

namespace emulation {
namespace {

// The linker's output is the PTX after this and the GPU's compute capability.
constexpr std::string_view CUBIN = "cubin for sm_";

std::vector<std::string> libraries;

struct Signature {
  std::string sizes;  // As in `Entry`.
  unsigned most_threads = MOST_THREADS;
};

struct Module : Object {
  static constexpr const char* KIND = "module";
  Module() : Object(KIND) {}

  std::map<std::string, Signature> kernels;
  std::map<std::string, Handle> functions;
};

struct Function : Object {
  static constexpr const char* KIND = "function";
  Function(std::string name, Signature signature)
      : Object(KIND), name(name), signature(signature) {}

  std::string name;
  Signature signature;
  const Entry* entry = nullptr;
};

struct Linker : Object {
  static constexpr const char* KIND = "linker";
  Linker() : Object(KIND) {}

  std::string cubin = std::string(CUBIN) + std::to_string(settings.capability) + "\n";
};

// What follows the first `marker`, or null.
const char* after(std::string_view text, std::string_view marker) {
  size_t at = text.find(marker);
  return at == text.npos ? nullptr : text.data() + at + marker.size();
}

void check_ptx(std::string_view ptx) {
  const char *version = after(ptx, ".version "), *target = after(ptx, ".target sm_");
  if (!version || !target) throw INVALID_IMAGE;
  // PTX 8.4 came with CUDA 12.4, and the two have been counted together since 11.0.
  char* dot;
  long major = strtol(version, &dot, 10), minor = atoi(dot + 1);
  if ((major + 4) * 1000 + minor * 10 > settings.version) throw UNSUPPORTED_PTX_VERSION;
  if (atoi(target) > settings.capability) throw NO_BINARY_FOR_GPU;
}

std::map<std::string, Signature> read_entries(std::string_view ptx) {
  std::map<std::string, Signature> kernels;
  while (const char* start = after(ptx, ".entry ")) {
    ptx.remove_prefix(start - ptx.data());
    std::string_view head = ptx.substr(0, ptx.find('{'));
    Signature& signature = kernels[std::string(head.substr(0, head.find('(')))];
    if (const char* bound = after(head, ".maxntid ")) signature.most_threads = atoi(bound);
    while (const char* type = after(head, ".param .")) {
      signature.sizes += char('0' + atoi(type + 1) / 8);
      head.remove_prefix(type - head.data());
    }
  }
  return kernels;
}

const Entry& host_build(Function& function) {
  std::string symbol = "entry_" + function.name;
  for (auto path = libraries.rbegin(); !function.entry && path != libraries.rend(); ++path) {
    void* library = dlopen(path->c_str(), RTLD_NOW);
    if (!library) refuse(NOT_FOUND, "%s", dlerror());
    function.entry = (const Entry*)dlsym(library, symbol.c_str());
  }
  if (!function.entry || function.entry->sizes != function.signature.sizes) {
    refuse(NOT_FOUND, "no source has %s with the PTX's parameters. Is the PTX out of date?",
           function.name.c_str());
  }
  return *function.entry;
}

void run(Function& function, std::vector<unsigned long> arguments, unsigned blocks,
         unsigned threads) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (function.signature.sizes[i] != '8' || !arguments[i]) continue;
    char* reached = reach(function.device, arguments[i]);
    if (!reached) {
      refuse(Result(Fault::ILLEGAL_ADDRESS), "argument %zu of %s, %#lx, is not this GPU's memory",
             i, function.name.c_str(), arguments[i]);
    }
    arguments[i] = Address(reached);
  }
  run_grid(host_build(function), function.name, arguments.data(), blocks, threads);
}

}  // namespace

// The last one added is searched first, and an empty path forgets them all.
void add_library(const std::string& path) {
  path.empty() ? libraries.clear() : libraries.push_back(path);
}

Work prepare_launch(const KernelParameters& given) {
  auto function = find<Function>(given.function);
  const char* name = function->name.c_str();
  if (function->device != current_device()) refuse(INVALID_HANDLE, "%s is another GPU's", name);
  if (given.grid[1] != 1 || given.grid[2] != 1 || given.block[1] != 1 || given.block[2] != 1 ||
      given.shared_bytes || given.extra) {
    refuse(NOT_SUPPORTED, "only one dimension, static shared memory and kernelParams are emulated");
  }
  unsigned blocks = given.grid[0], threads = given.block[0];
  if (!blocks || blocks > INT32_MAX || !threads || threads > function->signature.most_threads) {
    refuse(INVALID_VALUE, "%s cannot have %u blocks of %u threads", name, blocks, threads);
  }
  std::vector<unsigned long> arguments(function->signature.sizes.size());
  if (!arguments.empty() && !given.arguments) refuse(INVALID_VALUE, "%s needs arguments", name);
  for (size_t i = 0; i < arguments.size(); ++i) {
    memcpy(&arguments[i], given.arguments[i], function->signature.sizes[i] - '0');
  }
  return [=, handle = given.function] {
    if (!settings.idle) run(*find<Function>(handle), arguments, blocks, threads);
  };
}

CALL(cuLinkCreate, unsigned, int*, void**, Handle* linker) {
  *linker = add(std::make_shared<Linker>());
}

CALL(cuLinkAddData, Handle linker, int type, const char* data, size_t nbytes, const char*, unsigned,
     int*, void**) {
  constexpr int INPUT_PTX = 1;
  if (type != INPUT_PTX) refuse(NOT_SUPPORTED, "only PTX is linked");
  if (!memchr(data, 0, nbytes)) refuse(INVALID_VALUE, "PTX must end with a zero byte");
  check_ptx(data);
  find<Linker>(linker)->cubin += data;
}

CALL(cuLinkComplete, Handle linker, const void** cubin, size_t* nbytes) {
  const std::string& text = find<Linker>(linker)->cubin;
  *cubin = text.c_str();
  *nbytes = text.size() + 1;
}

CALL(cuLinkDestroy, Handle linker) {
  std::string& cubin = find<Linker>(linker)->cubin;
  fill_with_garbage(cubin.data(), cubin.size());
  destroy<Linker>(linker);
}

CALL(cuModuleLoadData, Handle* handle, const char* data) {
  auto module = std::make_shared<Module>();
  std::string_view image = data;
  if (image.starts_with(CUBIN)) {
    int made_for = atoi(data + CUBIN.size());
    bool fits = made_for / 10 == settings.capability / 10 && made_for <= settings.capability;
    if (!fits) throw NO_BINARY_FOR_GPU;
  }
  check_ptx(image);
  module->kernels = read_entries(image);
  *handle = add(module);
}

CALL(cuModuleGetFunction, Handle* function, Handle handle, const char* name) {
  auto module = find<Module>(handle);
  if (!module->kernels.contains(name)) throw NOT_FOUND;
  Handle& known = module->functions[name];
  if (!known) known = add(std::make_shared<Function>(name, module->kernels[name]));
  *function = known;
}

CALL(cuModuleUnload, Handle module) {
  finish_device(current_device());
  for (auto& [name, function] : find<Module>(module)->functions) destroy<Function>(function);
  destroy<Module>(module);
}

CALL(cuLaunchKernel, Handle function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
     unsigned by, unsigned bz, unsigned shared, Handle stream, void** arguments, void** extra) {
  enqueue(stream, prepare_launch({function, {gx, gy, gz}, {bx, by, bz}, shared, arguments, extra}));
}

}  // namespace emulation
