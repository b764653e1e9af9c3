// Streams and events. Work runs as late as it may: only when the host waits for it.

#include <chrono>
#include <optional>
#include <utility>

#include "driver.h"

namespace emulation {
namespace {

struct Stream : Object {
  static constexpr const char* KIND = "stream";
  Stream() : Object(KIND) {}

  void finish() {
    try {
      for (Work& work : std::exchange(pending, {})) work();
    } catch (Result result) {
      lose_device(device, result);
      throw;
    }
  }

  std::vector<Work> pending;
};

using Clock = std::chrono::steady_clock;

struct Event : Object {
  static constexpr const char* KIND = "event";
  explicit Event(bool timed) : Object(KIND), timed(timed) {}

  bool timed;
  std::optional<Clock::time_point> time;
};

// The default stream is not emulated, since work on it would wait for other libraries' streams.
std::shared_ptr<Stream> own_stream(Handle handle) {
  int device = current_device();
  auto stream = find<Stream>(handle);
  if (stream->device != device) refuse(INVALID_HANDLE, "the stream is another context's");
  return stream;
}

}  // namespace

void enqueue(Handle stream, Work work) { own_stream(stream)->pending.push_back(std::move(work)); }

void finish_stream(Handle stream) { own_stream(stream)->finish(); }

void finish_device(int device) {
  for (auto& [handle, object] : objects) {
    if (object->device != device) continue;
    if (auto* stream = dynamic_cast<Stream*>(object.get())) stream->finish();
  }
}

Work prepare_record(Handle event) {
  find<Event>(event);
  return [event] { find<Event>(event)->time = Clock::now(); };
}

CALL(cuStreamCreate, Handle* stream, unsigned) { *stream = add(std::make_shared<Stream>()); }

CALL(cuStreamSynchronize, Handle stream) { finish_stream(stream); }

CALL(cuStreamDestroy, Handle stream) {
  finish_stream(stream);
  destroy<Stream>(stream);
}

CALL(cuEventCreate, Handle* event, unsigned flags) {
  constexpr unsigned DISABLE_TIMING = 2;
  *event = add(std::make_shared<Event>(!(flags & DISABLE_TIMING)));
}

CALL(cuEventElapsedTime, float* milliseconds, Handle from, Handle to) {
  auto start = find<Event>(from), end = find<Event>(to);
  if (!start->timed || !end->timed) refuse(INVALID_HANDLE, "an event is not timed");
  if (!start->time || !end->time) refuse(NOT_READY, "an event has not been reached");
  *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
}

CALL(cuEventDestroy, Handle event) {
  current_device();
  destroy<Event>(event);
}

}  // namespace emulation
