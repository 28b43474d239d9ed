# Fails if OBJECTS, compiled for the instruction set ISA, offer the linker a function from outside
# that set's namespace, or run code when the library loads. csrc/dispatch.h says why.

execute_process(
  COMMAND "${NM}" --defined-only ${OBJECTS}
  OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " ([TW] |t _GLOBAL__sub_I)[^\n]+" functions "${symbols}")
if(NOT functions)
  message(FATAL_ERROR "${NM} lists no function in ${OBJECTS}")
endif()

string(LENGTH "${ISA}" length)
list(FILTER functions EXCLUDE REGEX "^ . _ZZ*NK?11llm_kernels3cpu${length}${ISA}")
if(ISA STREQUAL baseline)
  list(FILTER functions EXCLUDE REGEX "^ T _ZN11llm_kernels6launch")
endif()
if(functions)
  list(JOIN functions "\n" functions)
  message(FATAL_ERROR "These ${ISA} functions could run in place of another set's:\n${functions}")
endif()
