execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import cuda.bindings, nvidia.cuda_nvrtc"
  RESULT_VARIABLE MISSING OUTPUT_QUIET ERROR_QUIET)
if(MISSING)
  message(WARNING "There is no NVRTC, so Ferrule is built without its CUDA kernels.")
  return()
endif()

set(PTX ${CMAKE_CURRENT_BINARY_DIR}/ptx)
add_custom_target(cuda_kernels ALL VERBATIM COMMAND ${OWN_PYTHON} -m ferrule_cuda.build ${PTX})
install(DIRECTORY ${PTX} DESTINATION ferrule_cuda)
