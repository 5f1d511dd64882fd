add_library(koila_cuda OBJECT)
koila_sources(koila_cuda .)
target_link_libraries(koila_cuda PRIVATE torch CUDA::cudart CUDA::nvrtc)

target_compile_definitions(koila_plan PUBLIC KOILA_CUDA)
target_compile_definitions(koila_kernels PRIVATE KOILA_CUDA)
# A linker with a sysroot, such as conda's, does not follow the library's own path to CUDA's.
foreach(folder IN LISTS CUDAToolkit_LIBRARY_DIR)
  target_link_options(koila_runtime INTERFACE "LINKER:-rpath-link,${folder}")
endforeach()
