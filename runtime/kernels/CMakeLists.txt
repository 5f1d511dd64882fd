koila_library(kernels OBJECT . attention cpu cuda ON cost USES torch)
# No OpenMP library is linked. The kernels run on LibTorch's threads, so they take LibTorch's own.
target_compile_options(koila_kernels PRIVATE -fopenmp)

# These loops rely on the compiler to vectorise them. None of the flags lets it reorder a sum or
# assume that there is no NaN.
set(vectorise -O3 -fno-math-errno -fno-trapping-math -ffp-contract=fast)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  list(APPEND vectorise --param=vect-partial-vector-usage=1 -fno-tree-loop-distribute-patterns)
  # GCC takes the inline storage of c10::SmallVector for a value that is read too early.
  target_compile_options(koila_kernels PRIVATE -Wno-maybe-uninitialized)
endif()
set_source_files_properties(attention/cpu_attention.cpp cpu/compute_loops.cpp cpu/gemm.cpp
                            cpu/row_loops.cpp cpu/stencil_loops.cpp cpu/strips.cpp cpu/transfer_loops.cpp
                            PROPERTIES COMPILE_OPTIONS "${vectorise}")

# Every GPU program starts with these headers, each after those that it includes.
set(prelude "")
foreach(header IN ITEMS
    cuda/device/standard.h ../shape/dtype.h ../plan/pointwise.h float_math.h arithmetic.h
    cuda/device/halves.h element.h fault.h loops.h map_pass.h grid.h index_grids.h window.h
    window_grids.h philox.h ranking.h row_work.h cuda/map_arguments.h cuda/grid_arguments.h
    cuda/device/map.h cuda/device/grids.h cuda/device/rows.h)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${header})
  file(READ ${header} text)
  string(REGEX REPLACE "#(pragma once|include )[^\n]*" "" text "${text}")
  cmake_path(GET header FILENAME name)
  string(APPEND prelude "#line 1 \"${name}\"\n${text}")
endforeach()
file(CONFIGURE OUTPUT gpu_prelude.inc CONTENT "R\"prelude(@prelude@)prelude\"\n" @ONLY)
set_source_files_properties(cuda/source.cpp PROPERTIES
                            INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR})

koila_switch(cpu/cpu_backend.cpp KOILA_ONEDNN KOILA_ONEDNN)
if(KOILA_ONEDNN)
  koila_library(onednn OBJECT cpu/onednn USES torch DNNL::dnnl)
  target_compile_options(koila_onednn PRIVATE $<TARGET_PROPERTY:koila_kernels,COMPILE_OPTIONS>)
endif()
