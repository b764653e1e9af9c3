#include "pool.h"

#include <algorithm>
#include <bit>
#include <stdexcept>

#include "system.h"

namespace ferrule {
namespace {

using namespace std::chrono_literals;

// Waking a sleeping thread costs tens of microseconds, so workers stay up across the pause between
// two decode steps. Past the first spins they yield, which leaves the core to anyone who needs it.
constexpr int kSpins = 2000;
constexpr auto kStayAwake = 2ms;
constexpr auto kPollEvery = 100ms;
constexpr uint32_t kMostClaimed = 8;

void relax(int spins) {
  if (spins >= kSpins) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

Pool::Pool(int threads, std::function<bool()> interrupted)
    : count_(threads),
      owner_(os::process_id()),
      interrupted_(std::move(interrupted)),
      crew_(std::make_unique<Crew>()),
      shares_(threads),
      next_poll_(os::coarse_now() + kPollEvery) {
  try {
    for (int worker = 1; worker < threads; ++worker)
      crew_->threads.emplace_back(&Pool::serve, this, worker);
  } catch (...) {
    close();
    throw;
  }
}

void Pool::close() {
  if (crew_ && os::process_id() != owner_) {
    // A forked child has none of the threads, and the mutex may be held for good.
    static_cast<void>(crew_.release());
  } else if (crew_) {
    closing_ = true;
    announce();
    for (auto& thread : crew_->threads) thread.join();
    crew_.reset();
  }
  os::unmap(scratch_, scratch_bytes_);
  scratch_ = nullptr;
  scratch_bytes_ = 0;
}

uint8_t* Pool::scratch(size_t bytes) {
  if (bytes > scratch_bytes_) {
    const size_t room = std::bit_ceil(bytes);
    uint8_t* grown = os::map(room);
    os::unmap(scratch_, scratch_bytes_);
    scratch_ = grown;
    scratch_bytes_ = room;
  }
  os::guard(scratch_, bytes, scratch_bytes_);
  return scratch_;
}

void Pool::run(int64_t tasks, Task task, const void* context) {
  if (tasks == 1) {
    task(context, 0, 0);
    poll();
  } else {
    distribute(tasks, task, context);
  }
  if (cancelled_.load(std::memory_order_relaxed)) {
    cancelled_ = false;
    throw Interrupted();
  }
}

void Pool::distribute(int64_t tasks, Task task, const void* context) {
  task_ = task;
  context_ = context;
  unfinished_.store(tasks, std::memory_order_relaxed);
  for (int worker = 0; worker < count_; ++worker) {
    uint32_t first = (tasks * worker + count_ - 1) / count_;
    uint32_t end = (tasks * (worker + 1) + count_ - 1) / count_;
    shares_[worker].left.store({first, end}, std::memory_order_release);
  }
  announce();
  work(0);
  for (int spins = 0; unfinished_.load(std::memory_order_acquire); spins += spins < kSpins)
    relax(spins);
}

void Pool::announce() {
  ++epoch_;
  if (sleepers_ && crew_) {
    std::lock_guard lock(crew_->mutex);
    crew_->wake.notify_all();
  }
}

void Pool::serve(int worker) {
  for (uint32_t seen = epoch_; !closing_; seen = epoch_) {
    work(worker);
    await_job(seen);
  }
}

void Pool::await_job(uint32_t seen) {
  auto announced = [&] { return epoch_ != seen; };
  for (int spins = 0; spins < kSpins; ++spins) {
    if (announced()) return;
    relax(spins);
  }
  for (auto until = Clock::now() + kStayAwake; Clock::now() < until; relax(kSpins))
    if (announced()) return;
  std::unique_lock lock(crew_->mutex);
  ++sleepers_;
  crew_->wake.wait(lock, announced);
  --sleepers_;
}

// The job's fields are read only while a claimed task is unfinished, which keeps the job alive.
void Pool::work(int worker) {
  int64_t finished = 0;
  for (int turn = 0; turn < count_; ++turn) {
    for (Tasks claimed; claim((worker + turn) % count_, turn == 0, claimed);) {
      for (int64_t task = claimed.next; task < claimed.end; ++task, ++finished) {
        if (cancelled_.load(std::memory_order_relaxed)) continue;
        task_(context_, task, worker);
        if (worker == 0) poll();
      }
    }
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

// A claim waits for all of a thread's reads and writes, which stalls its stream of weights. So it
// takes several tasks while many are left.
bool Pool::claim(int share, bool own, Tasks& claimed) {
  auto& left = shares_[share].left;
  for (Tasks seen = left.load(std::memory_order_relaxed); seen.next < seen.end;) {
    uint32_t count = std::clamp<uint32_t>((seen.end - seen.next) / 2, 1, kMostClaimed);
    uint32_t cut = own ? seen.next + count : seen.end - count;
    Tasks front{seen.next, cut}, back{cut, seen.end};
    claimed = own ? front : back;
    if (left.compare_exchange_weak(seen, own ? back : front, std::memory_order_acquire))
      return true;
  }
  return false;
}

void Pool::poll() {
  if (os::coarse_now() < next_poll_) return;
  bool interrupted = interrupted_();
  // A signal handler forked, and the others' tasks will never finish.
  if (os::process_id() != owner_) {
    if (interrupted) throw Interrupted();
    throw std::runtime_error("its threads did not survive a fork");
  }
  if (interrupted) cancelled_ = true;
  next_poll_ = os::coarse_now() + kPollEvery;
}

}  // namespace ferrule
