// The largest of activation(x) in each 3x3 window, at stride 2 and padded by 1. Tensors are NHWC.
#pragma once

#include "activation.h"
#include "thread_pool.h"
#include "windows.h"

namespace resnet {

void max_pool(ThreadPool& pool, Grid input, long channels, const float* x, Activation activation, float* y);
// The gradient of activation(x). Among equal values, the first takes it.
void max_pool_gradient(ThreadPool& pool, Grid input, long channels, const float* x, Activation activation,
                       const float* dy, float* d_active);

}  // namespace resnet
