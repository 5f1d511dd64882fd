# Defines the target torch, and for KOILA_CUDA, CUDA::cudart and CUDA::nvrtc.
#
# The CMake files of a LibTorch for CUDA ask for nvcc, which Koila has no use for. PyPI's torch has
# all the rest in packages beside it, so its targets are made here.
find_path(KOILA_TORCH_CONFIG TorchConfig.cmake NO_CACHE NO_DEFAULT_PATH
  PATHS ${Torch_DIR} ${Torch_ROOT} ${CMAKE_PREFIX_PATH} ENV CMAKE_PREFIX_PATH
  PATH_SUFFIXES Torch share/cmake/Torch)
cmake_path(SET torch_folder NORMALIZE "${KOILA_TORCH_CONFIG}/../../..")
cmake_path(SET packages NORMALIZE "${torch_folder}/..")

if(TARGET torch OR NOT EXISTS ${torch_folder}/lib/libtorch_cuda.so OR NOT EXISTS ${packages}/nvidia)
  if(NOT TARGET torch)
    find_package(Torch REQUIRED)
  endif()
  if(KOILA_CUDA)
    if(NOT TARGET torch_cuda)
      message(FATAL_ERROR "KOILA_CUDA needs a LibTorch that was built for CUDA")
    endif()
    find_package(CUDAToolkit 12.2 REQUIRED)
  endif()
  return()
endif()

set(TORCH_INSTALL_PREFIX ${torch_folder})
add_library(torch INTERFACE IMPORTED)
target_include_directories(torch INTERFACE ${torch_folder}include
                                           ${torch_folder}include/torch/csrc/api/include)
target_link_libraries(torch INTERFACE ${torch_folder}lib/libtorch_cpu.so ${torch_folder}lib/libc10.so)
if(NOT KOILA_CUDA)
  return()
endif()

# Nothing may refer to libtorch_cuda, whose kernels register themselves when it loads.
set(CMAKE_LINK_LIBRARY_USING_KOILA_ALWAYS
    "LINKER:--push-state,--no-as-needed" "<LINK_ITEM>" "LINKER:--pop-state")
set(CMAKE_LINK_LIBRARY_USING_KOILA_ALWAYS_SUPPORTED TRUE)
target_link_libraries(torch INTERFACE
  "$<LINK_LIBRARY:KOILA_ALWAYS,${torch_folder}lib/libtorch_cuda.so>" ${torch_folder}lib/libc10_cuda.so)

# CUDA 13's packages share one folder, and CUDA 12's have one each.
file(GLOB headers ${packages}nvidia/cu*/include)
file(GLOB cudart ${packages}nvidia/*/lib/libcudart.so.*)
file(GLOB nvrtc ${packages}nvidia/*/lib/libnvrtc.so.*)
# They lack the folder crt, which CUDA's own headers include. Triton, which torch needs, has it.
find_path(KOILA_CUDA_CRT crt/host_defines.h NO_CACHE
  HINTS ${headers} ${packages}triton/backends/nvidia/include PATHS /usr/local/cuda/include)
if(NOT cudart OR NOT nvrtc OR NOT KOILA_CUDA_CRT)
  message(FATAL_ERROR "${packages} lacks some of the packages that torch needs: CUDA's runtime, "
                      "NVRTC or Triton. Install torch again, with its dependencies")
endif()
# They also lack nv/target, by which the headers of 16-bit types leave out the device's code.
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/cuda_include/nv/target CONTENT [[
#define NV_IF_TARGET(target, ...)
#define NV_IF_ELSE_TARGET(target, device, ...) { __VA_ARGS__ }
]])
foreach(name cudart nvrtc)
  add_library(CUDA::${name} INTERFACE IMPORTED)
  target_include_directories(CUDA::${name} INTERFACE
    ${headers} ${KOILA_CUDA_CRT} ${PROJECT_BINARY_DIR}/cuda_include)
  target_link_libraries(CUDA::${name} INTERFACE ${${name}})
  cmake_path(GET ${name} PARENT_PATH folder)
  list(APPEND CUDAToolkit_LIBRARY_DIR ${folder})
endforeach()
