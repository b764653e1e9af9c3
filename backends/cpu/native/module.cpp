// The Python face of the executor. Compiled for the baseline instruction set.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "executor.h"
#include "pool.h"
#include "probe.h"

namespace nb = nanobind;
using namespace ferrule;

namespace {

thread_local PyThreadState* suspended;

// Once the interpreter is exiting, Python ends a daemon thread that asks for the GIL by unwinding
// its stack, which C++ frames turn into an abort. Such a thread sleeps here instead.
void resume() {
  struct Park {
    bool unwinding = true;
    ~Park() {
      while (unwinding) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  } park;
  PyEval_RestoreThread(suspended);
  park.unwinding = false;
}

// Runs Python's signal handlers. What one raises stays pending until `run` has unwound.
bool signalled() {
  resume();
  bool raised = PyErr_CheckSignals() != 0;
  suspended = PyEval_SaveThread();
  return raised;
}

void run(Executor& executor, Pool& pool, const std::vector<uintptr_t>& buffers,
         const std::vector<int64_t>& extents) {
  try {
    struct Released {
      Released() { suspended = PyEval_SaveThread(); }
      ~Released() { resume(); }
    } released;
    executor.run(pool, buffers, extents);
  } catch (const Interrupted&) {
    throw nb::python_error();
  }
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // A model that is still open at exit is no fault.
  module.def("features", features);
  nb::class_<Library>(module, "Library").def(nb::init<const std::string&>());
  nb::class_<Pool>(module, "Pool")
      .def("__init__", [](Pool* self, int threads) { new (self) Pool(threads, signalled); })
      .def("close", &Pool::close);
  nb::class_<Argument>(module, "Argument")
      .def(nb::init<int, uintptr_t, int, bool, const std::vector<int64_t>&, int>());
  nb::class_<Executor>(module, "Executor")
      .def(nb::init<>())
      .def("add_call", &Executor::add_call)
      .def("add_loop", &Executor::add_loop)
      .def("run", run);
}
