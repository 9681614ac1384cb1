// The innermost loop of a product on Intel's AMX, which multiplies tiles of 16 by 16 words.
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include "words.h"

namespace resnet::amx {

#ifdef __AMX_BF16__
constexpr bool kIsCompiled = true;
#else
constexpr bool kIsCompiled = false;
#endif
constexpr int kSide = 16, kRows = 2 * kSide;

// A process must ask Linux (5.16 or later) for the registers. If it may not have them, AVX-512 does the work.
inline bool is_usable() {
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  static const bool is_permitted = kIsCompiled && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return is_permitted;
}

// Other libraries give the registers shapes of their own, so they are held for one block only.
struct Registers {
  Registers();
  ~Registers();
};

// It reads kRows rows of the left side, however few of them count.
template <class Kind, int RowStep>
void multiply_tile(long rows, const Tile& tile, Lookahead& lookahead);

#ifdef __AMX_BF16__
inline Registers::Registers() {
  alignas(64) static constexpr struct {
    unsigned char palette = 1, unused[15] = {};
    unsigned short row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    unsigned char rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  } kShapes;
  _tile_loadconfig(&kShapes);
}

inline Registers::~Registers() { _tile_release(); }

template <class Kind, int RowStep>
void multiply_tile(long rows, const Tile& tile, Lookahead& lookahead) {
  constexpr long kLeftBytes = RowStep * sizeof(float), kRightBytes = kTileColumns * sizeof(float);
  alignas(64) float sums[kRows][kTileColumns];
  asm volatile("" ::: "memory");  // GCC does not know that loading a tile reads memory
  for (int first = 0; first < tile.columns; first += 2 * kSide) {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (long k = 0; k < tile.depth; k += kSide) {
      const float *left = tile.left + k, *right = tile.right + k * kTileColumns + first;
      _tile_loadd(4, left, kLeftBytes);
      _tile_loadd(5, left + kSide * RowStep, kLeftBytes);
      _tile_stream_loadd(6, right, kRightBytes);
      _tile_stream_loadd(7, right + kSide, kRightBytes);
      if constexpr (Kind::kScales) {
        _tile_dpbusd(0, 4, 6);
        _tile_dpbusd(1, 4, 7);
        _tile_dpbusd(2, 5, 6);
        _tile_dpbusd(3, 5, 7);
      } else {
        _tile_dpbf16ps(0, 4, 6);
        _tile_dpbf16ps(1, 4, 7);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
      }
      lookahead.fetch_some();
    }
    _tile_stored(0, sums[0] + first, kRightBytes);
    _tile_stored(1, sums[0] + first + kSide, kRightBytes);
    _tile_stored(2, sums[kSide] + first, kRightBytes);
    _tile_stored(3, sums[kSide] + first + kSide, kRightBytes);
  }
  for (int row = 0; Kind::kScales && row < rows; ++row) {
    const float *left = tile.left + row * RowStep + tile.depth, *right = tile.right + tile.depth * kTileColumns;
    for (int at = 0; at < tile.columns; at += kLanes)
      store(sums[row] + at, Kind::in_float(load(sums[row] + at), left, right + at));
  }
  finish_spilled(tile, sums, rows);
}
#endif

}  // namespace resnet::amx
