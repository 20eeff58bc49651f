cmake_minimum_required(VERSION 3.24)
project(kanext LANGUAGES CXX)

set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
# NO_EXTRAS: link-time optimisation would inline across instruction sets.
pybind11_add_module(_native NO_EXTRAS csrc/bindings.cpp)

add_subdirectory(csrc/cpu)
target_link_libraries(_native PRIVATE kanext_cpu)

# setup.py sets this, to such as "80-real 90", where it finds nvcc.
if(KANEXT_CUDA_ARCHITECTURES)
  enable_language(CUDA)
  add_subdirectory(csrc/cuda)
  target_link_libraries(_native PRIVATE kanext_cuda)
endif()
