#include "attention.h"

#include <cmath>
#include <limits>

#include "gemm.h"
#include "scratch.h"
#include "transpose.h"

namespace resnet {
namespace {

constexpr long kQueries = 96;
thread_local Scratch scratch;

void copy_rows(const float* from, long from_step, float* to, long to_step, long rows, long width, float factor = 1) {
  for (long row = 0; row < rows; ++row) {
    for (long at = 0; at < width; at += kLineFloats) prefetch(from + (row + 8) * from_step + at);
#pragma omp simd
    for (long at = 0; at < width; ++at) to[row * to_step + at] = from[row * from_step + at] * factor;
  }
}

// One head of one image. A row of weights is padded to whole vectors, where the weights are 0.
class Head {
 public:
  Head(const Attention& shape, const float* qkv, long number)
      : arithmetic_(shape.arithmetic),
        tokens_(shape.tokens),
        width_(shape.width),
        padded_(round_up(tokens_, kLanes)),
        step_(shape.heads * width_),
        start_(number / shape.heads * tokens_ * step_),
        column_(number % shape.heads * width_),
        scale_(1 / std::sqrt(float(width_))),
        queries_(qkv + 3 * start_ + column_),
        matrix_floats_(std::max(packed_floats(width_ + kLanes, tokens_), packed_floats(tokens_ + kLanes, width_))),
        free_(scratch.floats(5 * matrix_floats_ + kQueries * (2 * padded_ + 3 * width_))) {}

  void attend(float* y) {
    const Matrix keys = packed_transpose(1), values = packed(2);
    float *q = take(kQueries * width_), *weights = take(kQueries * padded_), *out = take(kQueries * width_);
    for_each_queries([&](long first, long rows) {
      weigh(first, rows, keys, q, weights);
      multiply_alone({arithmetic_, {weights, padded_}, false, values, rows, {0, tokens_}, out});
      copy_rows(out, width_, y + start_ + first * step_ + column_, step_, rows, width_);
    });
  }

  // With p the weights and dp = dy v^T, the scores' gradient is p * (dp - sum(p * dp)).
  void differentiate(const float* dy, float* d_qkv) {
    const Matrix keys = packed_transpose(1), values = packed_transpose(2), key_rows = packed(1);
    float *d_keys = take(matrix_floats_), *d_values = take(matrix_floats_);
    float *weights = take(kQueries * padded_), *d_scores = take(kQueries * padded_);
    float *q = take(kQueries * width_), *d_out = take(kQueries * width_), *dq = take(kQueries * width_);
    float* d_queries = d_qkv + 3 * start_ + column_;
    for_each_queries([&](long first, long rows) {
      const auto add_to = [&](float* sum, const float* left, const float* right) {
        multiply_alone({arithmetic_,
                        {left, padded_},
                        true,
                        {right, width_},
                        tokens_,
                        {0, rows},
                        sum,
                        nullptr,
                        {first ? sum : nullptr}});
      };
      weigh(first, rows, keys, q, weights);
      copy_rows(dy + start_ + first * step_ + column_, step_, d_out, width_, rows, width_);
      add_to(d_values, weights, d_out);
      multiply_alone({arithmetic_, {d_out, width_}, false, values, rows, {0, width_}, d_scores});
      for (long row = 0; row < rows; ++row) through_softmax(weights + row * padded_, d_scores + row * padded_);
      add_to(d_keys, d_scores, q);
      multiply_alone({arithmetic_, {d_scores, padded_}, false, key_rows, rows, {0, tokens_}, dq});
      copy_rows(dq, width_, d_queries + 3 * first * step_, 3 * step_, rows, width_, scale_);
    });
    copy_rows(d_keys, width_, d_queries + step_, 3 * step_, tokens_, width_);
    copy_rows(d_values, width_, d_queries + 2 * step_, 3 * step_, tokens_, width_);
  }

 private:
  template <class Visit>
  void for_each_queries(Visit visit) const {
    for (long first = 0; first < tokens_; first += kQueries) visit(first, std::min(kQueries, tokens_ - first));
  }

  float* take(long floats) { return (free_ += floats) - floats; }

  // `part` is 1 for the keys and 2 for the values.
  Matrix packed(int part) {
    float* to = take(matrix_floats_);
    pack(arithmetic_, queries_ + part * step_, 3 * step_, tokens_, {0, width_}, to);
    return packed_matrix(to, packed_depth(arithmetic_, tokens_), width_);
  }

  Matrix packed_transpose(int part) {
    float* to = take(matrix_floats_);
    copy_rows(queries_ + part * step_, 3 * step_, free_, width_, tokens_, width_);  // which fetches ahead
    transpose(free_, width_, tokens_, width_, free_ + matrix_floats_, tokens_);
    pack(arithmetic_, free_ + matrix_floats_, tokens_, width_, {0, tokens_}, to);
    return packed_matrix(to, packed_depth(arithmetic_, width_), padded_);
  }

  void weigh(long first, long rows, const Matrix& keys, float* q, float* weights) const {
    copy_rows(queries_ + 3 * first * step_, 3 * step_, q, width_, rows, width_, scale_);
    multiply_alone({arithmetic_, {q, width_}, false, keys, rows, {0, width_}, weights});
    for (long row = 0; row < rows; ++row) softmax(weights + row * padded_);
  }

  void softmax(float* row) const {
    const long length = padded_;
    std::fill(row + tokens_, row + length, -std::numeric_limits<float>::infinity());
    Vector most = load(row), sums = {};
    for (long at = kLanes; at < length; at += kLanes) most = load(row + at) > most ? load(row + at) : most;
    float largest = most[0], sum = 0;
    for (int lane = 1; lane < kLanes; ++lane) largest = std::max(largest, most[lane]);
    for (long at = 0; at < length; at += kLanes) {
      const Vector weights = exp_of_negative(load(row + at) - largest);
      store(row + at, weights), sums += weights;
    }
    for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
    for (long at = 0; at < length; at += kLanes) store(row + at, load(row + at) * (1 / sum));
  }

  void through_softmax(const float* weights, float* gradients) const {
    const long length = padded_;
    float mean = 0;
#pragma omp simd reduction(+ : mean)
    for (long at = 0; at < length; ++at) mean += weights[at] * gradients[at];
#pragma omp simd
    for (long at = 0; at < length; ++at) gradients[at] = weights[at] * (gradients[at] - mean);
  }

  const Arithmetic arithmetic_;
  const long tokens_, width_, padded_, step_, start_, column_;
  const float scale_;
  const float* const queries_;
  const long matrix_floats_;
  float* free_;
};

}  // namespace

void attend(ThreadPool& pool, const Attention& shape, const float* qkv, float* y) {
  pool.for_each_allocating(shape.batch * shape.heads, [&](long number) { Head(shape, qkv, number).attend(y); });
}

void attention_gradient(ThreadPool& pool, const Attention& shape, const float* qkv, const float* dy, float* d_qkv) {
  pool.for_each_allocating(shape.batch * shape.heads,
                           [&](long number) { Head(shape, qkv, number).differentiate(dy, d_qkv); });
}

}  // namespace resnet
