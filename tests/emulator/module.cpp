// The CUDA half of kanext._native, over the emulator.

#include "cuda/bindings.h"
#include "cuda_runtime.h"
#include "faults.h"

PYBIND11_MODULE(emulated_cuda, module) {
  using pybind11::arg;
  kanext::bind_cuda(module);
  module.def("configure", emulator::configure,
             arg("multiprocessor_count") = emulator::kDefaultMultiprocessorCount,
             arg("shared_bytes") = emulator::kMaxSharedBytes);
  pybind11::module_ faults = module.def_submodule("faults");
  faults.def("run_exchange", emulator::run_exchange, arg("fault") = "", arg("block_count") = 1,
             arg("thread_count") = 256, arg("shared_bytes") = 256 * sizeof(float));
  faults.def("run_mma", emulator::run_mma, arg("fault") = "", arg("initial_sum") = 0.0f);
  faults.def("run_wgmma", emulator::run_wgmma, arg("fault") = "");
}
