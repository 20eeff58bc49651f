// Instructions that the lanes of a warp execute together.
#pragma once

#include "threads.h"

namespace emulator {

template <class Operands>
using Lanes = Operands* const*;  // each lane's operands

using Handler = void (*)(Lanes<void>);

// Waits for the warp's other lanes, which must pass the same `name` and `immediate`. The last lane
// to arrive calls `handler` unless it is null, and returns true before the others continue. This
// orders no memory.
bool converge_warp(const char* name, uint64_t immediate = 0, Handler handler = nullptr,
                   void* operands = nullptr);

template <auto kHandler, class Operands>
bool execute_in_warp(const char* name, uint64_t immediate, Operands& operands) {
  const Handler handler = [](Lanes<void> lanes) {
    kHandler(reinterpret_cast<Lanes<Operands>>(lanes));
  };
  return converge_warp(name, immediate, handler, &operands);
}

}  // namespace emulator
