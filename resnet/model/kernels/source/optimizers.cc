#include "optimizers.h"

#include <immintrin.h>

#include <cmath>

#include "vectors.h"

namespace resnet {
namespace {

// Keeps the compiler from fusing a product into the next sum.
Vector rounded(Vector product) {
  asm("" : "+v"(product));
  return product;
}

#ifdef __AVX512F__
Vector root(Vector x) { return _mm512_sqrt_ps(x); }
#else
Vector root(Vector x) { return _mm256_sqrt_ps(x); }
#endif

}  // namespace

void apply_momentum(ThreadPool& pool, long count, InOut weights, InOut velocity, const float* gradient, float alpha,
                    float momentum, float rate) {
  pool.for_ranges(divide_up(count, kLanes), kLanes, [=](Range range) {
    for (long at = range.begin * kLanes; at < range.end * kLanes; at += kLanes) {
      for (const float* source : {weights.before, velocity.before, gradient}) fetch_ahead(source + at, 1);
      const long rest = count - at;
      const Vector w = load(weights.before + at, rest), g = load(gradient + at, rest);
      const Vector v = rounded((load(velocity.before + at, rest) - rounded(alpha * w)) * momentum) + g;
      store(weights.after + at, w - rounded(v * rate), rest), store(velocity.after + at, v, rest);
    }
  });
}

void apply_adamw(ThreadPool& pool, long count, InOut weights, InOut mean, InOut square, const float* gradient,
                 AdamStep step) {
  const float rate = step.lr * std::sqrt(1 - step.beta2_power) / (1 - step.beta1_power);
  pool.for_ranges(divide_up(count, kLanes), kLanes, [=](Range range) {
    for (long at = range.begin * kLanes; at < range.end * kLanes; at += kLanes) {
      for (const float* source : {weights.before, mean.before, square.before, gradient}) fetch_ahead(source + at, 1);
      const long rest = count - at;
      const Vector w = rounded(load(weights.before + at, rest) * step.kept), g = load(gradient + at, rest);
      Vector m = load(mean.before + at, rest), v = load(square.before + at, rest);
      m += rounded((g - m) * (1 - step.beta1));
      v += rounded((rounded(g * g) - v) * (1 - step.beta2));
      store(weights.after + at, w - m * rate / (root(v) + step.epsilon), rest);
      store(mean.after + at, m, rest), store(square.after + at, v, rest);
    }
  });
}

}  // namespace resnet
