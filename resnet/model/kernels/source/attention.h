// Self-attention: for each image and head, y = softmax(q k^T / sqrt(width)) v.
//
//   qkv, d_qkv  [batch, tokens, 3, heads, width]
//   y, dy       [batch, tokens, heads, width]
//
// The weights of a few queries at a time stay in cache, and the gradient makes them again.
#pragma once

#include "arithmetic.h"
#include "thread_pool.h"

namespace resnet {

struct Attention {
  long batch, tokens, heads, width;
  Arithmetic arithmetic = Arithmetic::kFloat32;  // not int8
};

void attend(ThreadPool& pool, const Attention& shape, const float* qkv, float* y);
void attention_gradient(ThreadPool& pool, const Attention& shape, const float* qkv, const float* dy, float* d_qkv);

}  // namespace resnet
