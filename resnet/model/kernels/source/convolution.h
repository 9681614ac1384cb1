// Convolution of an NHWC batch by an HWIO kernel of odd size, padded by size / 2, and its two gradients.
//
//   x, dx             [batch, height, width, channels]
//   kernel, d_kernel  [size, size, channels, filters]
//   y, dy             [batch, ceil(height / stride), ceil(width / stride), filters]
//
// Below, a = activation(x), which is 0 outside the image; p = i * stride + u - size / 2; q = j * stride + v - size / 2.
#pragma once

#include "activation.h"
#include "arithmetic.h"
#include "channel_sums.h"
#include "epilogue.h"
#include "thread_pool.h"
#include "windows.h"

namespace resnet {

struct Convolution {
  Grid input;
  int channels, filters, size, stride;
  Arithmetic arithmetic = Arithmetic::kFloat32;  // Winograd's method would magnify any rounding, so it ignores this

  Grid output() const { return input.strided(stride); }
  long depth() const { return long{size} * size * channels; }
};

// A kernel that serves many batches is put in the order that the products read, once.
enum class Form { kPlain, kPacked, kWinograd };
struct Kernel {
  const float* data;
  Form form = Form::kPlain;
};

long kernel_floats(const Convolution& shape, Form form);
void pack_kernel(ThreadPool& pool, const Convolution& shape, const float* kernel, Form form, float* to);

// y[n, i, j, f] = epilogue(sum over u, v, c of a[n, p, q, c] * kernel[u, v, c, f]).
// Unless null, `sums` are then taken of it.
void convolve(ThreadPool& pool, const Convolution& shape, const float* x, Activation activation, Kernel kernel,
              Epilogue epilogue, float* y, ChannelSums* sums);
// The gradient of a: dx[n, p, q, c] = sum over f, and all i, j, u, v that give p and q, of
// dy[n, i, j, f] * kernel[u, v, c, f]; plus `addend`, unless that is null.
void input_gradient(ThreadPool& pool, const Convolution& shape, const float* kernel, const float* dy,
                    const float* addend, float* dx, ChannelSums* sums);
// d_kernel[u, v, c, f] = sum over n, i, j of a[n, p, q, c] * dy[n, i, j, f].
void kernel_gradient(ThreadPool& pool, const Convolution& shape, const float* x, Activation activation, const float* dy,
                     float* d_kernel);

}  // namespace resnet
