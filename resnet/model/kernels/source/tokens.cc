#include "tokens.h"

#include <cmath>
#include <vector>

#include "elementary.h"

namespace resnet {
namespace {

struct RowMoments {
  float mean, inverse;
};

RowMoments moments_of(const float* row, long channels, float epsilon) {
  float sum = 0, squares = 0;
#pragma omp simd reduction(+ : sum)
  for (long at = 0; at < channels; ++at) sum += row[at];
  const float mean = sum / channels;
#pragma omp simd reduction(+ : squares)
  for (long at = 0; at < channels; ++at) squares += (row[at] - mean) * (row[at] - mean);
  return {mean, 1 / std::sqrt(squares / channels + epsilon)};
}

}  // namespace

void layer_norm(ThreadPool& pool, const LayerNorm& layer, const float* beta, float* y) {
  pool.for_ranges(layer.rows, layer.channels, [&](Range range) {
    const long channels = layer.channels;
    for (long start = range.begin * channels; start < range.end * channels; start += channels) {
      const float *x = layer.x + start, *gamma = layer.gamma;
      fetch_ahead(x, channels);
      const RowMoments row = moments_of(x, channels, layer.epsilon);
#pragma omp simd
      for (long at = 0; at < channels; ++at) y[start + at] = (x[at] - row.mean) * row.inverse * gamma[at] + beta[at];
    }
  });
}

// With unit = (x - mean) * inverse and g = dy * gamma: dx = inverse * (g - mean(g) - unit * mean(g * unit)).
void layer_norm_gradient(ThreadPool& pool, const LayerNorm& layer, const float* dy, float* dx, float* d_gamma,
                         float* d_beta) {
  constexpr long kPartRows = 128;  // few enough to sum in float
  const long channels = layer.channels, parts = divide_up(layer.rows, kPartRows);
  std::vector<float> sums(2 * parts * channels);
  pool.for_each(parts, [&](long part) {
    const Range rows = Range{0, layer.rows}.part(part, parts);
    float *weighted = &sums[2 * part * channels], *plain = weighted + channels;
    for (long start = rows.begin * channels; start < rows.end * channels; start += channels) {
      const float *x = layer.x + start, *d = dy + start, *gamma = layer.gamma;
      fetch_ahead(x, channels), fetch_ahead(d, channels);
      const RowMoments row = moments_of(x, channels, layer.epsilon);
      float shift = 0, tilt = 0;
#pragma omp simd reduction(+ : shift, tilt)
      for (long at = 0; at < channels; ++at) {
        const float product = d[at] * (x[at] - row.mean) * row.inverse;
        weighted[at] += product, plain[at] += d[at];
        shift += d[at] * gamma[at], tilt += product * gamma[at];
      }
      shift /= channels, tilt *= row.inverse / channels;
#pragma omp simd
      for (long at = 0; at < channels; ++at)
        dx[start + at] = row.inverse * (d[at] * gamma[at] - shift - (x[at] - row.mean) * tilt);
    }
  });
  for (long at = 0; at < channels; ++at) {
    double weighted = 0, plain = 0;
    for (long part = 0; part < parts; ++part)
      weighted += sums[2 * part * channels + at], plain += sums[(2 * part + 1) * channels + at];
    d_gamma[at] = weighted, d_beta[at] = plain;
  }
}

void gelu(ThreadPool& pool, long count, const float* x, float* y) {
  pool.for_ranges(divide_up(count, kLanes), kLanes, [=](Range range) {
    for (long at = range.begin * kLanes; at < range.end * kLanes; at += kLanes) {
      fetch_ahead(x + at, 1), fetch_ahead(y + at, 1);
      store(y + at, gelu(load(x + at, count - at)), count - at);
    }
  });
}

void gelu_gradient(ThreadPool& pool, long count, const float* x, const float* dy, float* dx) {
  pool.for_ranges(divide_up(count, kLanes), kLanes, [=](Range range) {
    for (long at = range.begin * kLanes; at < range.end * kLanes; at += kLanes) {
      fetch_ahead(x + at, 1), fetch_ahead(dy + at, 1);
      store(dx + at, load(dy + at, count - at) * gelu_slope(load(x + at, count - at)), count - at);
    }
  });
}

}  // namespace resnet
