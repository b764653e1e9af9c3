# The compiler is too large to be a requirement of every build, so it is used only if it is there.
execute_process(
  COMMAND ${OWN_PYTHON} -c "from ferrule_sycl.build import compiler; compiler()"
  RESULT_VARIABLE MISSING OUTPUT_QUIET ERROR_QUIET)
if(MISSING)
  message(STATUS "There is no SYCL compiler, so the SYCL kernels will be compiled on first use.")
  return()
endif()

set(SPIRV ${CMAKE_CURRENT_BINARY_DIR}/compiled)
add_custom_target(sycl_kernels ALL VERBATIM COMMAND ${OWN_PYTHON} -m ferrule_sycl.build ${SPIRV})
install(DIRECTORY ${SPIRV} DESTINATION ferrule_sycl)
