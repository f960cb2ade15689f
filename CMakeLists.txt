# Builds jax_rwkv._ffi. build_backend/choose_build.py decides whether an install runs this at all.
cmake_minimum_required(VERSION 3.26)
project(jax_rwkv LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.SABIModule)

function(ask_python result code)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "${code}" OUTPUT_VARIABLE answer
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${result} "${answer}" PARENT_SCOPE)
endfunction()

ask_python(nanobind_ROOT "import nanobind; print(nanobind.cmake_dir())")
find_package(nanobind CONFIG REQUIRED)
ask_python(jaxlib_folder "import jaxlib; print(jaxlib.__path__[0])")
ask_python(jaxlib_version "import jaxlib.version; print(jaxlib.version.__version__)")

# nvcc from NVIDIA's wheels looks for its libraries in lib64, and the wheels have only lib.
if(CMAKE_CUDA_COMPILER)
  cmake_path(GET CMAKE_CUDA_COMPILER PARENT_PATH cuda_bin)
  if(EXISTS "${cuda_bin}/../lib/libcudart_static.a")
    string(APPEND CMAKE_CUDA_FLAGS " -L${cuda_bin}/../lib")
  endif()
endif()
set(CMAKE_CUDA_ARCHITECTURES 80)  # Only for CMake's test of the compiler.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)

if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
  # The build type Check only shows that the sources compile, in a fraction of the time.
  add_compile_options($<$<AND:$<CONFIG:Check>,$<COMPILE_LANGUAGE:CUDA>>:--Ofast-compile=max>)
  # A wheel's own compression misses what a template's instantiations share.
  add_compile_options($<$<COMPILE_LANGUAGE:CUDA>:--compress-mode=size>)
endif()

string(REPLACE "," ";" architectures "${JAX_RWKV_CUDA_ARCHITECTURES}")
if(NOT architectures AND CMAKE_BUILD_TYPE STREQUAL "Check")
  # What compiles for the oldest card compiles for all, but for the branches of ptx.cuh. The probe
  # takes each of those.
  set(architectures 80-real)
  add_library(probe OBJECT tests/emulator/probe.cu)
  target_include_directories(probe PRIVATE ffi)
  set_target_properties(probe PROPERTIES CUDA_ARCHITECTURES 90-real)
elseif(NOT architectures)
  # sm_80 code also runs on sm_86 and sm_89. A bare number adds PTX, which later cards compile.
  set(architectures 80-real 90)
endif()
foreach(architecture IN LISTS architectures)
  if(NOT architecture MATCHES "^([0-9]+)[af]?(-real|-virtual)?$" OR CMAKE_MATCH_1 LESS 80)
    message(FATAL_ERROR "JAX_RWKV_CUDA_ARCHITECTURES takes compute capabilities from 80 up, as in "
                        "\"80,90\"; got \"${architecture}\".")
  endif()
endforeach()
string(REPLACE ";" "," architecture_names "${architectures}")

# The kernels see no XLA, Python or nanobind header, which keeps them quick to compile.
file(GLOB kernel_sources CONFIGURE_DEPENDS ffi/kernels/*/*.cu)
file(GLOB hopper_sources CONFIGURE_DEPENDS ffi/kernels/*/*_sm90a.cu)
list(REMOVE_ITEM kernel_sources ${hopper_sources})
add_library(hopper_kernels OBJECT ${hopper_sources})
add_library(kernels STATIC ${kernel_sources} $<TARGET_OBJECTS:hopper_kernels>)
target_include_directories(hopper_kernels PRIVATE ffi)
target_include_directories(kernels PUBLIC ffi)
target_compile_options(kernels PRIVATE --threads=0)
set_target_properties(kernels hopper_kernels PROPERTIES POSITION_INDEPENDENT_CODE ON
                      CUDA_VISIBILITY_PRESET hidden)
set_target_properties(kernels PROPERTIES CUDA_ARCHITECTURES "${architectures}")
set_target_properties(hopper_kernels PROPERTIES CUDA_ARCHITECTURES 90a-real)

file(GLOB handler_sources CONFIGURE_DEPENDS ffi/handlers/*.cc)
nanobind_add_module(_ffi STABLE_ABI NB_STATIC ffi/module.cc ${handler_sources})
target_include_directories(_ffi SYSTEM PRIVATE "${jaxlib_folder}/include"
                           ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_definitions(_ffi PRIVATE JAX_RWKV_ARCHITECTURES="${architecture_names}"
                           JAX_RWKV_JAXLIB_VERSION="${jaxlib_version}"
                           JAX_RWKV_NVCC_VERSION="${CMAKE_CUDA_COMPILER_VERSION}")
target_link_libraries(_ffi PRIVATE kernels)
# Our copy of the CUDA runtime must not stand in for JAX's.
target_link_options(_ffi PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _ffi LIBRARY DESTINATION jax_rwkv)
