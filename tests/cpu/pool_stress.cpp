// Runs many small jobs, with pauses long enough for the workers to sleep, and some interruptions.
// Tasks write plain memory, so ThreadSanitizer reports any hand-over that lacks an ordering.
#include <cstdlib>

#include "pool.h"

int main() {
  for (int threads : {2, 3, 8}) {
    bool interrupt = false;
    ferrule::Pool pool(threads, [&] { return interrupt; });
    std::vector<int> counts;
    auto count = [](const void* context, int64_t task, int) {
      ++(**static_cast<std::vector<int>* const*>(context))[task];
    };
    auto* context = &counts;
    for (int job = 0; job < 20000; ++job) {
      counts.assign(1 + job % 37, 0);
      interrupt = job % 5000 == 4999;
      if (job % 1000 == 999)
        std::this_thread::sleep_for(std::chrono::milliseconds(interrupt ? 110 : 5));
      try {
        pool.run(counts.size(), count, &context);
        if (counts != std::vector<int>(counts.size(), 1)) return EXIT_FAILURE;
      } catch (const ferrule::Interrupted&) {
        if (!interrupt) return EXIT_FAILURE;
      }
    }
  }
}
