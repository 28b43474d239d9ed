cmake_minimum_required(VERSION 3.24)

include(sycl.cmake)
project(kernels_xpu LANGUAGES CXX)
llm_kernels_find_sycl_runtime(runtime)
include(common/cmake/LlmKernels.cmake)

# Read on every run, so that a reused build folder follows it.
set(architectures "$ENV{TORCH_XPU_ARCH_LIST}")
if(NOT architectures)
  set(architectures pvc,bmg)
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS common/csrc/portable/*.cpp csrc/*.cpp)
llm_kernels_add_backend(kernels_xpu PACKAGE kernels_xpu SOURCES ${sources})

# Every listed GPU gets every kernel, so XMX is left out if one of them could not compile it.
if(architectures MATCHES "^((pvc|bmg|lnl|ptl|xe2|xe3)[^,]*,?)+$")
  target_compile_definitions(kernels_xpu PRIVATE LLM_KERNELS_XMX=1)
else()
  message(WARNING "Not all of ${architectures} have XMX for sub-groups of 16, so it is left out.")
  target_compile_definitions(kernels_xpu PRIVATE LLM_KERNELS_XMX=0)
endif()

# SYCL's headers take longer to parse than most of these files take to compile.
set_target_properties(kernels_xpu PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 7)
llm_kernels_use_sycl(kernels_xpu 16 -fsycl-targets=spir64_gen,spir64
                     -fsycl-device-code-split=per_source)

# Left to choose, the compiler may double a pvc kernel's registers and so halve its largest block.
cmake_host_system_information(RESULT jobs QUERY NUMBER_OF_LOGICAL_CORES)
target_link_options(
  kernels_xpu PRIVATE "SHELL:-Xsycl-target-backend=spir64_gen \"-device ${architectures}\""
  -ftarget-register-alloc-mode=pvc:default -fsycl-max-parallel-link-jobs=${jobs})

# What probe() must know without loading the library.
file(WRITE "${CMAKE_BINARY_DIR}/build.json"
     "{\"oneapi\": \"${CMAKE_CXX_COMPILER_VERSION}\", \"runtime\": \"${runtime}\", "
     "\"architectures\": \"${architectures}\"}\n")
install(FILES "${CMAKE_BINARY_DIR}/build.json" DESTINATION kernels_xpu)
