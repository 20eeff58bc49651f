// Kernels with planted faults, to show that the emulator catches each kind. Each function plants
// the fault with that name, or none for "", and returns the mean of the threads' results.
#pragma once

#include <string_view>

namespace emulator {

// Threads exchange values through shared memory. The result is 1.
double run_exchange(std::string_view fault, int block_count, int thread_count, int shared_bytes);
// A sparse TF32 mma.sync on a tile from cp.async. The result is initial_sum + 24.
double run_mma(std::string_view fault, float initial_sum);
// A cluster of two blocks multiplies three multicast stages with wgmma. The result is 288.
double run_wgmma(std::string_view fault);

}  // namespace emulator
