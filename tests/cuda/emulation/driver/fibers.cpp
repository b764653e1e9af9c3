// Runs a launch. Blocks go one at a time, and each thread is a fiber. A warp runs as far as it can,
// to the next barrier, before another starts, so a missing barrier shows in one order or the other.

#include <sys/mman.h>

#include <algorithm>
#include <csetjmp>
#include <csignal>
#include <cstdarg>
#include <cstdio>

#include "driver.h"

namespace emulation {

Position position;

namespace {

// The odd lines keep the tops of the stacks out of each other's cache sets.
constexpr size_t STACK_BYTES = 128 * 1024 + 5 * 64;
// A kernel's integer division does not trap on a GPU, but its result is then unspecified.
constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE};

struct Registers {
  void *stack, *frame, *resume;
};

enum class State { NEW, READY, AT_COLLECTIVE, AT_BARRIER, EXITED };

struct Thread {
  Registers registers;
  State state;
  int line;
  const Collective* collective;
  void* operands;
};

Thread threads[MOST_THREADS];
Thread* running;
Registers scheduler;
char* stacks;
unsigned stacks_in_use;
bool votes, verdict;
std::vector<std::pair<const char*, const char*>> shared;

const Entry* entry;
const unsigned long* arguments;
sigjmp_buf escape;
Fault fault;
char cause[512];

// Every register is declared lost, so the compiler saves the live ones. A jump, unlike a return,
// leaves the processor's prediction of returns in step.
inline __attribute__((always_inline)) void switch_to(Registers* from, Registers* to) {
  asm volatile(
      "lea 1f(%%rip), %%rax; mov %%rsp, (%0); mov %%rbp, 8(%0); mov %%rax, 16(%0);"
      "mov (%1), %%rsp; mov 8(%1), %%rbp; jmp *16(%1); 1:"
      : "+D"(from), "+S"(to)
      :
      : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0",
        "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11",
        "xmm12", "xmm13", "xmm14", "xmm15", "cc", "memory");
}

[[noreturn]] void start_thread() {
  entry->call(arguments);
  running->state = State::EXITED;
  switch_to(&running->registers, &scheduler);
  __builtin_unreachable();
}

inline __attribute__((always_inline)) void resume(unsigned index) {
  Thread& thread = threads[index];
  bool is_new = thread.state == State::NEW;
  if (is_new) {
    // A function expects a return address to have been pushed on a 16-byte boundary.
    thread.registers = {stacks + ++stacks_in_use * STACK_BYTES - 8, nullptr, (void*)start_thread};
  }
  running = &thread;
  position.thread.x = index;
  switch_to(&scheduler, &thread.registers);
  // So a kernel that never waits runs all its threads on one warm stack.
  if (is_new && thread.state == State::EXITED) --stacks_in_use;
}

unsigned in_order(unsigned i, unsigned count) { return settings.descending ? count - 1 - i : i; }

const char* waits_at(const Thread& thread) {
  return thread.state == State::AT_BARRIER ? "a barrier" : thread.collective->name;
}

void require_together(const Thread& one, const Thread& other) {
  if (one.state == other.state && one.line == other.line && one.collective == other.collective) {
    return;
  }
  position.thread.x = &one - threads;
  fail(Fault::LAUNCH_FAILED, "it waits at %s on line %d, but thread %td at %s on line %d",
       waits_at(one), one.line, &other - threads, waits_at(other), other.line);
}

// Returns when every lane has exited or is at a barrier.
void run_warp(unsigned first, unsigned lanes) {
  for (;;) {
    const Thread* waiting = nullptr;
    for (unsigned i = 0; i < lanes; ++i) {
      unsigned index = first + in_order(i, lanes);
      if (threads[index].state != State::EXITED) resume(index);
      if (threads[index].state == State::AT_COLLECTIVE) waiting = &threads[index];
    }
    if (!waiting) return;
    void* operands[WARP] = {};
    unsigned live = 0;
    for (unsigned lane = 0; lane < lanes; ++lane) {
      if (threads[first + lane].state == State::EXITED) continue;
      require_together(*waiting, threads[first + lane]);
      operands[lane] = threads[first + lane].operands;
      ++live;
    }
    if (live < WARP && waiting->collective->needs_every_lane) {
      fail(Fault::LAUNCH_FAILED, "only %u lanes reach %s on line %d", live, waits_at(*waiting),
           waiting->line);
    }
    waiting->collective->execute(operands);
  }
}

void run_block(unsigned size) {
  unsigned warps = (size + WARP - 1) / WARP;
  ++position.block_serial;
  shared.clear();
  stacks_in_use = 0;
  for (unsigned i = 0; i < size; ++i) threads[i].state = State::NEW;
  for (;;) {
    votes = false;
    for (unsigned i = 0; i < warps; ++i) {
      unsigned first = in_order(i, warps) * WARP;
      run_warp(first, std::min(WARP, size - first));
    }
    const Thread* waiting = nullptr;
    for (unsigned i = 0; stacks_in_use && i < size; ++i) {
      if (threads[i].state == State::EXITED) continue;
      if (!waiting) waiting = &threads[i];
      require_together(*waiting, threads[i]);
    }
    if (!waiting) return;
    verdict = votes;
  }
}

thread_local bool in_kernel;
struct sigaction host_actions[NSIG];

void on_signal(int number, siginfo_t* info, void*) {
  if (!in_kernel) {  // Another of the host's threads: it faults again, under its own handler.
    sigaction(number, &host_actions[number], nullptr);
    return;
  }
  if (number == SIGFPE) fail(Fault::LAUNCH_FAILED, "an integer was divided by zero");
  fail(Fault::ILLEGAL_ADDRESS, "it touched %s", describe_address(info->si_addr).c_str());
}

}  // namespace

