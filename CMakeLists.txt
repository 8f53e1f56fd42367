cmake_minimum_required(VERSION 3.26)
project(jaxkern LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

set(JAXKERN_CUDA AUTO CACHE STRING "Build the CUDA module: ON, OFF, or AUTO (where nvcc is found)")
set(JAXKERN_SANITIZE "" CACHE STRING "Value of -fsanitize= for the CPU module")
option(JAXKERN_WERROR "Treat compiler warnings as errors" OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})

# Sets `variable` to the directory of an installed Python package, or to nothing.
function(find_python_package variable name)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(list(u.find_spec('${name}').submodule_search_locations)[0])"
    OUTPUT_VARIABLE directory OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${variable} "${directory}" PARENT_SCOPE)
endfunction()

find_python_package(jaxlib_directory jaxlib)
if(NOT jaxlib_directory)
  message(FATAL_ERROR "The build needs jaxlib's headers: install jaxlib, or drop --no-build-isolation.")
endif()
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import importlib.metadata as m; print(m.version('jaxlib'))"
  OUTPUT_VARIABLE jaxlib_version OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

find_python_package(nanobind_directory nanobind)
find_package(nanobind CONFIG REQUIRED HINTS "${nanobind_directory}/cmake")

# Fused multiply-adds would round differently from platform to platform.
add_library(common INTERFACE)
target_include_directories(common INTERFACE xla_ffi)
target_include_directories(common SYSTEM INTERFACE "${jaxlib_directory}/include")
target_compile_options(common INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-trapping-math;-Wall;-Wextra;$<$<BOOL:${JAXKERN_WERROR}>:-Werror>>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;$<$<BOOL:${JAXKERN_WERROR}>:-Werror=all-warnings>>")
if(JAXKERN_SANITIZE)
  target_compile_options(common INTERFACE -fsanitize=${JAXKERN_SANITIZE} -fno-sanitize-recover=all -g1)
  target_link_options(common INTERFACE -fsanitize=${JAXKERN_SANITIZE})
endif()

add_library(handlers OBJECT xla_ffi/handlers/buffer.cc xla_ffi/handlers/decode.cc)
target_link_libraries(handlers PUBLIC common)

function(add_extension name compiler)
  nanobind_add_module(${name} STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${ARGN})
  target_link_libraries(${name} PRIVATE handlers common)
  target_compile_definitions(${name} PRIVATE
    JAXKERN_JAXLIB_VERSION="${jaxlib_version}" JAXKERN_COMPILER="${compiler}")
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    target_link_options(${name} PRIVATE LINKER:--exclude-libs,ALL)
  endif()
  install(TARGETS ${name} LIBRARY DESTINATION jaxkern)
endfunction()

add_extension(_cpu "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}"
  xla_ffi/cpu_module.cc
  xla_ffi/cpu/dense.cc
  xla_ffi/cpu/gather.cc
  xla_ffi/cpu/group.cc
  xla_ffi/cpu/instruction_set.cc
  xla_ffi/cpu/nonzero.cc
  xla_ffi/cpu/overwrite.cc
  xla_ffi/cpu/pool.cc
  xla_ffi/cpu/scatter.cc
  xla_ffi/cpu/stream.cc)

# The flags must match the features that xla_ffi/cpu/instruction_set.cc tests for.
function(add_row_loops name)
  add_library(row_loops_${name} OBJECT xla_ffi/cpu/row_loops.cc)
  target_link_libraries(row_loops_${name} PRIVATE common)
  target_compile_definitions(row_loops_${name} PRIVATE JAXKERN_ISA=${name})
  target_compile_options(row_loops_${name} PRIVATE ${ARGN})
  target_link_libraries(_cpu PRIVATE row_loops_${name})
endfunction()

add_row_loops(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mbmi -mbmi2 -mpopcnt)
  add_row_loops(avx2 ${avx2})
  add_row_loops(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  target_compile_definitions(_cpu PRIVATE JAXKERN_X86_BUILDS)
endif()

string(TOUPPER "${JAXKERN_CUDA}" cuda_choice)
if(NOT cuda_choice OR NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  return()
endif()

# NVIDIA's Python packages come first: an isolated build has just installed them.
find_python_package(cuda_package nvidia.cu13)
if(NOT DEFINED ENV{CUDACXX} AND EXISTS "${cuda_package}/bin/nvcc")
  set(CMAKE_CUDA_COMPILER "${cuda_package}/bin/nvcc")
  set(CMAKE_CUDA_FLAGS_INIT "-L\"${cuda_package}/lib\"")
endif()
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  if(NOT cuda_choice STREQUAL "AUTO")
    message(FATAL_ERROR "JAXKERN_CUDA=${JAXKERN_CUDA}, but no nvcc was found. Set CUDACXX to its path.")
  endif()
  message(WARNING "No nvcc was found, so jaxkern is built for the CPU only.")
  return()
endif()

if(NOT CMAKE_CUDA_ARCHITECTURES AND "$ENV{CUDAARCHS}" STREQUAL "")
  set(portable_architectures ON)
endif()
enable_language(CUDA)
if(portable_architectures)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
    set(architectures 75-real 80-real 90)
  else()
    set(architectures 75-real 80-real 90-real 100-real 120)
  endif()
  set(CMAKE_CUDA_ARCHITECTURES ${architectures} CACHE STRING "CUDA architectures" FORCE)
endif()

add_extension(_cuda "nvcc ${CMAKE_CUDA_COMPILER_VERSION}"
  xla_ffi/cuda_module.cc
  xla_ffi/cuda/atomic.cu
  xla_ffi/cuda/buckets.cu
  xla_ffi/cuda/dense.cu
  xla_ffi/cuda/edge_dot.cu
  xla_ffi/cuda/gather.cu
  xla_ffi/cuda/nonzero.cu
  xla_ffi/cuda/reduce.cu
  xla_ffi/cuda/reduce_totals.cu
  xla_ffi/cuda/resident.cu
  xla_ffi/cuda/runtime.cu
  xla_ffi/cuda/scatter.cu
  xla_ffi/cuda/segments.cu
  xla_ffi/cuda/small.cu
  xla_ffi/cuda/softmax.cu
  xla_ffi/cuda/sort.cu)
string(REPLACE ";" " " architecture_names "${CMAKE_CUDA_ARCHITECTURES}")
target_compile_definitions(_cuda PRIVATE JAXKERN_CUDA_ARCHITECTURES="${architecture_names}")
set_target_properties(_cuda PROPERTIES
  CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
