// Updates with weight decay, each in one pass over memory. Each array has `count` elements.
// They round as TensorFlow's ops do, so that ranks with and without these kernels keep equal weights.
#pragma once

#include "thread_pool.h"

namespace resnet {

struct InOut {
  const float* before;
  float* after;  // may be the same memory
};

// v = (v - alpha * w) * momentum + gradient; w -= v * rate.
// With alpha = -decay / momentum, that is v = momentum * v + gradient + decay * w.
void apply_momentum(ThreadPool& pool, long count, InOut weights, InOut velocity, const float* gradient, float alpha,
                    float momentum, float rate);

struct AdamStep {
  float kept, lr, beta1, beta2, beta1_power, beta2_power, epsilon;
};

// w *= kept; m += (g - m) * (1 - beta1); v += (g * g - v) * (1 - beta2);
// w -= m * lr * sqrt(1 - beta2_power) / (1 - beta1_power) / (sqrt(v) + epsilon).
void apply_adamw(ThreadPool& pool, long count, InOut weights, InOut mean, InOut square, const float* gradient,
                 AdamStep step);

}  // namespace resnet
