// The end of a standard residual block: y = relu(norm(branch) + norm(shortcut)). Tensors are [pixels, channels].
#pragma once

#include "norm.h"

namespace resnet {

struct Summand {
  const float* x;
  const float* norm;  // a table of norm.h; null for a shortcut that has none
};

struct SummandGradient {
  float *dx, *d_gamma, *d_beta;  // the last two only with a norm
};

void join(ThreadPool& pool, long pixels, long channels, Summand branch, Summand shortcut, float* y);
// `d_shortcut.dx` may be the memory of dy.
void join_gradient(ThreadPool& pool, long pixels, long channels, Summand branch, Summand shortcut,
                   Statistics statistics, const float* y, const float* dy, SummandGradient d_branch,
                   SummandGradient d_shortcut);

}  // namespace resnet
