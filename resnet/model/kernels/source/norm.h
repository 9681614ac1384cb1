// Batch norm's statistics, and the gradient of batch norm followed by ReLU.
#pragma once

#include "activation.h"
#include "team.h"

namespace resnet {

struct Pixels {
  const float* data;
  long count, channels;
};

// A table with a row each for the mean, the scale, the offset and the inverse deviation.
constexpr int kNormRows = 4;
inline Activation activation_in(const float* table, long channels) {
  return {table, table + channels, table + 2 * channels};
}

// The variance is Bessel-corrected, for the moving statistics. The table uses the plain one.
void measure(Team& team, Pixels x, const float* gamma, const float* beta, float epsilon, float* table, float* mean,
             float* variance);

// `dx` may be `d_active` itself. `addend` is null, or is added to `dx`.
void norm_gradient(Team& team, Pixels x, const float* table, const float* d_active, const float* addend, float* dx,
                   float* d_gamma, float* d_beta);

}  // namespace resnet
