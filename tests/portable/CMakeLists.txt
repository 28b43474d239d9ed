cmake_minimum_required(VERSION 3.24)

get_filename_component(root ../.. ABSOLUTE)
include(${root}/packages/kernels-xpu/sycl.cmake)
project(kernels_portable LANGUAGES CXX)
include(${root}/common/cmake/LlmKernels.cmake)

# Width 64 claims few cores, so that small cases reach the kernels that a GPU keeps for large ones.
set(width "$ENV{LLM_KERNELS_SUB_GROUP}")
if(width EQUAL 64)
  set(cores 2)
else()
  set(cores 128)
endif()

string(REPLACE "," ";" patterns "$ENV{LLM_KERNELS_SOURCES}")
list(TRANSFORM patterns REPLACE ".+" "${root}/common/csrc/portable/\\0.cpp")
file(GLOB sources CONFIGURE_DEPENDS ${patterns} csrc/*.cpp)
llm_kernels_add_backend(kernels_portable PACKAGE kernels_portable SOURCES ${sources})
target_include_directories(kernels_portable PRIVATE ${root}/packages)
target_compile_definitions(kernels_portable PRIVATE LLM_KERNELS_CORES=${cores} LLM_KERNELS_XMX=0
                           LLM_KERNELS_MATRIX_UNIT=$ENV{LLM_KERNELS_MATRIX_UNIT})
set_target_properties(kernels_portable PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

# A kernel is compiled for the CPU when it is first launched, and only then.
llm_kernels_use_sycl(kernels_portable ${width} -fsycl-device-code-split=per_kernel)

# No test times the binding here.
target_compile_options(kernels_portable_binding PRIVATE -O0)
