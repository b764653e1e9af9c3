find_program(GLSLC glslc HINTS "$ENV{VULKAN_SDK}/bin")
if(NOT GLSLC)
  message(WARNING "There is no glslc, so Ferrule is built without its Vulkan shaders.")
  return()
endif()

set(SPIRV ${CMAKE_CURRENT_BINARY_DIR}/spirv)
add_custom_target(shaders ALL VERBATIM
  COMMAND ${OWN_PYTHON} -m ferrule_vulkan.build ${GLSLC} ${SPIRV})
install(DIRECTORY ${SPIRV} DESTINATION ferrule_vulkan)
