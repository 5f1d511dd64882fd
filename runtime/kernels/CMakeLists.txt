option(KOILA_ONEDNN "Use oneDNN for matrix products and convolutions, if it is found" ON)

# An object library, because nothing refers to the code that registers the kernels.
add_library(koila_kernels OBJECT)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
target_sources(koila_kernels PRIVATE ${sources})
koila_sources(koila_kernels cpu attention)

find_package(OpenMP REQUIRED COMPONENTS CXX)
target_link_libraries(koila_kernels PRIVATE torch OpenMP::OpenMP_CXX)

# These loops rely on the compiler to vectorise them. None of the flags lets it reorder a sum or
# assume that there is no NaN.
set(vectorise -O3 -fno-math-errno -fno-trapping-math -ffp-contract=fast)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  list(APPEND vectorise --param=vect-partial-vector-usage=1 -fno-tree-loop-distribute-patterns)
  # GCC takes the inline storage of c10::SmallVector for a value that is read too early.
  target_compile_options(koila_kernels PRIVATE -Wno-maybe-uninitialized)
endif()
set_source_files_properties(attention/cpu_attention.cpp cpu/compute_loops.cpp cpu/gemm.cpp
                            cpu/row_loops.cpp cpu/strips.cpp cpu/transfer_loops.cpp
                            PROPERTIES COMPILE_OPTIONS "${vectorise}")

if(KOILA_ONEDNN)
  find_package(dnnl 3 CONFIG QUIET)
endif()
# oneDNN must share LibTorch's threads, which are OpenMP's.
if(KOILA_ONEDNN AND dnnl_FOUND AND DNNL_CPU_RUNTIME STREQUAL "OMP")
  koila_sources(koila_kernels onednn)
  target_link_libraries(koila_kernels PRIVATE DNNL::dnnl)
  target_compile_definitions(koila_kernels PRIVATE KOILA_ONEDNN)
  target_compile_definitions(koila_plan PRIVATE KOILA_ONEDNN)
else()
  message(STATUS "Koila: building without oneDNN; convolutions on the CPU will be slower")
endif()
