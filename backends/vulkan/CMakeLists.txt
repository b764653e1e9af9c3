find_program(GLSLC glslc HINTS "$ENV{VULKAN_SDK}/bin")
if(NOT GLSLC)
  message(WARNING "There is no glslc, so Ferrule is built without its Vulkan shaders.")
  return()
endif()

# The shaders' sources are written by Ferrule's own Python, run from the source tree.
set(SPIRV ${CMAKE_CURRENT_BINARY_DIR}/spirv)
add_custom_target(shaders ALL VERBATIM
  COMMAND ${CMAKE_COMMAND} -E env
    "PYTHONPATH=${PROJECT_SOURCE_DIR}/../core:${CMAKE_CURRENT_SOURCE_DIR}:$ENV{PYTHONPATH}"
    ${Python_EXECUTABLE} -B -m ferrule_vulkan.build ${GLSLC} ${SPIRV})
install(DIRECTORY ${SPIRV} DESTINATION ferrule_vulkan)
