// What a kernel's library needs of the stand-in driver, which runs each thread as a fiber.
// The shim includes no system header: they are slow to compile, and take names such as `sync`.
#pragma once

namespace emulation {

constexpr unsigned WARP = 32;
// A NaN as a float and as either half, and far out of range as an index.
constexpr unsigned GARBAGE = 0x7ffd7ffb;

// The codes that a driver gives for a kernel that went wrong.
enum class Fault { ILLEGAL_ADDRESS = 700, MISALIGNED_ADDRESS = 716, LAUNCH_FAILED = 719 };

struct Index {
  unsigned x, y, z;
};

struct Position {
  Index thread, block, block_size, grid_size;
  unsigned long block_serial;  // No two blocks of any launches have the same.
};
extern Position position;

// An instruction that a warp executes together. `execute` gets every lane's operands, or null for
// a lane that has exited.
struct Collective {
  const char* name;
  bool needs_every_lane;
  void (*execute)(void* const* operands);
};

// A kernel as its library exports it. `sizes` has a digit for each parameter.
struct Entry {
  void (*call)(const unsigned long* arguments);
  const char* sizes;
};

bool meet_block(int line, bool vote);
void meet_warp(int line, const Collective& collective, void* operands);

// Fills a variable with garbage, and counts it as this block's shared memory.
void share(void* start, unsigned long nbytes);
bool is_shared(const void* start, unsigned long nbytes);

[[noreturn]] void fail(Fault fault, const char* format, ...) __attribute__((format(printf, 2, 3)));

}  // namespace emulation
