# Defines the target torch, Torch_VERSION, and for KOILA_CUDA the target koila_torch_cuda, which has
# libtorch_cuda and CUDA's headers.
#
# The CMake files of a LibTorch for CUDA ask for nvcc, which Koila has no use for. PyPI's torch has
# all the rest in packages beside it, so its targets are made here.
find_path(KOILA_TORCH_CONFIG TorchConfig.cmake NO_CACHE NO_DEFAULT_PATH
  PATHS ${Torch_DIR} ${Torch_ROOT} ${CMAKE_PREFIX_PATH} ENV CMAKE_PREFIX_PATH
  PATH_SUFFIXES Torch share/cmake/Torch)
cmake_path(SET torch_folder NORMALIZE "${KOILA_TORCH_CONFIG}/../../..")
cmake_path(SET packages NORMALIZE "${torch_folder}/..")
add_library(koila_torch_cuda INTERFACE IMPORTED)

if(TARGET torch OR NOT EXISTS ${torch_folder}/lib/libtorch_cuda.so OR NOT EXISTS ${packages}/nvidia)
  if(NOT TARGET torch)
    find_package(Torch REQUIRED)
  endif()
  if(KOILA_CUDA)
    if(NOT TARGET torch_cuda)
      message(FATAL_ERROR "KOILA_CUDA needs a LibTorch that was built for CUDA")
    endif()
    find_package(CUDAToolkit 12.2 REQUIRED)
    target_link_libraries(koila_torch_cuda INTERFACE torch CUDA::toolkit)
  endif()
  return()
endif()

set(TORCH_INSTALL_PREFIX ${torch_folder})
file(STRINGS ${KOILA_TORCH_CONFIG}/TorchConfigVersion.cmake line REGEX "PACKAGE_VERSION \"[0-9]")
string(REGEX MATCH "[0-9.]+" Torch_VERSION "${line}")
add_library(torch INTERFACE IMPORTED)
target_include_directories(torch INTERFACE ${torch_folder}include
                                           ${torch_folder}include/torch/csrc/api/include)
target_link_libraries(torch INTERFACE ${torch_folder}lib/libtorch_cpu.so ${torch_folder}lib/libc10.so)
# A linker with a sysroot, such as conda's, does not follow a library's own path to those it needs.
file(GLOB folders ${torch_folder}lib ${packages}nvidia/*/lib)
list(TRANSFORM folders PREPEND "LINKER:-rpath-link,")
target_link_options(torch INTERFACE ${folders})
if(NOT KOILA_CUDA)
  return()
endif()

# CUDA 13's packages share one folder, and CUDA 12's have one each.
file(GLOB headers ${packages}nvidia/cu*/include)
find_path(cuda_headers cuda_runtime_api.h NO_CACHE NO_DEFAULT_PATH HINTS ${headers})
# They lack the folder crt, which CUDA's own headers include. Triton, which torch needs, has it.
find_path(crt_headers crt/host_defines.h NO_CACHE
  HINTS ${headers} ${packages}triton/backends/nvidia/include PATHS /usr/local/cuda/include)
if(NOT cuda_headers OR NOT crt_headers)
  message(FATAL_ERROR "${packages} lacks some of the packages that torch needs: CUDA's runtime, "
                      "or Triton. Install torch again, with its dependencies")
endif()
# They also lack nv/target, by which the headers of 16-bit types leave out the device's code.
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/cuda_include/nv/target CONTENT [[
#define NV_IF_TARGET(target, ...)
#define NV_IF_ELSE_TARGET(target, device, ...) { __VA_ARGS__ }
]])
target_include_directories(koila_torch_cuda INTERFACE
  ${headers} ${crt_headers} ${PROJECT_BINARY_DIR}/cuda_include)
target_link_libraries(koila_torch_cuda INTERFACE
  torch ${torch_folder}lib/libtorch_cuda.so ${torch_folder}lib/libc10_cuda.so)
