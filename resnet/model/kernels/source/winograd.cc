#include "winograd.h"

#include <array>
#include <type_traits>

#include "gemm.h"
#include "scratch.h"
#include "transforms.h"

namespace resnet::winograd {
namespace {

constexpr int kPlanes = kPatch * kPatch;
constexpr long kLeastTiles = 32, kLeastChannels = 64, kLeastSide = 3, kTilesPerThread = 96;
thread_local Scratch scratch;

// Images are tiled in mosaics, where one line of zeros pads two neighbours: a side of 14 takes 15 pixels, not 16.
class Tiling {
 public:
  // Each image alone, so that its result does not depend on the batch.
  static Tiling apart(Grid grid) { return {grid, 1, 1}; }

  explicit Tiling(Grid grid) : Tiling(grid, 1, 1) {
    for (int down = 1; down <= grid.batch; ++down) {
      for (int across = 1; down * across <= grid.batch; ++across) {
        if (grid.batch % (down * across)) continue;
        if (const Tiling other(grid, down, across); other.count() < count()) *this = other;
      }
    }
  }

  long count() const { return long{grid_.batch} / (down_ * across_) * rows_ * columns_; }

  // A tile's pixels, with a margin if `Side` leaves room for one.
  template <int Side>
  std::array<long, Side * Side> pixels(long tile) const {
    const int margin = (Side - kTile) / 2, mosaic = tile / columns_ / rows_;
    const long area = long{grid_.height} * grid_.width;
    long starts[Side], steps[Side];
    for (int at = 0; at < Side; ++at) {
      starts[at] =
          locate(tile / columns_ % rows_ * kTile + at - margin, grid_.height, down_, across_ * area, grid_.width);
      steps[at] = locate(tile % columns_ * kTile + at - margin, grid_.width, across_, area, 1);
    }
    std::array<long, Side * Side> numbers;
    for (int cell = 0; cell < Side * Side; ++cell) {
      const long start = starts[cell / Side], step = steps[cell % Side];
      numbers[cell] = start == kOutside || step == kOutside ? kOutside : mosaic * area * down_ * across_ + start + step;
    }
    return numbers;
  }

 private:
  Tiling(Grid grid, int down, int across)
      : grid_(grid),
        down_(down),
        across_(across),
        rows_(divide_up(down * (grid.height + 1L) - 1, kTile)),
        columns_(divide_up(across * (grid.width + 1L) - 1, kTile)) {}

  // What a place along one axis of a mosaic adds to the number of its pixel.
  static long locate(int place, int length, int images, long image_step, long pixel_step) {
    const int image = place / (length + 1), within = place % (length + 1);
    return place < 0 || within == length || image >= images ? kOutside : image * image_step + within * pixel_step;
  }

  Grid grid_;
  int down_, across_, rows_, columns_;
};

// Matrices of one shape, one for each cell of a square.
struct Planes {
  long rows, columns, step;

  static Planes packed(long rows, long columns) { return {rows, columns, rows * columns}; }
  // An odd number of cache lines apart, planes do not evict each other.
  static Planes spaced(long rows, long columns) {
    return {rows, columns, round_up(rows * columns, 2 * kLineFloats) + kLineFloats};
  }
  static long offset(long channel) { return channel; }
  long floats() const { return kPlanes * step; }

  template <int Side>
  std::array<long, Side * Side> cells(long row) const {
    std::array<long, Side * Side> starts;
    for (int cell = 0; cell < Side * Side; ++cell) starts[cell] = cell * step + row * columns;
    return starts;
  }
};

// The same, with each matrix packed as the right side of a product.
struct PackedPlanes {
  long rows, columns, step = round_up(packed_floats(rows, columns), 2 * kLineFloats) + kLineFloats;

  long offset(long channel) const { return packed_place(rows, 0, channel); }

  template <int Side>
  std::array<long, Side * Side> cells(long row) const {
    return Planes{rows, kTileColumns, step}.cells<Side>(row);
  }
};

struct Pixels {
  const Tiling& tiling;
  long columns;

  static long offset(long channel) { return channel; }

  template <int Side>
  std::array<long, Side * Side> cells(long tile) const {
    auto starts = tiling.pixels<Side>(tile);
    for (long& start : starts) start = start == kOutside ? kOutside : start * columns;
    return starts;
  }
};

// Transforms a range of squares. `From` and `To` say where the channels of each cell start.
template <const auto& T, class From, class To>
void transform_range(Range range, const float* source, From from, float* target, To to, Activation activation = {},
                     Epilogue epilogue = {}) {
  auto next_reads = from.template cells<T.kInputs>(range.begin);
  auto next_writes = to.template cells<T.kOutputs>(range.begin);
  for (long square = range.begin; square < range.end; ++square) {
    const auto reads = next_reads;
    const auto writes = next_writes;
    next_reads = from.template cells<T.kInputs>(std::min(square + 1, range.end - 1));
    next_writes = to.template cells<T.kOutputs>(std::min(square + 1, range.end - 1));
    for (long channel = 0; channel < from.columns; channel += kLanes) {
      const long offset = to.offset(channel);
      const auto read = [&](int cell) {
        prefetch(source + next_reads[cell] + channel);
        if constexpr (std::is_same_v<From, Pixels>) {
          return reads[cell] == kOutside ? Vector{} : activation.of(load(source + reads[cell] + channel), channel);
        }
        return load(source + reads[cell] + channel);
      };
      const auto write = [&](int cell, Vector value) {
        prefetch(target + next_writes[cell] + offset);
        if constexpr (std::is_same_v<To, Pixels>) {
          if (writes[cell] == kOutside) return;
          if (epilogue.bias) value += load(epilogue.bias + channel);
          if (epilogue.addend) value += load(epilogue.addend + writes[cell] + channel);
          if (epilogue.function == Function::kRelu) value = rectified(value);
        }
        store(target + writes[cell] + offset, value);
      };
      apply_to_square<T>(read, write);
    }
  }
}

template <const auto& T, class From, class To>
void transform(ThreadPool& pool, long count, const float* source, From from, float* target, To to,
               Activation activation = {}, Epilogue epilogue = {}) {
  pool.for_ranges(count, kPlanes * from.columns,
                  [=](Range range) { transform_range<T>(range, source, from, target, to, activation, epilogue); });
}

struct Workspace {
  Planes inputs, outputs;
  float *input, *output, *kernel;

