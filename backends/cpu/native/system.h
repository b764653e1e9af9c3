// The executor's calls to the operating system, for Linux. probe.h asks it for Arm's features.
#pragma once

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <ctime>
#include <new>
#include <stdexcept>
#include <string>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace ferrule::os {

inline int64_t process_id() { return getpid(); }

// Good to a few milliseconds. Unlike the steady clock, it does not stall the pipeline.
inline std::chrono::nanoseconds coarse_now() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
}

// Zeros whose pages cost nothing until they are touched.
inline uint8_t* map(size_t bytes) {
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  return static_cast<uint8_t*>(pages);
}

// Tells the address sanitizer, which knows nothing of mappings, how much of one is in use.
inline void guard([[maybe_unused]] uint8_t* pages, [[maybe_unused]] size_t used,
                  [[maybe_unused]] size_t bytes) {
#ifdef __SANITIZE_ADDRESS__
  ASAN_UNPOISON_MEMORY_REGION(pages, used);
  ASAN_POISON_MEMORY_REGION(pages + used, bytes - used);
#endif
}

inline void unmap(uint8_t* pages, size_t bytes) {
  guard(pages, bytes, bytes);
  if (pages) munmap(pages, bytes);
}

// The library stays loaded for good.
inline void* symbol(const std::string& library, const char* name) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* found = handle ? dlsym(handle, name) : nullptr;
  if (!found) throw std::runtime_error(dlerror());
  return found;
}

}  // namespace ferrule::os
