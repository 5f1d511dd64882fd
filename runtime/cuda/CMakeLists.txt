add_library(koila_cuda OBJECT)
koila_sources(koila_cuda .)
target_link_libraries(koila_cuda PRIVATE torch CUDA::cudart CUDA::nvrtc)

target_compile_definitions(koila_plan PUBLIC KOILA_CUDA)
target_compile_definitions(koila_kernels PRIVATE KOILA_CUDA)
