# Driven by setup.py, which finds pybind11 and nvcc and names the GPU architectures.
cmake_minimum_required(VERSION 3.24)
project(ddpwatch LANGUAGES CXX)

option(DDPWATCH_WERROR "Treat compiler warnings as errors" OFF)
set(PYBIND11_HEADERS "" CACHE PATH "The directory that holds pybind11/pybind11.h")

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)

Python_add_library(_native MODULE
  csrc/listing.cpp
  csrc/module.cpp
  csrc/step_recorder.cpp
  csrc/cpu/kernels.cpp
  csrc/cpu/portable.cpp
  csrc/cpu/scalar.cpp
  csrc/cpu/threads.cpp)
target_include_directories(_native SYSTEM PRIVATE "${PYBIND11_HEADERS}")
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(_native PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow>")
set_target_properties(_native PROPERTIES
  CXX_STANDARD 17
  CXX_STANDARD_REQUIRED ON
  CXX_VISIBILITY_PRESET hidden
  COMPILE_WARNING_AS_ERROR ${DDPWATCH_WERROR})

# Only these two files get wider instructions; kernels.cpp chooses among them at run time.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  target_sources(_native PRIVATE csrc/cpu/avx2.cpp csrc/cpu/avx512.cpp)
  target_compile_definitions(_native PRIVATE DDPWATCH_X86)
  set_source_files_properties(csrc/cpu/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c")
  set_source_files_properties(csrc/cpu/avx512.cpp PROPERTIES COMPILE_OPTIONS "-mavx512f")
endif()

if(CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
  string(REGEX REPLACE "([0-9]+[a-z]?)(-real|-virtual)?" "sm_\\1" names
    "${CMAKE_CUDA_ARCHITECTURES}")
  string(REPLACE ";" " " names "${names}")
  target_sources(_native PRIVATE csrc/cuda/launch.cu)
  target_compile_definitions(_native PRIVATE "DDPWATCH_CUDA_ARCHITECTURES=\"${names}\"")
  target_compile_options(_native PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra;--threads=0>")
  # A private, static runtime cannot clash with whichever one torch loads.
  target_link_options(_native PRIVATE "LINKER:--exclude-libs,ALL")
  set_target_properties(_native PROPERTIES
    CUDA_STANDARD 17
    CUDA_VISIBILITY_PRESET hidden
    CUDA_RUNTIME_LIBRARY Static)
endif()
