// Winograd's transforms. Correlation is the transpose of polynomial multiplication: evaluate, multiply, interpolate.
#pragma once

#include "vectors.h"

namespace resnet::winograd {

constexpr int kTile = 4, kPatch = kTile + 2;
constexpr double kPoints[kPatch - 1] = {0, 1, -1, 0.5, -2};  // with infinity; these round less than 0, 1, -1, 2, -2

template <int Outputs, int Inputs>
struct Transform {
  static constexpr int kOutputs = Outputs, kInputs = Inputs;
  double weights[Outputs][Inputs] = {};

  constexpr Transform<Inputs, Outputs> transposed() const {
    Transform<Inputs, Outputs> other;
    for (int row = 0; row < Outputs; ++row) {
      for (int column = 0; column < Inputs; ++column) other.weights[column][row] = weights[row][column];
    }
    return other;
  }
};

// A polynomial's value at each point.
template <int Coefficients>
constexpr Transform<kPatch, Coefficients> evaluation() {
  Transform<kPatch, Coefficients> transform;
  for (int point = 0; point < kPatch - 1; ++point) {
    double power = 1;
    for (double& weight : transform.weights[point]) weight = power, power *= kPoints[point];
  }
  transform.weights[kPatch - 1][Coefficients - 1] = 1;
  return transform;
}

// The coefficients of each point's Lagrange polynomial.
constexpr Transform<kPatch, kPatch> interpolation() {
  Transform<kPatch, kPatch> transform;
  for (int point = 0; point < kPatch; ++point) {
    double* polynomial = transform.weights[point];
    double divisor = polynomial[0] = 1;
    for (int root = 0; root < kPatch - 1; ++root) {
      if (root == point) continue;
      for (int power = kPatch - 1; power >= 0; --power) {
        polynomial[power] = (power ? polynomial[power - 1] : 0) - kPoints[root] * polynomial[power];
      }
      if (point < kPatch - 1) divisor *= kPoints[point] - kPoints[root];
    }
    for (int power = 0; power < kPatch; ++power) polynomial[power] /= divisor;
  }
  return transform;
}

constexpr auto kInput = interpolation();
constexpr auto kKernel = evaluation<3>();
constexpr auto kKernelGradient = kKernel.transposed();
constexpr auto kOutputGradient = evaluation<kTile>();
constexpr auto kOutput = kOutputGradient.transposed();

// Along one axis. Once unrolled, the weights are constants and those of zero cost nothing.
template <const auto& T, class Read, class Write>
__attribute__((always_inline)) inline void apply(Read read, Write write) {
  Vector inputs[T.kInputs];
#pragma GCC unroll 6
  for (int input = 0; input < T.kInputs; ++input) inputs[input] = read(input);
#pragma GCC unroll 6
  for (int output = 0; output < T.kOutputs; ++output) {
    Vector sum = -Vector{};  // adding to minus zero is exact, so the compiler drops it
#pragma GCC unroll 6
    for (int input = 0; input < T.kInputs; ++input) {
      if (const float weight = T.weights[output][input]) sum += weight * inputs[input];
    }
    write(output, sum);
  }
}

// Along both axes of a square, whose cells `read` and `write` take by number.
template <const auto& T, class Read, class Write>
__attribute__((always_inline)) inline void apply_to_square(Read read, Write write) {
  Vector halfway[T.kInputs][T.kOutputs];
  for (int y = 0; y < T.kInputs; ++y) {
    apply<T>([&](int x) { return read(y * T.kInputs + x); }, [&](int x, Vector value) { halfway[y][x] = value; });
  }
  for (int x = 0; x < T.kOutputs; ++x) {
    apply<T>([&](int y) { return halfway[y][x]; }, [&](int y, Vector value) { write(y * T.kOutputs + x, value); });
  }
}

}  // namespace resnet::winograd
