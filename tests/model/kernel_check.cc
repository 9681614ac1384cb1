// Runs the kernels on seeded random shapes with teams of 1 to 40 real threads, against plain loops in double.
// Every buffer has its exact size, so that a sanitizer sees any step outside it.
#include <cmath>
#include <cstdio>
#include <random>
#include <thread>

#include "attention.h"
#include "convolution.h"
#include "join.h"
#include "norm.h"
#include "optimizers.h"
#include "pooling.h"
#include "tokens.h"
#include "winograd.h"

using namespace resnet;
using Floats = std::vector<float>;
using Doubles = std::vector<double>;

namespace {

std::mt19937 generator(0);

int between(int least, int most) { return least + generator() % (most - least + 1); }

Floats noise(long count) {
  Floats values(count);
  for (float& value : values) value = between(-1000, 1000) / 1000.f;
  return values;
}

struct Threads final : ThreadPool {
  explicit Threads(int count) : count(count) {}
  int size() const override { return count; }
  void run(long most, const std::function<void()>& work) override {
    std::vector<std::thread> helpers;
    for (long helper = 1; helper < std::min<long>(most, count); ++helper) helpers.emplace_back(work);
    work();
    for (std::thread& helper : helpers) helper.join();
  }
  int count;
};

void expect_close(const char* what, const Floats& found, const Doubles& exact, double tolerance = 1e-4) {
  double largest = 1;
  for (double value : exact) largest = std::max(largest, std::abs(value));
  for (size_t at = 0; at < exact.size(); ++at) {
    if (std::abs(found[at] - exact[at]) <= tolerance * largest) continue;
    std::printf("%s[%zu] is %g, not %g\n", what, at, found[at], exact[at]);
    std::exit(1);
  }
}

Doubles moments_of(const Doubles& values, long channels) {
  const long pixels = values.size() / channels;
  Doubles moments(2 * channels);
  for (size_t at = 0; at < values.size(); ++at) moments[at % channels] += values[at] / pixels;
  for (size_t at = 0; at < values.size(); ++at) {
    moments[channels + at % channels] += std::pow(values[at] - moments[at % channels], 2) / pixels;
  }
  return moments;
}

// Calls visit(input pixel, tap, output pixel) for each tap inside the image.
template <class Visit>
void for_each_tap(const Convolution& shape, Visit visit) {
  const Grid in = shape.input, out = shape.output();
  for (long pixel = 0; pixel < out.pixels(); ++pixel) {
    for (long tap = 0; tap < shape.size * shape.size; ++tap) {
      const long y = pixel / out.width % out.height * shape.stride + tap / shape.size - shape.size / 2;
      const long x = pixel % out.width * shape.stride + tap % shape.size - shape.size / 2;
      if (y < 0 || y >= in.height || x < 0 || x >= in.width) continue;
      visit((pixel / out.width / out.height * in.height + y) * in.width + x, tap, pixel);
    }
  }
}

// Batch norm, ReLU and convolution, forward and back.
void check_unit(ThreadPool& pool, const Convolution& shape) {
  const long channels = shape.channels, filters = shape.filters, pixels = shape.input.pixels();
  const long inputs = pixels * channels, outputs = shape.output().pixels() * filters;
  const Floats x = noise(inputs), d_shortcut = noise(inputs), shortcut = noise(outputs), dy = noise(outputs);
  const Floats kernel = noise(shape.size * shape.size * channels * filters);
  const Floats gamma = noise(channels), beta = noise(channels);

  Floats x_moments(2 * channels), y_moments(2 * filters), norm(kNormRows * channels), mean(channels), spread(channels);
  Floats y(outputs), dx(inputs), d_kernel(kernel.size()), d_gamma(channels), d_beta(channels);
  Moments x_sums(x.data(), channels), y_sums(y.data(), filters);
  x_sums.add_all(pool, pixels);
  x_sums.finish(pixels, x_moments.data());
  make_norm(x_moments.data(), pixels, channels, gamma.data(), beta.data(), 1e-3, norm.data(), mean.data(),
            spread.data());
  const Activation activation = activation_in(norm.data(), channels);
  convolve(pool, shape, x.data(), activation, {kernel.data()}, {shortcut.data()}, y.data(), &y_sums);
  y_sums.finish(outputs / filters, y_moments.data());
  kernel_gradient(pool, shape, x.data(), activation, dy.data(), d_kernel.data());
  NormGradient sums(dx.data(), x.data(), norm.data(), channels);
  input_gradient(pool, shape, kernel.data(), dy.data(), nullptr, dx.data(), &sums);
  sums.finish(pool, pixels, Statistics::kOfBatch, d_shortcut.data(), dx.data(), d_gamma.data(), d_beta.data());

  const Doubles moments = moments_of({x.begin(), x.end()}, channels);
  const auto inverse = [&](long at) { return 1 / std::sqrt(moments[channels + at % channels] + 1e-3); };
  const auto standard = [&](long at) { return (x[at] - moments[at % channels]) * inverse(at); };
  Doubles active(inputs), d_active(inputs), exact_y(shortcut.begin(), shortcut.end()), exact_kernel(kernel.size());
  for (long at = 0; at < inputs; ++at)
    active[at] = std::max(0., standard(at) * gamma[at % channels] + beta[at % channels]);
  for_each_tap(shape, [&](long from, long tap, long to) {
    for (long channel = 0; channel < channels; ++channel) {
      for (long filter = 0; filter < filters; ++filter) {
        const long in = from * channels + channel, out = to * filters + filter;
        const long weight = (tap * channels + channel) * filters + filter;
        exact_y[out] += active[in] * kernel[weight];
        exact_kernel[weight] += active[in] * dy[out];
        d_active[in] += double{kernel[weight]} * dy[out];
      }
    }
  });
  Doubles exact_gamma(channels), exact_beta(channels), exact_dx(inputs);
  for (long at = 0; at < inputs; ++at) {
    if (activation.of(x[at], at % channels) == 0) d_active[at] = 0;  // in float, or a tie could fall either way
    exact_beta[at % channels] += d_active[at], exact_gamma[at % channels] += d_active[at] * standard(at);
  }
  for (long at = 0; at < inputs; ++at) {
    const double shared = (exact_beta[at % channels] + standard(at) * exact_gamma[at % channels]) / pixels;
    exact_dx[at] = gamma[at % channels] * inverse(at) * (d_active[at] - shared) + d_shortcut[at];
  }
  expect_close("moments of x", x_moments, moments);
  expect_close("y", y, exact_y);
  expect_close("moments of y", y_moments, moments_of(exact_y, filters));
  expect_close("d_kernel", d_kernel, exact_kernel);
  expect_close("d_gamma", d_gamma, exact_gamma);
  expect_close("d_beta", d_beta, exact_beta);
  expect_close("dx", dx, exact_dx);

  const Floats bias = noise(filters);
  for (long at = 0; at < outputs; ++at) exact_y[at] = std::max(0., exact_y[at] + bias[at % filters]);
  for (const Form form : {Form::kPacked, Form::kWinograd}) {
    if (form == Form::kWinograd && !winograd::applies(shape)) continue;
    Floats packed(kernel_floats(shape, form));
    pack_kernel(pool, shape, kernel.data(), form, packed.data());
    convolve(pool, shape, x.data(), activation, {packed.data(), form}, {shortcut.data(), bias.data(), Function::kRelu},
             y.data(), nullptr);
    expect_close("y of a packed kernel", y, exact_y);
  }
}

// For kernels whose values the Python tests check. `compute` fills tensors of these sizes.
template <class Compute>
void expect_as_on_one_thread(const char* what, ThreadPool& pool, const std::vector<long>& sizes, Compute compute) {
  std::vector<Floats> shared, alone;
  for (long size : sizes) shared.emplace_back(size, NAN), alone.emplace_back(size, NAN);
  Threads one(1);
  compute(pool, shared), compute(one, alone);
  for (size_t at = 0; at < sizes.size(); ++at) expect_close(what, shared[at], {alone[at].begin(), alone[at].end()});
}

void check_maps(ThreadPool& pool, Grid grid, long channels) {
  const long pixels = grid.pixels(), count = pixels * channels, pooled = grid.strided(2).pixels() * channels;
  const Floats x = noise(count), other = noise(count), dy = noise(count), d_pooled = noise(pooled);
  const Floats norm = noise(kNormRows * channels);
  const Summand branch{x.data(), norm.data()}, shortcut{other.data(), between(0, 1) ? norm.data() : nullptr};
  expect_as_on_one_thread("join", pool, {count, count, count, channels, channels}, [&](ThreadPool& team, auto& to) {
    Floats unused(2 * channels);
    join(team, pixels, channels, branch, shortcut, to[0].data());
    join_gradient(team, pixels, channels, branch, shortcut, Statistics::kOfBatch, to[0].data(), dy.data(),
                  {to[1].data(), to[3].data(), to[4].data()}, {to[2].data(), unused.data(), unused.data() + channels});
  });
  expect_as_on_one_thread("max-pool", pool, {pooled, count}, [&](ThreadPool& team, auto& to) {
    const Activation activation = activation_in(norm.data(), channels);
    max_pool(team, grid, channels, x.data(), activation, to[0].data());
    max_pool_gradient(team, grid, channels, x.data(), activation, d_pooled.data(), to[1].data());
  });
  expect_as_on_one_thread("tokens", pool, {count, count, channels, channels, count, count},
                          [&](ThreadPool& team, auto& to) {
                            const LayerNorm layer{pixels, channels, x.data(), norm.data(), 1e-3};
                            layer_norm(team, layer, norm.data() + channels, to[0].data());
                            layer_norm_gradient(team, layer, dy.data(), to[1].data(), to[2].data(), to[3].data());
                            gelu(team, count, x.data(), to[4].data());
                            gelu_gradient(team, count, x.data(), dy.data(), to[5].data());
                          });
  expect_as_on_one_thread("AdamW", pool, {count, count, count}, [&](ThreadPool& team, auto& to) {
    const Floats square(count, .5);
    apply_adamw(team, count, {x.data(), to[0].data()}, {other.data(), to[1].data()}, {square.data(), to[2].data()},
                dy.data(), {.99, .1, .9, .999, .9, .999, 1e-8});
  });
}

// With these few bits, bfloat16 loses nothing.
Floats coarse_noise(long count) {
  Floats values(count);
  for (float& value : values) value = between(-128, 128) / 128.f;
  return values;
}

// Without an activation, a stem reads a row of taps as one run, which reaches past both ends of a line.
void check_products(ThreadPool& pool, Convolution shape, Arithmetic arithmetic, bool is_activated) {
  shape.arithmetic = arithmetic;
  const Floats x = coarse_noise(shape.input.pixels() * shape.channels),
               kernel = coarse_noise(shape.depth() * shape.filters);
  const Floats dy = coarse_noise(shape.output().pixels() * shape.filters), addend = noise(dy.size());
  const Floats zeros(shape.channels), ones(shape.channels, 1), offset = coarse_noise(shape.channels);
  const Activation activation = is_activated ? Activation{zeros.data(), ones.data(), offset.data()} : Activation{};
  Floats y(dy.size()), packed_y(dy.size()), dx(x.size()), d_kernel(kernel.size()),
      packed(kernel_floats(shape, Form::kPacked));
  pack_kernel(pool, shape, kernel.data(), Form::kPacked, packed.data());
  convolve(pool, shape, x.data(), activation, {kernel.data()}, {addend.data()}, y.data(), nullptr);
  convolve(pool, shape, x.data(), activation, {packed.data(), Form::kPacked}, {addend.data()}, packed_y.data(),
           nullptr);
  kernel_gradient(pool, shape, x.data(), activation, dy.data(), d_kernel.data());
  input_gradient(pool, shape, kernel.data(), dy.data(), nullptr, dx.data(), nullptr);
  Doubles exact_y(addend.begin(), addend.end()), exact_dx(x.size()), exact_kernel(kernel.size());
  for_each_tap(shape, [&](long from, long tap, long to) {
    for (long channel = 0; channel < shape.channels; ++channel) {
      const long in = from * shape.channels + channel, first = (tap * shape.channels + channel) * shape.filters;
      const float active = activation.of(x[in], channel);
      for (long filter = 0, out = to * shape.filters; filter < shape.filters; ++filter, ++out) {
        exact_y[out] += active * kernel[first + filter], exact_dx[in] += dy[out] * kernel[first + filter];
        exact_kernel[first + filter] += active * dy[out];
      }
    }
  });
  expect_close("y of a product", y, exact_y);
  expect_close("y of a packed product", packed_y, exact_y);
  expect_close("dx of a product", dx, exact_dx);
  expect_close("d_kernel of a product", d_kernel, exact_kernel);
}

// Int8 loses nothing of a row with two values, nor of a column with one magnitude.
void check_int8(ThreadPool& pool, int rows, int depth, int columns) {
  const Convolution shape{{1, 1, rows}, depth, columns, 1, 1, Arithmetic::kInt8};
  const Floats of_row = noise(2 * rows), of_column = noise(columns), bias = noise(columns);
  Floats x(rows * depth), kernel(depth * columns), y(rows * columns), packed(kernel_floats(shape, Form::kPacked));
  for (size_t at = 0; at < x.size(); ++at)
    x[at] = between(0, 1) ? std::abs(of_row[at / depth]) : -std::abs(of_row[rows + at / depth]);
  for (size_t at = 0; at < kernel.size(); ++at) kernel[at] = between(-1, 1) * of_column[at % columns];
  pack_kernel(pool, shape, kernel.data(), Form::kPacked, packed.data());
  convolve(pool, shape, x.data(), {}, {packed.data(), Form::kPacked}, {nullptr, bias.data(), Function::kGelu}, y.data(),
           nullptr);
  Doubles exact(y.size());
  for (size_t at = 0; at < y.size(); ++at) {
    double sum = bias[at % columns];
    for (long k = 0; k < depth; ++k) sum += x[at / columns * depth + k] * kernel[k * columns + at % columns];
    exact[at] = sum * std::erfc(-sum / std::sqrt(2)) / 2;
  }
  expect_close("y in int8", y, exact);
}

void check_rounding_to_even(ThreadPool& pool) {
  const Floats x{1 + 1 / 256.f, 1 + 3 / 256.f, -1 - 1.1f / 256, 1 + .9f / 256}, one{1};
  Floats y(x.size());
  convolve(pool, {{1, 1, 4}, 1, 1, 1, 1, Arithmetic::kBfloat16}, x.data(), {}, {one.data()}, {}, y.data(), nullptr);
  expect_close("rounded", y, {1, 1 + 4 / 256., -1 - 2 / 256., 1});
}

void check_attention(ThreadPool& pool, Attention shape) {
  const long count = shape.batch * shape.tokens * shape.heads * shape.width;
  const Floats qkv = noise(3 * count), dy = noise(count);
  const auto compute = [&](ThreadPool& team, auto& to) {
    attend(team, shape, qkv.data(), to[0].data());
    attention_gradient(team, shape, qkv.data(), dy.data(), to[1].data());
  };
  expect_as_on_one_thread("attention", pool, {count, 3 * count}, compute);
  std::vector<Floats> wide{Floats(count), Floats(3 * count)}, narrow = wide;
  compute(pool, wide), shape.arithmetic = Arithmetic::kBfloat16, compute(pool, narrow);
  for (int at : {0, 1}) expect_close("attention in bfloat16", narrow[at], {wide[at].begin(), wide[at].end()}, 1e-2);
}

void check_momentum(ThreadPool& pool, long count) {
  Floats weights = noise(count), velocity = noise(count), gradient = noise(count);
  Doubles exact(count);
  for (long at = 0; at < count; ++at)
    exact[at] = weights[at] - ((velocity[at] - .1 * weights[at]) * .9 + gradient[at]) / 2;
  apply_momentum(pool, count, {weights.data(), weights.data()}, {velocity.data(), velocity.data()}, gradient.data(), .1,
                 .9, .5);
  expect_close("weights", weights, exact);
}

Convolution random_shape(int kind) {
  const auto grid = [](int least, int most) { return Grid{between(1, 4), between(least, most), between(least, most)}; };
  switch (kind) {
    case 0:  // Winograd's method
      return {grid(18, 24), 16 * between(4, 5), 16 * between(4, 5), 3, 1};
    case 1:  // several blocks of channels and filters
      return {grid(3, 9), between(250, 600), between(250, 600), 1, between(1, 2)};
    case 2:  // many strips of pixels
      return {grid(30, 70), between(1, 20), between(1, 20), 2 * between(0, 1) + 1, between(1, 2)};
    case 3:  // zeros are skipped
      return {{between(1, 2), 4 * between(1, 4), 8}, 8 * between(1, 40), 64 * between(2, 5), 1, between(1, 2)};
    default:
      return {grid(1, 12), between(1, 70), between(1, 70), 2 * between(0, 3) + 1, between(1, 3)};
  }
}

}  // namespace

int main(int, char** arguments) {
  for (int number = 0; number < std::atoi(arguments[1]); ++number) {
    Threads pool(number % 3 ? between(1, 8) : between(9, 40));
    const Convolution shape = random_shape(number % 6);
    std::printf("%d threads, %dx%dx%dx%d to %d, size %d, stride %d\n", pool.count, shape.input.batch,
                shape.input.height, shape.input.width, shape.channels, shape.filters, shape.size, shape.stride);
    std::fflush(stdout);
    check_unit(pool, shape);
    check_momentum(pool, between(1, 100000));
    check_maps(pool, shape.input, shape.channels);
    const Convolution stem{shape.input, between(1, 4), between(1, 20), 2 * between(1, 3) + 1, between(1, 2)};
    check_products(pool, stem, number % 2 ? Arithmetic::kBfloat16 : Arithmetic::kFloat32, false);
    check_products(pool, shape, Arithmetic::kBfloat16, between(0, 1));
    check_int8(pool, between(1, 110), between(1, number % 2 ? 70 : 1100), between(1, number % 2 ? 1100 : 70));
    check_rounding_to_even(pool);
    check_attention(pool, {between(1, 3), between(1, 150), between(1, 3), between(1, 40)});
  }
}
