#pragma once

struct __half {
  __half() = default;
  __half(float value) : value(value) {}
  operator float() const { return value; }

  _Float16 value;
};

inline __half __ushort_as_half(unsigned short bits) { return __builtin_bit_cast(__half, bits); }
