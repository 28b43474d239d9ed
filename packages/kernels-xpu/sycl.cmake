# Include before project(): it chooses the compiler. The tests' SYCL library shares these settings.

if(NOT DEFINED ENV{CXX})
  set(ENV{CXX} icpx)
endif()

# Sets `result` to the year of the oneAPI whose runtime the compiler builds for.
function(llm_kernels_find_sycl_runtime result)
  if(NOT CMAKE_CXX_COMPILER_ID STREQUAL IntelLLVM)
    message(FATAL_ERROR "SYCL needs icpx, not ${CMAKE_CXX_COMPILER}. Source oneAPI's setvars.sh.")
  endif()
  execute_process(
    COMMAND "${CMAKE_CXX_COMPILER}" -fsycl -fsycl-device-only -E -dM -include sycl/version.hpp
            -xc++ /dev/null
    OUTPUT_VARIABLE macros COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCH "__LIBSYCL_MAJOR_VERSION ([0-9]+)" _ "${macros}")
  if(CMAKE_MATCH_1 LESS 8)
    message(FATAL_ERROR "No supported torch could load this wheel: ${CMAKE_CXX_COMPILER} builds for "
                        "libsycl.so.${CMAKE_MATCH_1}. torch 2.10 to 2.12 need oneAPI 2025, and "
                        "later ones oneAPI 2026.")
  endif()
  string(SUBSTRING "${CMAKE_CXX_COMPILER_VERSION}" 0 4 year)
  if(CMAKE_MATCH_1 EQUAL 9 AND year LESS 2026) # as the compiler that nox fetches
    set(year 2026)
  endif()
  set(${result} ${year} PARENT_SCOPE)
endfunction()

# Compiles and links `target` as SYCL, with sub-groups of `width` and any further flags.
function(llm_kernels_use_sycl target width)
  # icpx defaults to fast maths, and devices to an approximate division. fp8 codes allow neither.
  # It would also turn memcpy into a call to Intel's own runtime, which torch need not bring.
  set(host_flags -fp-model=precise -no-intel-lib)
  set(flags -fsycl ${host_flags} -foffload-fp32-prec-div -fno-sycl-id-queries-fit-in-int
            -fno-sycl-instrument-device-code ${ARGN})
  target_compile_options(${target} PRIVATE ${flags})
  target_compile_options(${target}_binding PRIVATE ${host_flags})
  target_link_options(${target} PRIVATE ${flags})
  target_compile_definitions(${target} PRIVATE LLM_KERNELS_SUB_GROUP=${width})
endfunction()
