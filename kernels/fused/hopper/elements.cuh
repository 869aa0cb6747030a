// The types that ELEMENT may name. All arithmetic on them is in float32.
#pragma once
#include "ptx.cuh"

struct Float32 {
  using Bits = float;
  static DEVICE float widen(float bits) { return bits; }
  static DEVICE float2 pack(float a, float b) { return {a, b}; }
  static DEVICE float4 pack(float4 v) { return v; }
};

struct Float16 {
  using Bits = unsigned short;
  static DEVICE float widen(Bits bits) { return from_half(bits); }
  static DEVICE unsigned pack(float a, float b) { return to_halves(a, b); }
  static DEVICE uint2 pack(float4 v) { return {pack(v.x, v.y), pack(v.z, v.w)}; }
};

struct Bfloat16 {
  using Bits = unsigned short;
  static DEVICE float widen(Bits bits) { return __int_as_float(bits << 16); }
  static DEVICE unsigned pack(float a, float b) { return to_bfloats(a, b); }
  static DEVICE uint2 pack(float4 v) { return {pack(v.x, v.y), pack(v.z, v.w)}; }
};

using Element = ELEMENT::Bits;