bool meet_block(int line, bool vote) {
  Thread& thread = *running;
  thread.state = State::AT_BARRIER;
  thread.line = line;
  thread.collective = nullptr;
  votes |= vote;
  switch_to(&thread.registers, &scheduler);
  return verdict;
}

void meet_warp(int line, const Collective& collective, void* operands) {
  Thread& thread = *running;
  thread.state = State::AT_COLLECTIVE;
  thread.line = line;
  thread.collective = &collective;
  thread.operands = operands;
  switch_to(&thread.registers, &scheduler);
}

void share(void* start, unsigned long nbytes) {
  fill_with_garbage(start, nbytes);
  shared.emplace_back((char*)start, (char*)start + nbytes);
}

bool is_shared(const void* start, unsigned long nbytes) {
  return std::ranges::any_of(shared, [&](auto range) {
    return range.first <= start && (const char*)start + nbytes <= range.second;
  });
}

void fail(Fault kind, const char* format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(cause, sizeof cause, format, values);
  va_end(values);
  fault = kind;
  siglongjmp(escape, 1);
}

void run_grid(const Entry& kernel, const std::string& name, const unsigned long* values,
              unsigned blocks, unsigned size) {
  if (!stacks) {
    stacks = (char*)mmap(nullptr, MOST_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  }
  entry = &kernel;
  arguments = values;
  position.block_size = {size, 1, 1};
  position.grid_size = {blocks, 1, 1};
  struct sigaction action = {};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_NODEFER;
  for (int number : SIGNALS) sigaction(number, &action, &host_actions[number]);
  in_kernel = true;
  cause[0] = 0;
  if (!sigsetjmp(escape, 0)) {
    for (unsigned i = 0; i < blocks; ++i) {
      position.block.x = in_order(i, blocks);
      run_block(size);
    }
  }
  in_kernel = false;
  for (int number : SIGNALS) sigaction(number, &host_actions[number], nullptr);
  if (cause[0]) {
    refuse(Result(fault), "%s, block %u, thread %u: %s", name.c_str(), position.block.x,
           position.thread.x, cause);
  }
}

}  // namespace emulation

// The sanitizers call these, in place of their own library, which would end the process.
struct SourceLocation {
  const char* file;
  unsigned line, column;
};

#define SANITIZER(check, kind, what)                                                  \
  extern "C" void __ubsan_handle_##check##_abort(const SourceLocation* at) {          \
    emulation::fail(emulation::Fault::kind, "%s at %s:%u", what, at->file, at->line); \
  }
SANITIZER(type_mismatch_v1, MISALIGNED_ADDRESS, "a misaligned access")
SANITIZER(out_of_bounds, ILLEGAL_ADDRESS, "an index outside its array")
// A GPU clamps the count of a shift, and x86 wraps it.
SANITIZER(shift_out_of_bounds, LAUNCH_FAILED, "a shift by a whole word or more")
