option(KOILA_ONEDNN "Use oneDNN for matrix products and convolutions, if it is found" ON)
if(KOILA_ONEDNN)
  find_package(dnnl 3 CONFIG QUIET)
  # oneDNN must share LibTorch's threads, which are OpenMP's.
  if(NOT dnnl_FOUND OR NOT DNNL_CPU_RUNTIME STREQUAL "OMP")
    message(STATUS "Koila: building without oneDNN; 16-bit work on the CPU will be slower")
    set(KOILA_ONEDNN OFF)
  endif()
endif()

find_path(KOILA_XXHASH_INCLUDE xxhash.h)
if(NOT KOILA_XXHASH_INCLUDE)
  message(FATAL_ERROR "Koila needs xxhash.h, of xxHash 0.8 or later (libxxhash-dev on Debian). "
                      "Install it, or name its folder in KOILA_XXHASH_INCLUDE")
endif()

# The layers that the compiler shares.
koila_layer(support support)
koila_layer(shape shape ON support)
koila_layer(io io ON shape USES nlohmann_json::nlohmann_json)
koila_layer(plan plan ON io USES nlohmann_json::nlohmann_json)
koila_layer(cost cost ON plan)
set_source_files_properties(io/checksum.cpp PROPERTIES INCLUDE_DIRECTORIES ${KOILA_XXHASH_INCLUDE})

# The layers on LibTorch. They are object libraries, since nothing refers to the code that registers
# kernels.
add_subdirectory(kernels)
koila_library(memory OBJECT memory ON kernels USES torch)
add_subdirectory(collectives)
koila_library(execute OBJECT execute ON collectives USES torch nlohmann_json::nlohmann_json)
koila_library(distributed OBJECT distributed ON execute USES torch)
koila_library(api OBJECT api ON distributed USES torch)
if(KOILA_DISTRIBUTED)
  koila_sources(koila_api api/c10d)
endif()

# From a plan to results. It never links ONNX or the compiler. Every layer goes in whole, so that a
# program has one table of symbols and not two.
add_library(koila_runtime SHARED)
add_library(koila::runtime ALIAS koila_runtime)
foreach(layer support shape io plan cost)
  target_sources(koila_runtime PRIVATE $<TARGET_OBJECTS:koila_${layer}>)
endforeach()
target_link_libraries(koila_runtime PUBLIC torch PRIVATE
  koila_kernels koila_memory koila_collectives koila_execute koila_distributed koila_api)
if(KOILA_ONEDNN)
  target_link_libraries(koila_runtime PRIVATE koila_onednn)
endif()
target_include_directories(koila_runtime INTERFACE
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_compile_features(koila_runtime PUBLIC cxx_std_20)
# LibTorch keeps a pointer to the allocator in this library, so it must never be unloaded.
target_link_options(koila_runtime PRIVATE LINKER:-z,nodelete)
target_link_options(koila_runtime INTERFACE ${KOILA_LIBSTDCXX_FIRST})
set_target_properties(koila_runtime PROPERTIES EXPORT_NAME runtime BUILD_RPATH $ORIGIN)

if(NOT KOILA_CUDA)
  return()
endif()
# See kernels/cuda_library.h. It links none of CUDA's libraries, and uses those of libtorch_cuda,
# whether they are CUDA 12's or 13's.
add_library(koila_cuda SHARED)
koila_sources(koila_cuda kernels/cuda/cudart kernels/cuda/nvrtc memory/cuda)
target_link_libraries(koila_cuda PRIVATE koila_runtime koila_torch_cuda)
if(KOILA_DISTRIBUTED)
  # PyPI's torch brings its NCCL in a package beside it.
  find_path(nccl_headers nccl.h NO_CACHE HINTS ${TORCH_INSTALL_PREFIX}/../nvidia/nccl/include)
  if(NOT nccl_headers)
    message(FATAL_ERROR "Ranks on GPUs need a LibTorch with NCCL, and its nccl.h on "
                        "CMAKE_INCLUDE_PATH. Or configure with -DKOILA_DISTRIBUTED=OFF")
  endif()
  target_sources(koila_cuda PRIVATE collectives/c10d/nccl.cpp)
  target_include_directories(koila_cuda SYSTEM PRIVATE ${nccl_headers})
  target_compile_definitions(koila_cuda PRIVATE USE_DISTRIBUTED USE_C10D_NCCL)
endif()
