// A transformer's layers that treat each token alone, with their gradients. Tensors are [rows, channels].
#pragma once

#include "thread_pool.h"

namespace resnet {

struct LayerNorm {
  long rows, channels;
  const float *x, *gamma;
  float epsilon;
};

// y = (x - mean) / sqrt(variance + epsilon) * gamma + beta, with the moments of each row.
void layer_norm(ThreadPool& pool, const LayerNorm& layer, const float* beta, float* y);
void layer_norm_gradient(ThreadPool& pool, const LayerNorm& layer, const float* dy, float* dx, float* d_gamma,
                         float* d_beta);

void gelu(ThreadPool& pool, long count, const float* x, float* y);
void gelu_gradient(ThreadPool& pool, long count, const float* x, const float* dy, float* dx);

}  // namespace resnet
