// Included before each source, it lets a processor with only AVX2 run the code for AVX-512 and AMX.
// With NO_AMX in the environment, the tiles are refused, as an old Linux would do.
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cassert>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#define __AVX512F__ 1
#define __AVX512VNNI__ 1
#define __AVX512BF16__ 1
#define __AMX_BF16__ 1

namespace emulated {

union Register {
  __m512 vector;
  float floats[16];
  int32_t integers[16];
  uint32_t words[16];
  uint16_t halves[32];
  uint8_t bytes[64];
};
#define EMULATED __attribute__((noinline, no_sanitize("address", "undefined"))) inline

EMULATED Register add_bfloat16(Register sum, const Register& left, const Register& right) {
  Register wide[4];
  for (int at = 0; at < 16; ++at) {
    wide[0].words[at] = left.words[at] << 16, wide[1].words[at] = left.words[at] & 0xffff0000;
    wide[2].words[at] = right.words[at] << 16, wide[3].words[at] = right.words[at] & 0xffff0000;
  }
  return {sum.vector + wide[1].vector * wide[3].vector + wide[0].vector * wide[2].vector};
}

EMULATED Register add_int8(Register sum, const Register& left, const Register& right) {
  for (int at = 0; at < 64; ++at) sum.integers[at / 4] += left.bytes[at] * int8_t(right.bytes[at]);
  return sum;
}

EMULATED Register narrow(const Register& high, const Register& low) {
  Register result;
  for (int at = 0; at < 32; ++at) {
    const uint32_t bits = (at < 16 ? low : high).words[at % 16];
    result.halves[at] = (bits << 1) > 0xff000000 ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  return result;
}

EMULATED Register permute(const Register& places, const Register& values) {
  Register result;
  for (int at = 0; at < 32; ++at) result.halves[at] = values.halves[places.halves[at] % 32];
  return result;
}

EMULATED Register root(Register values) {
  for (float& value : values.floats) value = __builtin_sqrtf(value);
  return values;
}

inline thread_local Register tiles[8][16];
inline thread_local bool is_configured = false;

inline void move(void* to, long to_step, const void* from, long from_step) {
  assert(is_configured);
  for (int row = 0; row < 16; ++row) std::memcpy((char*)to + row * to_step, (const char*)from + row * from_step, 64);
}

template <auto Add>
EMULATED void multiply(int sum, int left, int right) {
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 16; ++k) {
      Register spread;
      for (uint32_t& word : spread.words) word = tiles[left][row].words[k];
      tiles[sum][row] = Add(tiles[sum][row], spread, tiles[right][k]);
    }
  }
}

}  // namespace emulated

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stream_loadd
#undef _tile_stored
#undef _tile_dpbusd
#undef _tile_dpbf16ps
#define REGISTER(x) (emulated::Register{__m512(x)})
#define _mm512_dpbf16_ps(s, a, b) emulated::add_bfloat16(REGISTER(s), REGISTER(a), REGISTER(b)).vector
#define _mm512_dpbusd_epi32(s, a, b) emulated::add_int8(REGISTER(s), REGISTER(a), REGISTER(b)).vector
#define _mm512_cvtne2ps_pbh(a, b) emulated::narrow(REGISTER(a), REGISTER(b)).vector
#define _mm512_permutexvar_epi16(a, b) emulated::permute(REGISTER(a), REGISTER(b)).vector
#define _tile_loadconfig(shapes) (void(shapes), emulated::is_configured = true)
#define _tile_release() (emulated::is_configured = false)
#define _tile_zero(t) std::memset(emulated::tiles[t], 0, sizeof emulated::tiles[t])
#define _tile_loadd(t, from, step) emulated::move(emulated::tiles[t], 64, from, step)
#define _tile_stream_loadd _tile_loadd
#define _tile_stored(t, to, step) emulated::move(to, step, emulated::tiles[t], 64)
#define _tile_dpbusd emulated::multiply<emulated::add_int8>
#define _tile_dpbf16ps emulated::multiply<emulated::add_bfloat16>
#define syscall(...) (std::getenv("NO_AMX") ? -1 : 0)
#define asm(...)  // a register is too narrow for the barriers against the compiler
#define _mm512_sqrt_ps(x) emulated::root(REGISTER(x)).vector
