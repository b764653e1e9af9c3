cmake_minimum_required(VERSION 3.18)
project(ferrule LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

add_subdirectory(cpu)
add_subdirectory(cuda)
add_subdirectory(vulkan)
add_subdirectory(sycl)
