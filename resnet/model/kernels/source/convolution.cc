#include "convolution.h"

#include "gemm.h"
#include "scratch.h"
#include "transpose.h"
#include "vectors.h"
#include "winograd.h"

namespace resnet {
namespace {

thread_local Scratch scratch;

// With few channels, as in a stem, a row of taps is read as one run.
Windows windows_of(const Convolution& shape, Activation activation) {
  Windows windows{shape.output(), shape.input, shape.stride, {}};
  if (shape.channels < kLineFloats && !activation.mean) windows.tap_pixels = shape.size;
  for (int y = 0; y < shape.size; ++y) {
    for (int x = 0; x < shape.size; x += windows.tap_pixels)
      windows.taps.push_back({y - shape.size / 2, x - shape.size / 2});
  }
  return windows;
}

// Pixel for pixel, no windows are needed.
const Windows* unless_pointwise(const Convolution& shape, const Windows& windows) {
  return shape.size == 1 && shape.stride == 1 ? nullptr : &windows;
}

// The chosen taps of a kernel, each with channels and filters exchanged.
void transpose_taps(ThreadPool& pool, const Convolution& shape, const float* kernel, const std::vector<int>& taps,
                    float* to) {
  const long channels = shape.channels, filters = shape.filters, bands = divide_up(channels, kLineFloats);
  pool.for_ranges(taps.size() * bands, kLineFloats * filters, [&](Range range) {
    for (long index = range.begin; index < range.end; ++index) {
      const Range band = Range{0, channels}.part(index % bands, bands, kLineFloats);
      const float* source = kernel + (taps[index / bands] * channels + band.begin) * filters;
      float* target = to + index / bands * channels * filters + band.begin;
      transpose(source, filters, band.size(), filters, target, channels);
    }
  });
}

// Input pixels whose places are equal modulo the stride are read by the same taps, so their gradient is a convolution.
struct Phase {
  Windows reads, writes;
  std::vector<int> taps;
};

Phase phase_at(const Convolution& shape, Offset start) {
  const int stride = shape.stride;
  const Grid grid{shape.input.batch, int(divide_up(shape.input.height - start.y, stride)),
                  int(divide_up(shape.input.width - start.x, stride))};
  Phase phase{{grid, shape.output(), 1, {}}, {grid, shape.input, stride, {start}}, {}};
  for (int tap = shape.size * shape.size - 1; tap >= 0; --tap) {
    const int y = start.y + shape.size / 2 - tap / shape.size, x = start.x + shape.size / 2 - tap % shape.size;
    if (y % stride || x % stride) continue;
    phase.reads.taps.push_back({y / stride, x / stride});
    phase.taps.push_back(tap);
  }
  return phase;
}

}  // namespace

long kernel_floats(const Convolution& shape, Form form) {
  if (form == Form::kWinograd) return winograd::kernel_floats(shape);
  return packed_floats(packed_depth(shape.arithmetic, shape.depth()), shape.filters);
}

void pack_kernel(ThreadPool& pool, const Convolution& shape, const float* kernel, Form form, float* to) {
  if (form == Form::kWinograd) return winograd::pack_kernel(pool, shape, kernel, to);
  pool.for_ranges(divide_up(shape.filters, kTileColumns), shape.depth() * kTileColumns, [&](Range panels) {
    const Range columns{panels.begin * kTileColumns, std::min<long>(shape.filters, panels.end * kTileColumns)};
    pack(shape.arithmetic, kernel, shape.filters, shape.depth(), columns, to);
  });
}

void convolve(ThreadPool& pool, const Convolution& shape, const float* x, Activation activation, Kernel kernel,
              Epilogue epilogue, float* y, ChannelSums* sums) {
  if (kernel.form == Form::kWinograd || (kernel.form == Form::kPlain && winograd::suits(shape))) {
    winograd::convolve(pool, shape, x, activation, kernel, epilogue, y);
    if (sums) sums->add_all(pool, shape.output().pixels());
    return;
  }
  const Windows windows = windows_of(shape, activation);
  const Matrix rows{x, shape.channels, unless_pointwise(shape, windows), activation};
  const Matrix right = kernel.form == Form::kPacked
                           ? packed_matrix(kernel.data, packed_depth(shape.arithmetic, shape.depth()), shape.filters)
                           : Matrix{kernel.data, shape.filters};
  multiply(pool, {{shape.arithmetic,
                   rows,
                   false,
                   right,
                   shape.output().pixels(),
                   {0, shape.depth()},
                   y,
                   nullptr,
                   epilogue,
                   sums}});
}

void input_gradient(ThreadPool& pool, const Convolution& shape, const float* kernel, const float* dy,
                    const float* addend, float* dx, ChannelSums* sums) {
  float* turned = scratch.floats(shape.depth() * shape.filters);
  for (int index = 0; index < shape.stride * shape.stride; ++index) {
    const Phase phase = phase_at(shape, {index / shape.stride, index % shape.stride});
    transpose_taps(pool, shape, kernel, phase.taps, turned);
    if (shape.stride == 1) {
      return convolve(pool, {shape.input, shape.filters, shape.channels, shape.size, 1, shape.arithmetic}, dy, {},
                      {turned}, {addend}, dx, sums);
    }
    const Range depth{0, long(phase.taps.size()) * shape.filters};
    const Matrix rows{dy, shape.filters, &phase.reads};
    multiply(pool, {{shape.arithmetic,
                     rows,
                     false,
                     {turned, shape.channels},
                     phase.reads.centres.pixels(),
                     depth,
                     dx,
                     &phase.writes,
                     {addend}}});
  }
  if (sums) sums->add_all(pool, shape.input.pixels());
}

void kernel_gradient(ThreadPool& pool, const Convolution& shape, const float* x, Activation activation, const float* dy,
                     float* d_kernel) {
  if (winograd::suits(shape)) return winograd::kernel_gradient(pool, shape, x, activation, dy, d_kernel);
  const Windows windows = windows_of(shape, activation);
  const Matrix inputs{x, shape.channels, unless_pointwise(shape, windows), activation};
  const Range pixels{0, shape.output().pixels()};
  const long rows = shape.depth(), floats = rows * shape.filters;
  const long parts = depth_parts(pool, rows, shape.filters, pixels.size());
  float* others = scratch.floats((parts - 1) * floats);
  std::vector<Gemm> gemms;
  for (long part = 0; part < parts; ++part) {
    float* result = part ? others + (part - 1) * floats : d_kernel;
    gemms.push_back({shape.arithmetic, inputs, true, {dy, shape.filters}, rows, pixels.part(part, parts), result});
  }
  multiply(pool, gemms);
  if (parts == 1) return;
  pool.for_ranges(floats, parts, [&](Range range) {
    for (long part = 1; part < parts; ++part) {
      for (long at = range.begin; at < range.end; ++at) d_kernel[at] += gemms[part].result[at];
    }
  });
}

}  // namespace resnet
