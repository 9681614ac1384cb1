#include "join.h"

namespace resnet {
namespace {

// Stores the gradient that passes the ReLU while it takes the branch's sums.
class Gate final : public NormGradient {
 public:
  Gate(float* passed, Summand branch, long channels, const float* y, const float* dy)
      : NormGradient(passed, branch.x, branch.norm, channels, false), passed_(passed), y_(y), dy_(dy) {}

 private:
  void add_group(const Group& group, Pair* by_channel) const override {
    for (long pixel = group.pixels.begin; pixel < group.pixels.end; ++pixel) {
      const long start = pixel * channels + group.columns.begin, width = group.columns.size();
      const float *y = y_ + start, *dy = dy_ + start;
      float* passed = passed_ + start;
      fetch_ahead(y, width), fetch_ahead(dy, width), fetch_ahead(companion + start, width);
#pragma omp simd
      for (long at = 0; at < width; ++at) {
        const float gradient = dy[at];
        passed[at] = y[at] > 0 ? gradient : 0;
      }
    }
    NormGradient::add_group({group.pixels, group.columns, true}, by_channel);
  }

  float* passed_;
  const float *y_, *dy_;
};

}  // namespace

void join(ThreadPool& pool, long pixels, long channels, Summand branch, Summand shortcut, float* y) {
  pool.for_ranges(pixels, channels, [=](Range range) {
    const Activation own = activation_in(branch.norm, channels);
    const Activation other = shortcut.norm ? activation_in(shortcut.norm, channels) : Activation{};
    for (long start = range.begin * channels; start < range.end * channels; start += channels) {
      const float *a = branch.x + start, *b = shortcut.x + start;
      float* sum = y + start;
      fetch_ahead(a, channels), fetch_ahead(b, channels), fetch_ahead(sum, channels);
      if (shortcut.norm) {
#pragma omp simd
        for (long at = 0; at < channels; ++at)
          sum[at] = rectified(own.before_relu(a[at], at) + other.before_relu(b[at], at));
      } else {
#pragma omp simd
        for (long at = 0; at < channels; ++at) sum[at] = rectified(own.before_relu(a[at], at) + b[at]);
      }
    }
  });
}

void join_gradient(ThreadPool& pool, long pixels, long channels, Summand branch, Summand shortcut,
                   Statistics statistics, const float* y, const float* dy, SummandGradient d_branch,
                   SummandGradient d_shortcut) {
  Gate gate(d_shortcut.dx, branch, channels, y, dy);
  gate.add_all(pool, pixels);
  gate.finish(pool, pixels, statistics, nullptr, d_branch.dx, d_branch.d_gamma, d_branch.d_beta);
  if (!shortcut.norm) return;
  NormGradient sums(d_shortcut.dx, shortcut.x, shortcut.norm, channels, false);
  sums.add_all(pool, pixels);
  sums.finish(pool, pixels, statistics, nullptr, d_shortcut.dx, d_shortcut.d_gamma, d_shortcut.d_beta);
}

}  // namespace resnet
