// The calling convention of every library. An exported function returns `guarded(...)`, and its threads start
// through `parallel_for`, so that no exception reaches ctypes or OpenMP, where it would end the process.
// `fastvp.csrc.runtime.cpu.call` turns the status into a Python exception.
#pragma once

#include <cstdint>
#include <exception>
#include <new>
#include <stdexcept>

namespace simd {

enum Status : int { DONE = 0, OUT_OF_MEMORY = 1, FAILED = 2 };

template <class Body> int guarded(Body body) noexcept {
  try {
    body();
    return DONE;
  } catch (const std::bad_alloc&) {
    return OUT_OF_MEMORY;
  } catch (const std::length_error&) {
    return OUT_OF_MEMORY;
  } catch (...) {
    return FAILED;
  }
}

enum class Schedule { BLOCKS, ON_DEMAND };

// Calls body(task) for each task, and throws in the caller what a task threw. `threads` should be all of
// PyTorch's or 1, since libgomp ends the threads that a smaller team leaves out.
template <Schedule SCHEDULE = Schedule::BLOCKS, class Body>
void parallel_for(int64_t tasks, int threads, Body body) {
  std::exception_ptr failure;
  auto attempt = [&](int64_t task) {
    try {
      body(task);
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  };
  if constexpr (SCHEDULE == Schedule::BLOCKS) {
#pragma omp parallel for schedule(static) num_threads(threads) if (threads > 1)
    for (int64_t task = 0; task < tasks; ++task) attempt(task);
  } else {
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (threads > 1)
    for (int64_t task = 0; task < tasks; ++task) attempt(task);
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace simd
