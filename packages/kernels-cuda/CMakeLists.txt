cmake_minimum_required(VERSION 3.24)

# CUDAARCHS is read on every run, so that a reused build folder follows it. A plain number gives
# machine code and PTX. 90 and 90a mean the same: sm_90a for csrc/sm90, and sm_90 for the rest.
string(REPLACE 90a 90 CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}")
list(REMOVE_DUPLICATES CMAKE_CUDA_ARCHITECTURES)
if(NOT CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 80-real 86-real 89-real 90-real 100-real 120)
endif()

project(kernels_cuda LANGUAGES CXX CUDA)
include(common/cmake/LlmKernels.cmake)

# kernels-cuda12 is built from this file too.
set(package kernels_cuda)
if(SKBUILD_PROJECT_NAME MATCHES "cuda12$")
  set(package kernels_cuda12)
  if(NOT CMAKE_CUDA_COMPILER_VERSION MATCHES "^12[.]")
    message(FATAL_ERROR "kernels-cuda12 needs nvcc 12, not ${CMAKE_CUDA_COMPILER_VERSION}. "
                        "Set CUDACXX, or run: nox -s build-cuda12")
  endif()
endif()

file(GLOB_RECURSE portable CONFIGURE_DEPENDS common/csrc/portable/*.cpp)
list(FILTER portable EXCLUDE REGEX /portable/lora/) # csrc/kernels has LoRA's tuned tier
file(GLOB own CONFIGURE_DEPENDS csrc/*.cu csrc/attention/*.cu csrc/kernels/*.cu
     csrc/linear/*.cu csrc/experts/*.cu)
set_source_files_properties(${portable} PROPERTIES LANGUAGE CUDA)
llm_kernels_add_backend(kernels_cuda PACKAGE ${package} SOURCES ${portable} ${own})
set_target_properties(kernels_cuda PROPERTIES OUTPUT_NAME ${package})

# A static runtime and no libcuda: the library then needs nothing but torch and the driver.
set_target_properties(kernels_cuda PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static)
target_compile_options(kernels_cuda PRIVATE --expt-relaxed-constexpr -Xfatbin=-compress-all)

list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^([0-9]+).*" "sm_\\1" OUTPUT_VARIABLE names)

file(GLOB sm90 CONFIGURE_DEPENDS csrc/sm90/*.cu)
if(sm90 AND sm_90 IN_LIST names)
  add_library(kernels_sm90 OBJECT ${sm90})
  foreach(property INCLUDE_DIRECTORIES COMPILE_OPTIONS CUDA_RUNTIME_LIBRARY
                   CUDA_VISIBILITY_PRESET POSITION_INDEPENDENT_CODE)
    get_target_property(value kernels_cuda ${property})
    set_target_properties(kernels_sm90 PROPERTIES ${property} "${value}")
  endforeach()
  set_target_properties(kernels_sm90 PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(kernels_sm90 PRIVATE -std=c++17 -gencode=arch=compute_90a,code=sm_90a)
  target_sources(kernels_cuda PRIVATE $<TARGET_OBJECTS:kernels_sm90>)
endif()

list(JOIN names " " names)
set_source_files_properties(
  csrc/runtime.cu PROPERTIES COMPILE_DEFINITIONS "LLM_KERNELS_CUDA_ARCHITECTURES=\"${names}\"")

# What probe() must know without loading the library.
list(JOIN CMAKE_CUDA_ARCHITECTURES " " targets)
file(WRITE "${CMAKE_BINARY_DIR}/build.json"
     "{\"cuda\": \"${CMAKE_CUDA_COMPILER_VERSION}\", \"architectures\": \"${names}\", "
     "\"targets\": \"${targets}\"}\n")
install(FILES "${CMAKE_BINARY_DIR}/build.json" DESTINATION ${package})
