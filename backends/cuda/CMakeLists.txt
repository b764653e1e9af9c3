execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import cuda.bindings, nvidia.cuda_nvrtc"
  RESULT_VARIABLE MISSING OUTPUT_QUIET ERROR_QUIET)
if(MISSING)
  message(WARNING "There is no NVRTC, so Ferrule is built without its CUDA kernels.")
  return()
endif()

# The kernels' sources are written by Ferrule's own Python, run from the source tree.
set(PTX ${CMAKE_CURRENT_BINARY_DIR}/ptx)
add_custom_target(cuda_kernels ALL VERBATIM
  COMMAND ${CMAKE_COMMAND} -E env
    "PYTHONPATH=${PROJECT_SOURCE_DIR}/../core:${CMAKE_CURRENT_SOURCE_DIR}:$ENV{PYTHONPATH}"
    ${Python_EXECUTABLE} -B -m ferrule_cuda.build ${PTX})
install(DIRECTORY ${PTX} DESTINATION ferrule_cuda)
