cmake_minimum_required(VERSION 3.21)
project(kernels_cpu LANGUAGES CXX)
include(common/cmake/LlmKernels.cmake)

file(GLOB once CONFIGURE_DEPENDS csrc/*.cpp)
llm_kernels_add_backend(kernels_cpu PACKAGE kernels_cpu SOURCES ${once})
target_compile_options(kernels_cpu PRIVATE -Wall -Wextra $<$<CONFIG:Release>:-O2>)
target_link_libraries(kernels_cpu PRIVATE llm_kernels::torch)

# Compiles csrc/kernels into the namespace `isa`, on the primitives of simd/`header`, with the
# compiler flags that follow.
function(add_instruction_set isa header)
  set(target kernels_cpu_${isa})
  file(GLOB kernels CONFIGURE_DEPENDS csrc/kernels/*.cpp)
  add_library(${target} OBJECT ${kernels})
  target_include_directories(${target} PRIVATE csrc common/csrc)
  target_compile_definitions(${target} PRIVATE LLM_KERNELS_ISA=${isa}
                                               LLM_KERNELS_ISA_HEADER="simd/${header}")
  # Results are specified to the bit, so the compiler may not fuse a product into a sum.
  target_compile_options(${target} PRIVATE ${ARGN} -ffp-contract=off -fno-fast-math -Wall -Wextra)
  set_target_properties(
    ${target}
    PROPERTIES CXX_STANDARD 17
               CXX_STANDARD_REQUIRED ON
               POSITION_INDEPENDENT_CODE ON
               CXX_VISIBILITY_PRESET hidden
               INTERPROCEDURAL_OPTIMIZATION OFF)
  target_sources(kernels_cpu PRIVATE $<TARGET_OBJECTS:${target}>)
  add_custom_command(
    TARGET kernels_cpu
    PRE_LINK
    COMMAND "${CMAKE_COMMAND}" "-DNM=${CMAKE_NM}" -DISA=${isa}
            "-DOBJECTS=$<TARGET_OBJECTS:${target}>" -P
            "${CMAKE_CURRENT_SOURCE_DIR}/cmake/CheckSymbols.cmake"
    VERBATIM)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_instruction_set(baseline neon.h -DLLM_KERNELS_BASELINE)
else()
  add_instruction_set(baseline baseline.h -DLLM_KERNELS_BASELINE)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  add_instruction_set(avx2 avx2.h -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 avx512.h -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
endif()
