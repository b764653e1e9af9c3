// The thread pool. The calling thread is worker 0.
//
// Each worker starts on its own contiguous share of a job's tasks, which keeps its reads
// sequential, and then steals from the far end of the others' shares. A job is over when its tasks
// are, not when every worker has shown up, so a descheduled thread holds up no more than the few
// tasks in its hands.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "abi.h"

namespace ferrule {

struct Interrupted {};

class Pool final : public Workers {
 public:
  // `interrupted` is asked now and then, on the calling thread. If it says so, the job's remaining
  // tasks are dropped and `run` throws Interrupted.
  Pool(int threads, std::function<bool()> interrupted);
  ~Pool() { close(); }

  int count() const override { return count_; }
  void run(int64_t tasks, Task task, const void* context) override;
  uint8_t* scratch(size_t bytes) override;

  // Joins the threads and frees the scratch. Later jobs run on the calling thread alone.
  void close();

 private:
  using Clock = std::chrono::steady_clock;
  struct alignas(8) Tasks {
    uint32_t next, end;
  };
  struct alignas(64) Share {
    std::atomic<Tasks> left{};
  };
  struct Crew {
    std::vector<std::thread> threads;
    std::mutex mutex;
    std::condition_variable wake;
  };

  void distribute(int64_t tasks, Task task, const void* context);
  void serve(int worker);
  void await_job(uint32_t seen);
  void work(int worker);
  bool claim(int share, bool own, Tasks& claimed);
  void announce();
  void poll();

  const int count_;
  const int64_t owner_;
  const std::function<bool()> interrupted_;
  std::unique_ptr<Crew> crew_;
  std::vector<Share> shares_;

  alignas(64) std::atomic<uint32_t> epoch_{0};
  Task task_ = nullptr;
  const void* context_ = nullptr;
  std::atomic<bool> cancelled_{false}, closing_{false};
  std::atomic<int> sleepers_{0};
  alignas(64) std::atomic<int64_t> unfinished_{0};

  alignas(64) std::chrono::nanoseconds next_poll_;
  uint8_t* scratch_ = nullptr;
  size_t scratch_bytes_ = 0;
};

}  // namespace ferrule
