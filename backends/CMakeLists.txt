cmake_minimum_required(VERSION 3.18)
project(ferrule LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

# The GPU kernels' sources are written by Ferrule's own Python, run from the source tree.
set(PACKAGES ../core cuda vulkan sycl)
list(TRANSFORM PACKAGES PREPEND ${PROJECT_SOURCE_DIR}/)
list(JOIN PACKAGES : PACKAGES)
set(OWN_PYTHON
  ${CMAKE_COMMAND} -E env "PYTHONPATH=${PACKAGES}:$ENV{PYTHONPATH}" ${Python_EXECUTABLE} -B)

add_subdirectory(cpu)
add_subdirectory(cuda)
add_subdirectory(vulkan)
add_subdirectory(sycl)
