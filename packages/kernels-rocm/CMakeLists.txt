cmake_minimum_required(VERSION 3.24)

# Read on every run, so that a reused build folder follows it.
string(REGEX MATCHALL "[^;, ]+" CMAKE_HIP_ARCHITECTURES "$ENV{PYTORCH_ROCM_ARCH}")
if(NOT CMAKE_HIP_ARCHITECTURES)
  set(CMAKE_HIP_ARCHITECTURES gfx90a gfx942 gfx950 gfx1100 gfx1101 gfx1150 gfx1151 gfx1200 gfx1201)
endif()

if(DEFINED ENV{ROCM_PATH})
  set(CMAKE_HIP_COMPILER "$ENV{ROCM_PATH}/llvm/bin/clang++")
  set(CMAKE_HIP_COMPILER_ROCM_ROOT "$ENV{ROCM_PATH}")
endif()

project(kernels_rocm LANGUAGES CXX HIP)
include(common/cmake/LlmKernels.cmake)

file(READ "${CMAKE_HIP_COMPILER_ROCM_ROOT}/include/hip/hip_version.h" header)
string(REGEX MATCH "HIP_VERSION_MAJOR ([0-9]+).*HIP_VERSION_MINOR ([0-9]+)" _ "${header}")
set(hip ${CMAKE_MATCH_1}.${CMAKE_MATCH_2})
if(hip VERSION_LESS 7)
  # Only a torch that was itself compiled with an older HIP has a use for it.
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "import torch; print(torch.version.hip)"
                  OUTPUT_VARIABLE torch_hip)
  if(NOT torch_hip MATCHES "^${CMAKE_MATCH_1}[.]")
    message(FATAL_ERROR "No supported torch could load this wheel: ${CMAKE_HIP_COMPILER_ROCM_ROOT} "
                        "has HIP ${hip}, and torch 2.10 and later have HIP 7. "
                        "Set ROCM_PATH to ROCm 7 or later.")
  endif()
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS common/csrc/portable/*.cpp csrc/*.cpp)
set_source_files_properties(${sources} PROPERTIES LANGUAGE HIP)
llm_kernels_add_backend(kernels_rocm PACKAGE kernels_rocm SOURCES ${sources})

# Exact fp8 codes need a correctly rounded division and denormals.
set_target_properties(kernels_rocm PROPERTIES HIP_STANDARD 17)
target_compile_options(kernels_rocm PRIVATE -fhip-fp32-correctly-rounded-divide-sqrt
                                            -fno-gpu-flush-denormals-to-zero)

# Inline everything, as hipcc does: a lambda left as a call keeps what it captures in scratch memory.
target_compile_options(kernels_rocm PRIVATE "SHELL:-mllvm -amdgpu-early-inline-all=true"
                                            "SHELL:-mllvm -amdgpu-function-calls=false")

# ROCm's clang may be set up to add an rpath to its own HIP runtime, which is not torch's.
target_link_options(kernels_rocm PRIVATE -fno-rtlib-add-rpath)

list(JOIN CMAKE_HIP_ARCHITECTURES " " names)
set_source_files_properties(
  csrc/runtime.cpp PROPERTIES COMPILE_DEFINITIONS "LLM_KERNELS_ROCM_ARCHITECTURES=\"${names}\"")

# What probe() must know without loading the library.
file(WRITE "${CMAKE_BINARY_DIR}/build.json"
     "{\"hip\": \"${hip}\", \"architectures\": \"${names}\"}\n")
install(FILES "${CMAKE_BINARY_DIR}/build.json" DESTINATION kernels_rocm)
