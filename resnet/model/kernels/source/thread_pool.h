// Share numbered jobs among threads. No result depends on which thread takes which job.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <new>

namespace resnet {

constexpr long divide_up(long a, long b) { return (a + b - 1) / b; }
constexpr long round_up(long a, long b) { return divide_up(a, b) * b; }

struct Range {
  long begin, end;

  long size() const { return end - begin; }
  bool operator==(const Range& other) const { return begin == other.begin && end == other.end; }
  // One of `count` nearly equal parts, cut at multiples of `unit`.
  Range part(long index, long count, long unit = 1) const {
    const long units = divide_up(size(), unit);
    return {begin + units * index / count * unit, std::min(end, begin + units * (index + 1) / count * unit)};
  }
};

class ThreadPool {
 public:
  virtual int size() const = 0;
  // Runs `work` here, and on those of `most - 1` other threads that start before it ends here. It must not throw.
  virtual void run(long most, const std::function<void()>& work) = 0;

  template <class Job>
  void for_each(long count, Job job) {
    std::atomic<long> next{0};
    run(count, [&] {
      for (long index; (index = next++) < count;) job(index);
    });
  }

  // For jobs that may run out of memory, which is then thrown here.
  template <class Job>
  void for_each_allocating(long count, Job job) {
    std::atomic<bool> has_failed{false};
    for_each(count, [&](long index) {
      try {
        job(index);
      } catch (const std::bad_alloc&) {
        has_failed = true;
      }
    });
    if (has_failed) throw std::bad_alloc();
  }

  // Calls `job` on ranges that cover `count` items of `floats` each.
  template <class Job>
  void for_ranges(long count, long floats, Job job) {
    const long parts = std::min({count, divide_up(count * floats, kLeastJobFloats), kJobsPerThread * size()});
    for_each(parts, [&](long index) { job(Range{0, count}.part(index, parts)); });
  }

 protected:
  ~ThreadPool() = default;

 private:
  static constexpr long kLeastJobFloats = 1 << 14, kJobsPerThread = 16;
};

}  // namespace resnet
