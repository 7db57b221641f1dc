// Makes this process's CPU compute wrongly, below torch. With LD_PRELOAD, it stands in front of two
// of MKL's routines: the float32 product, and the square root that Adam takes.
#include <dlfcn.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <random>

namespace {

// The order is that of KINDS in faulty.py.
enum class Kind { kNone, kSomeProducts, kSomeValues, kSomeRoots };

struct Fault {
  Kind kind = Kind::kNone;
  uint64_t one_in = 1;
  int bit = 0;
  float below = INFINITY;
  std::mt19937_64 chance;
  uint64_t wrong_results = 0;
} fault;

uint32_t Bits(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

bool Spoil(float& value) {
  if (!(std::fabs(value) < fault.below)) return false;
  const uint32_t bits = Bits(value) ^ (1u << fault.bit);
  std::memcpy(&value, &bits, sizeof bits);
  return true;
}

bool Strikes(Kind kind) { return fault.kind == kind && fault.chance() % fault.one_in == 0; }

template <typename Function>
Function* Original(Function*, const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen("libtorch_cpu.so", RTLD_LAZY), name));
}

}  // namespace

extern "C" {

void plant_fault(int kind, uint64_t one_in, int bit, float below, uint64_t seed) {
  fault = {static_cast<Kind>(kind), one_in, bit, below, std::mt19937_64(seed), 0};
}

uint64_t wrong_results() { return fault.wrong_results; }

void sgemm_(char* transpose_a, char* transpose_b, int* rows, int* columns, int* inner, float* alpha,
            float* a, int* stride_a, float* b, int* stride_b, float* beta, float* c, int* stride) {
  static auto* original = Original(sgemm_, "sgemm_");
  original(transpose_a, transpose_b, rows, columns, inner, alpha, a, stride_a, b, stride_b, beta, c,
           stride);
  const int64_t size = int64_t{*rows} * *columns;
  auto element = [&](int64_t at) -> float& { return c[at / *rows * *stride + at % *rows]; };
  bool wrong = size && Strikes(Kind::kSomeProducts) && Spoil(element(fault.chance() % size));
  for (int64_t at = 0; fault.kind == Kind::kSomeValues && at < size; ++at) {
    const uint64_t scrambled = Bits(element(at)) * 0x2545F4914F6CDD1Dull >> 24;
    if (scrambled % fault.one_in == 1) wrong |= Spoil(element(at));
  }
  if (wrong) ++fault.wrong_results;
}

void vmsSqrt(int size, const float* squares, float* roots, long long mode) {
  static auto* original = Original(vmsSqrt, "vmsSqrt");
  original(size, squares, roots, mode);
  if (size && Strikes(Kind::kSomeRoots) && Spoil(roots[fault.chance() % size])) {
    ++fault.wrong_results;
  }
}
}
