# Builds a native backend: the shared binding plus the backend's kernels, on torch's stable ABI.
#
#   llm_kernels_add_backend(TARGET PACKAGE python_package SOURCES ...)
#
# makes lib<TARGET>.so and installs it into the Python package. SOURCES define the launch() and
# launch_tuned() of csrc/launch that the backend has. They see the package's csrc/ and common/csrc
# but none of torch's headers: a host target that needs those links llm_kernels::torch. The
# package's csrc/backend.h gives
#
#   #define LLM_KERNELS_DISPATCH_KEY CUDA
#   namespace llm_kernels::backend { inline void* current_stream(int32_t device); }
#
# The binding is the object library <TARGET>_binding, should backend.h need settings of its own.

include_guard(GLOBAL)

find_package(Python REQUIRED COMPONENTS Interpreter)

# Found without importing it, which takes seconds. Any build of torch serves, a CPU one included.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE LLM_KERNELS_TORCH_DIR
  OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT EXISTS "${LLM_KERNELS_TORCH_DIR}/include/torch/csrc/stable/c/shim.h")
  message(FATAL_ERROR "Building a backend needs torch 2.10 or later in ${Python_EXECUTABLE}. "
                      "Run: pip install 'torch>=2.10'")
endif()

add_library(llm_kernels::torch INTERFACE IMPORTED GLOBAL)
target_include_directories(llm_kernels::torch INTERFACE "${LLM_KERNELS_TORCH_DIR}/include")
target_compile_definitions(llm_kernels::torch INTERFACE TORCH_TARGET_VERSION=0x020a000000000000)

function(llm_kernels_add_backend target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "PACKAGE" "SOURCES")
  if(NOT arg_PACKAGE OR NOT arg_SOURCES OR arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "Usage: llm_kernels_add_backend(TARGET PACKAGE name SOURCES file...)")
  endif()
  get_filename_component(csrc "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../csrc" REALPATH)
  set(exports "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/exports.map")

  set(generator "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/generate_binding.py")
  set(generated "${CMAKE_CURRENT_BINARY_DIR}/${target}_ops.cpp")
  file(GLOB_RECURSE spec CONFIGURE_DEPENDS "${csrc}/../src/*.py" "${csrc}/launch/*.h")
  add_custom_command(
    OUTPUT "${generated}"
    COMMAND "${Python_EXECUTABLE}" -B "${generator}" "${generated}"
    DEPENDS "${generator}" ${spec}
    VERBATIM)

  # One translation unit: the headers are parsed once, and the checks inline into each op.
  file(GLOB binding_sources CONFIGURE_DEPENDS "${csrc}/binding/*.cpp")
  add_library(${target}_binding OBJECT ${binding_sources} "${generated}")
  set_target_properties(${target}_binding PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_compile_options(${target}_binding PRIVATE -Wall -Wextra $<$<CONFIG:Release>:-O2>)
  target_link_libraries(${target}_binding PRIVATE llm_kernels::torch)

  add_library(${target} MODULE ${arg_SOURCES} $<TARGET_OBJECTS:${target}_binding>)
  foreach(part ${target} ${target}_binding)
    target_include_directories(${part} PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}/csrc" "${csrc}")
    set_target_properties(
      ${part}
      PROPERTIES CXX_STANDARD 17
                 CXX_STANDARD_REQUIRED ON
                 POSITION_INDEPENDENT_CODE ON
                 CXX_VISIBILITY_PRESET hidden
                 CUDA_VISIBILITY_PRESET hidden
                 HIP_VISIBILITY_PRESET hidden
                 VISIBILITY_INLINES_HIDDEN ON)
  endforeach()

  # No rpath: torch is imported first, so its libraries are loaded already. libtorch.so lends no
  # symbol itself, but in a GPU build of torch it brings in the library with the stream functions.
  set_target_properties(${target} PROPERTIES SKIP_BUILD_RPATH ON LINK_DEPENDS "${exports}")
  target_link_directories(${target} PRIVATE "${LLM_KERNELS_TORCH_DIR}/lib")
  # The C++ library comes first, since some builds of torch export pieces of it and others do not.
  target_link_libraries(${target} PRIVATE stdc++ -Wl,--push-state,--no-as-needed torch torch_cpu
                                          -Wl,--pop-state)
  target_link_options(${target} PRIVATE "LINKER:--version-script=${exports}")
  install(TARGETS ${target} LIBRARY DESTINATION "${arg_PACKAGE}")
endfunction()
