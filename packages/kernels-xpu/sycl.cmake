# Include before project(): it chooses the compiler. The tests' SYCL library shares these settings.

if(NOT DEFINED ENV{CXX})
  set(ENV{CXX} icpx)
endif()

# Compiles and links `target` as SYCL, with sub-groups of `width` and any further flags.
function(llm_kernels_use_sycl target width)
  if(NOT CMAKE_CXX_COMPILER_ID STREQUAL IntelLLVM)
    message(FATAL_ERROR "SYCL needs icpx, not ${CMAKE_CXX_COMPILER}. Source oneAPI's setvars.sh.")
  endif()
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
