# Compiles csrc/cuda as plain C++ against the headers in this directory.
# SANITIZERS is empty, "address,undefined" or "thread".
cmake_minimum_required(VERSION 3.24)
project(emulated_cuda LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

set(csrc ${CMAKE_CURRENT_SOURCE_DIR}/../../csrc)
file(GLOB_RECURSE kernels CONFIGURE_DEPENDS ${csrc}/cuda/*.cu)
file(GLOB runtime CONFIGURE_DEPENDS runtime/*.cpp)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
list(APPEND kernels faults.cpp)

pybind11_add_module(emulated_cuda NO_EXTRAS module.cpp ${runtime} ${kernels})
target_include_directories(emulated_cuda PRIVATE . ${csrc})
target_compile_definitions(emulated_cuda PRIVATE KANEXT_CUDA="the emulator")
# Kernels read shared memory through several types, as is usual in CUDA.
target_compile_options(emulated_cuda PRIVATE -g1 -fno-strict-aliasing -fcf-protection=none -Wall -Wno-unknown-pragmas)
set_source_files_properties(${runtime} PROPERTIES COMPILE_OPTIONS "-O3;-march=native")
# Without stack reuse, the operands of an incomplete wgmma outlive their scope, as registers do.
set(kernel_options -O1 -fstack-reuse=none)

if(SANITIZERS)
  string(REGEX MATCH "^[a-z]+" sanitizer ${SANITIZERS})
  if(sanitizer STREQUAL "address")  # optimising these checks takes longer than it saves
    list(APPEND kernel_options -O0)
  endif()
  list(APPEND kernel_options -fsanitize=${SANITIZERS} -fno-sanitize-recover=all)
  target_link_options(emulated_cuda PRIVATE -fsanitize=${SANITIZERS})
  target_compile_definitions(emulated_cuda PRIVATE
    $<IF:$<STREQUAL:${sanitizer},thread>,EMULATE_WITH_TSAN,EMULATE_WITH_ASAN>)
endif()
set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS "${kernel_options}")
