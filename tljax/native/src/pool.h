// The worker threads.
//
// XLA's pool puts a thread to sleep after each task, and a decode step is hundreds of tasks of a few
// microseconds. These workers watch for the next task for a moment before they sleep.
#pragma once

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>

namespace tljax {

// True within a task that shares none of its own work, such as one expert's product.
inline thread_local bool working_alone = false;

class Pool {
 public:
  // Never destroyed: its threads may outlive the interpreter.
  static Pool& get() {
    static Pool* pool = new Pool;
    return *pool;
  }

  // Callers take turns, since one call uses every thread. The turn also guards shared scratch memory.
  std::mutex turn;
  int threads = 1;

  // Calls body(begin, end) on ranges that cover [0, count). `work` is a rough count of multiplications.
  // The caller takes ranges too, and never waits for a worker that has not taken one.
  template <class Body>
  void run(int64_t count, int64_t work, const Body& body) {
    if (threads == 1 || count == 1 || work < kWorthSharing || working_alone) return body(0, count);
    start_workers();
    job_.call = [](const void* erased, int64_t begin, int64_t end) { (*(const Body*)erased)(begin, end); };
    job_.body = &body;
    job_.count = count;
    std::fegetenv(&job_.rounding);
    unfinished_.store(count, std::memory_order_relaxed);
    unclaimed_.store(count);
    if (sleepers_.load() > 0) {
      std::lock_guard<std::mutex> lock(sleep_mutex_);
      wake_.notify_all();
    }
    take_ranges(false);
    while (unfinished_.load(std::memory_order_acquire) > 0) relax([&] { return unfinished_.load() == 0; });
  }

 private:
  static constexpr int64_t kWorthSharing = 1 << 16;
  static constexpr std::chrono::microseconds kWatchTime{500};

  struct Job {
    void (*call)(const void*, int64_t, int64_t);
    const void* body;
    int64_t count;
    std::fenv_t rounding;
  };

  // Ranges shrink as the job drains: long streams first, an even finish last.
  void take_ranges(bool is_worker) {
    int64_t left = unclaimed_.load();
    while (left > 0) {
      const int64_t size = std::max<int64_t>(1, left / (2 * threads));
      if (!unclaimed_.compare_exchange_weak(left, left - size)) continue;
      // Holding a range keeps the job alive. Subnormals must be treated as on the caller's thread.
      if (is_worker) std::fesetenv(&job_.rounding);
      job_.call(job_.body, job_.count - left, job_.count - left + size);
      unfinished_.fetch_sub(size, std::memory_order_release);
      left = unclaimed_.load();
    }
  }

  // Spins for a few microseconds, then offers the core to any thread that wants it.
  template <class Ready>
  static void relax(Ready ready) {
    for (int i = 0; i < 128; ++i) {
      if (ready()) return;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
    }
    std::this_thread::yield();
  }

  [[noreturn]] void work() {
    const auto has_job = [&] { return unclaimed_.load() > 0; };
    for (;;) {
      take_ranges(true);
      const auto bedtime = std::chrono::steady_clock::now() + kWatchTime;
      while (!has_job() && std::chrono::steady_clock::now() < bedtime) relax(has_job);
      if (has_job()) continue;
      std::unique_lock<std::mutex> lock(sleep_mutex_);
      ++sleepers_;
      if (!has_job()) wake_.wait(lock);
      --sleepers_;
    }
  }

  void start_workers() {
    try {
      for (; started_ < threads; ++started_) std::thread([this] { work(); }).detach();
    } catch (const std::system_error&) {
      started_ = threads;  // Fewer threads give the same results.
    }
  }

  Job job_{};
  int started_ = 1;
  alignas(64) std::atomic<int64_t> unclaimed_{0};
  alignas(64) std::atomic<int64_t> unfinished_{0};
  alignas(64) std::atomic<int> sleepers_{0};
  std::mutex sleep_mutex_;
  std::condition_variable wake_;
};

template <class Body>
void parallel_for(int64_t count, int64_t work, const Body& body) {
  Pool::get().run(count, work, body);
}

// Calls task(i) for each i in [0, count). A task may use kernels that would otherwise share their work.
template <class Task>
void each_alone(int64_t count, int64_t work, const Task& task) {
  std::atomic<int64_t> next{0};
  std::atomic<bool> out_of_memory{false};
  // Tasks differ in size, so they are claimed one by one.
  parallel_for(std::min<int64_t>(count, Pool::get().threads), work, [&](int64_t, int64_t) {
    working_alone = true;
    try {
      for (int64_t i = next++; i < count; i = next++) task(i);
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
    working_alone = false;
  });
  if (out_of_memory) throw std::bad_alloc();
}

}  // namespace tljax
