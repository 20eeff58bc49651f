add_library(kanext_cuda STATIC
  tensor/forward.cu tensor/input_gradient.cu tensor/parameter_gradients.cu
  expand.cu gather.cu images.cu passes.cu reduce.cu)
target_compile_features(kanext_cuda PRIVATE cuda_std_17)
target_include_directories(kanext_cuda PRIVATE .)
target_compile_definitions(kanext_cuda INTERFACE KANEXT_CUDA="${KANEXT_CUDA_ARCHITECTURES}")

string(REPLACE " " ";" architectures "${KANEXT_CUDA_ARCHITECTURES}")
set_target_properties(kanext_cuda PROPERTIES
  CUDA_ARCHITECTURES "${architectures}"
  CUDA_RUNTIME_LIBRARY Static  # the module then loads on machines without CUDA
  CUDA_VISIBILITY_PRESET hidden)
