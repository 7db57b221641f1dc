// Which class sums a run of each format. See vector_loop.h for what `Isa` provides.
#pragma once

#include "vector_bytes.h"
#include "vector_sketch.h"

namespace ddpwatch::cpu {

constexpr unsigned kGroupRows = 8;  // unrolled, so that each row's permutation is a constant

// Calls `visit(Run{}, Decoder{})`, unless the format has no vector sketch.
template <class Isa, class Visitor>
DDPWATCH_INLINE void with_run(Format format, Visitor visit) {
  // clang-format off
  switch (format) {
    case Format::kFloat32:  return visit(FloatRun<Isa, Float32>{}, Float32{});
    case Format::kBFloat16: return visit(FloatRun<Isa, BFloat16>{}, BFloat16{});
    case Format::kFloat16:  return visit(FloatRun<Isa, Float16>{}, Float16{});
    case Format::kE8M0:     return visit(FloatRun<Isa, PowerOfTwo>{}, PowerOfTwo{});
    case Format::kE4M3:     return visit(Float8Run<Isa, E4M3>{}, E4M3{});
    case Format::kE4M3Fnuz: return visit(Float8Run<Isa, E4M3Fnuz>{}, E4M3Fnuz{});
    case Format::kE5M2:     return visit(Float8Run<Isa, E5M2>{}, E5M2{});
    case Format::kE5M2Fnuz: return visit(Float8Run<Isa, E5M2Fnuz>{}, E5M2Fnuz{});
    case Format::kInt8:     return visit(Integer8Run<Isa, Int8>{}, Int8{});
    case Format::kUInt8:    return visit(Integer8Run<Isa, UInt8>{}, UInt8{});
    default:                return;
  }
  // clang-format on
}

}  // namespace ddpwatch::cpu
