#include "kernel.h"

extern "C" __attribute__((visibility("default"))) ferrule::Kernel ferrule_kernel(const char* name) {
  for (auto* entry = ferrule::Registration::first; entry; entry = entry->next)
    if (std::strcmp(entry->name, name) == 0) return entry->kernel;
  return nullptr;
}
