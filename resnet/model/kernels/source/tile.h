// The innermost loop of a product: a tile of sums that stays in registers.
#pragma once

#include "epilogue.h"

namespace resnet {

constexpr int kTileVectors = kLanes == 16 ? 4 : 2;
constexpr int kTileColumns = kTileVectors * kLanes;
constexpr int kTileRows = 6;  // three quarters of the registers hold sums

// Memory that the next block will read. Fetching a little of it between sums hides its latency.
class Lookahead {
 public:
  void clear() { count_ = next_ = 0, at_ = end_ = nullptr; }

  void add(const float* begin, long floats) {
    if (count_ && spans_[count_ - 1].end == begin) {
      spans_[count_ - 1].end += floats;
    } else if (count_ < kMostSpans) {
      spans_[count_++] = {begin, begin + floats};
    }
  }

  void fetch_some() {
    if (at_ >= end_) {
      if (next_ == count_) return;
      at_ = spans_[next_].begin, end_ = spans_[next_++].end;
    }
    for (int line = 0; line < kTileVectors; ++line, at_ += kLineFloats) prefetch(at_);
  }

 private:
  static constexpr int kMostSpans = 1024;
  struct {
    const float *begin, *end;
  } spans_[kMostSpans];
  int count_ = 0, next_ = 0;
  const float *at_ = nullptr, *end_ = nullptr;
};

struct Tile {
  const float* left;
  const float* right;           // `depth` rows of kTileColumns
  long depth;                   // in words
  float* const* results;        // a pointer for each row
  const float* const* addends;  // the same, or null
  long column, columns;
  const float* bias;  // by column, or null
  Function function;
};

// For a tile at the edge, or one whose function needs the registers.
__attribute__((noinline)) inline void finish_spilled(const Tile tile, const float (*sums)[kTileColumns], int rows) {
  const auto finish = [&](Function function, long columns) __attribute__((always_inline)) {
    for (int row = 0; row < rows; ++row) {
      for (long done = 0; done < columns; done += kLanes) {
        const long at = tile.column + done, rest = columns - done;
        Vector sum = load(sums[row] + done);
        if (tile.bias) sum += load(tile.bias + at, rest);
        if (tile.addends) sum += load(tile.addends[row] + at, rest);
        store(tile.results[row] + at, applied(function, sum), rest);
      }
    }
  };
  // With constants, the compiler leaves out the branches.
  if (tile.columns < kTileColumns) return finish(tile.function, tile.columns);
  if (tile.function == Function::kGelu) return finish(Function::kGelu, kTileColumns);
  if (tile.function == Function::kGeluTanh) return finish(Function::kGeluTanh, kTileColumns);
  finish(tile.function == Function::kRelu ? Function::kRelu : Function::kNone, kTileColumns);
}

// Word (row, k) of the left side is at row * RowStep + k * DepthStep. `Kind` is one of words.h.
template <class Kind, int Rows, int Vectors, int RowStep, int DepthStep>
void multiply_tile(const Tile& tile, Lookahead& lookahead) {
  constexpr int kStepsPerFetch = 8;
  Vector sums[Rows][Vectors] = {};
  const float *left = tile.left, *right = tile.right;
  const auto each = [&](auto visit) __attribute__((always_inline)) {
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
      for (int part = 0; part < Vectors; ++part) visit(sums[row][part], row, part * kLanes);
    }
  };
  const auto step = [&]() __attribute__((always_inline)) {
    each([&](Vector& sum, int row, int at) { sum = Kind::add_products(sum, left + row * RowStep, load(right + at)); });
    left += DepthStep, right += kTileColumns;
  };
  for (long round = 0; round < tile.depth / kStepsPerFetch; ++round) {
    if (round < Rows) {
      for (int line = 0; line < kTileColumns; line += kLineFloats) {
        prefetch(tile.results[round] + tile.column + line);
        if (tile.addends) prefetch(tile.addends[round] + tile.column + line);
      }
    }
    lookahead.fetch_some();
    if (Kind::kPerWord > 1) lookahead.fetch_some();
#pragma GCC unroll 2
    for (int k = 0; k < kStepsPerFetch; ++k) step();
  }
  for (long k = 0; k < tile.depth % kStepsPerFetch; ++k) step();

  const long column = tile.column;
  float* const* const results = tile.results;
  const float* const* const addends = tile.addends;
  each([&](Vector& sum, int row, int at) { sum = Kind::in_float(sum, left + row * RowStep, right + at); });
  if (tile.columns == Vectors * kLanes && !is_gelu(tile.function)) {
    if (const float* bias = tile.bias) each([&](Vector& sum, int, int at) { sum += load(bias + column + at); });
    if (addends) each([&](Vector& sum, int row, int at) { sum += load(addends[row] + column + at); });
    if (tile.function == Function::kRelu) each([](Vector& sum, int, int) { sum = rectified(sum); });
    each([&](Vector& sum, int row, int at) { store(results[row] + column + at, sum); });
    return;
  }
  float spilled[Rows][kTileColumns];
  each([&](Vector& sum, int row, int at) { store(spilled[row] + at, sum); });
  finish_spilled(tile, spilled, Rows);
}

template <class Kind, int RowStep, int DepthStep, int MostRows = kTileRows>
void multiply_rows(long rows, const Tile& tile, Lookahead& lookahead) {
  if (rows >= kTileRows && tile.columns <= kLanes) {  // as attention has, with 257 tokens
    multiply_tile<Kind, kTileRows, 1, RowStep, DepthStep>(tile, lookahead);
  } else if (rows >= MostRows) {
    multiply_tile<Kind, MostRows, kTileVectors, RowStep, DepthStep>(tile, lookahead);
  } else if constexpr (MostRows > 1) {
    multiply_rows<Kind, RowStep, DepthStep, MostRows - 1>(rows, tile, lookahead);
  }
}

}  // namespace resnet