  Workspace(const Convolution& shape, long tiles, long kernel_floats)
      : inputs(Planes::spaced(tiles, shape.channels)),
        outputs(Planes::spaced(tiles, shape.filters)),
        input(scratch.floats(inputs.floats() + outputs.floats() + kernel_floats)),
        output(input + inputs.floats()),
        kernel(output + outputs.floats()) {}
};

}  // namespace

bool applies(const Convolution& shape) {
  return shape.size == 3 && shape.stride == 1 && shape.channels % kLanes == 0 && shape.filters % kLanes == 0;
}

bool suits(const Convolution& shape) {
  return applies(shape) && !uses_amx(shape.arithmetic) && std::min(shape.channels, shape.filters) >= kLeastChannels &&
         std::min(shape.input.height, shape.input.width) >= kLeastSide && Tiling(shape.input).count() >= kLeastTiles;
}

long kernel_floats(const Convolution& shape) { return kPlanes * PackedPlanes{shape.channels, shape.filters}.step; }

void pack_kernel(ThreadPool& pool, const Convolution& shape, const float* kernel, float* to) {
  const long channels = shape.channels, filters = shape.filters;
  if (filters % kTileColumns) std::fill_n(to, kernel_floats(shape), 0.f);
  transform<kKernel>(pool, channels, kernel, Planes::packed(channels, filters), to, PackedPlanes{channels, filters});
}

void convolve(ThreadPool& pool, const Convolution& shape, const float* x, Activation activation, Kernel kernel,
              Epilogue epilogue, float* y) {
  const bool is_plain = kernel.form == Form::kPlain;
  // Few images at a time, so that their planes take little memory and stay in cache.
  const Grid all = shape.input;
  const int most = divide_up(kTilesPerThread * pool.size(), Tiling::apart({1, all.height, all.width}).count());
  if (!is_plain && all.batch >= 2 * most) {
    for (int part = 0, parts = all.batch / most; part < parts; ++part) {
      const Range images = Range{0, all.batch}.part(part, parts);
      const long first = images.begin * all.height * all.width;
      Convolution some = shape;
      some.input.batch = images.size();
      winograd::convolve(
          pool, some, x + first * shape.channels, activation, kernel,
          {epilogue.addend ? epilogue.addend + first * shape.filters : nullptr, epilogue.bias, epilogue.function},
          y + first * shape.filters);
    }
    return;
  }
  const Tiling tiling = is_plain ? Tiling(shape.input) : Tiling::apart(shape.input);
  const long tiles = tiling.count(), channels = shape.channels, filters = shape.filters;
  const Workspace space(shape, tiles, is_plain ? kernel_floats(shape) : 0);
  if (is_plain) pack_kernel(pool, shape, kernel.data, space.kernel);
  const float* kernels = is_plain ? space.kernel : kernel.data;
  transform<kInput>(pool, tiles, x, Pixels{tiling, channels}, space.input, space.inputs, activation);
  std::vector<Gemm> gemms;
  for (int plane = 0; plane < kPlanes; ++plane) {
    const Matrix left{space.input + plane * space.inputs.step, channels};
    const Matrix right = packed_matrix(kernels + plane * PackedPlanes{channels, filters}.step, channels, filters);
    gemms.push_back(
        {Arithmetic::kFloat32, left, false, right, tiles, {0, channels}, space.output + plane * space.outputs.step});
  }
  multiply(pool, gemms);
  transform<kOutput>(pool, tiles, space.output, space.outputs, y, Pixels{tiling, filters}, {}, epilogue);
}

void kernel_gradient(ThreadPool& pool, const Convolution& shape, const float* x, Activation activation, const float* dy,
                     float* d_kernel) {
  const Tiling tiling(shape.input);
  const long tiles = tiling.count(), channels = shape.channels, filters = shape.filters;
  const Planes kernels = Planes::spaced(channels, filters);
  const Workspace space(shape, tiles, kernels.floats());
  transform<kInput>(pool, tiles, x, Pixels{tiling, channels}, space.input, space.inputs, activation);
  transform<kOutputGradient>(pool, tiles, dy, Pixels{tiling, filters}, space.output, space.outputs);
  std::vector<Gemm> gemms;
  for (int plane = 0; plane < kPlanes; ++plane) {
    const Matrix left{space.input + plane * space.inputs.step, channels};
    const Matrix right{space.output + plane * space.outputs.step, filters};
    gemms.push_back(
        {Arithmetic::kFloat32, left, true, right, channels, {0, tiles}, space.kernel + plane * kernels.step});
  }
  multiply(pool, gemms);
  transform<kKernelGradient>(pool, channels, space.kernel, kernels, d_kernel, Planes::packed(channels, filters));
}

}  // namespace resnet::winograd
