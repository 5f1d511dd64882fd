find_package(doctest REQUIRED)

# Tests spend their time in the libraries, and compile in half the time like this.
add_compile_options(-O0)

# The linker keeps a program's own copies of templates, and the libraries then call those too. So
# the programs that run for minutes must not have any that are unoptimised.
function(koila_optimise)
  foreach(target IN LISTS ARGN)
    target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O1>)
  endforeach()
endfunction()

add_library(koila_test_main OBJECT main.cpp)
target_link_libraries(koila_test_main PUBLIC doctest::doctest)

# koila_test(NAME SOURCES... [LINK TARGET...]) makes the program NAME_tests.
function(koila_test name)
  cmake_parse_arguments(ARG "" "" LINK ${ARGN})
  add_executable(${name}_tests)
  koila_sources(${name}_tests ${ARG_UNPARSED_ARGUMENTS})
  # In this order, since doctest's prefix may hold the headers of another LibTorch.
  target_link_libraries(${name}_tests PRIVATE ${ARG_LINK} koila_test_main)
  add_test(NAME ${name} COMMAND ${name}_tests)
endfunction()

# LibTorch has a macro CHECK too, and the one that is included last counts.
add_library(koila_test_runtime INTERFACE)
target_link_libraries(koila_test_runtime INTERFACE koila_runtime doctest::doctest)
target_compile_options(koila_test_runtime INTERFACE "SHELL:-include c10/util/Logging.h")

koila_test(plan runtime/support runtime/shape runtime/io runtime/plan runtime/cost LINK koila_cost)
koila_test(report tools/driver LINK koila_driver_report)

# gpu_source runs these too.
set(shared harness.cpp grid_test.cpp map_test.cpp product_test.cpp)
list(TRANSFORM shared PREPEND runtime/kernels/)
koila_library(kernel_cases OBJECT ${shared} USES koila_test_runtime)
koila_test(kernels runtime/kernels EXCEPT ${shared} LINK koila_kernel_cases koila_test_runtime)
# The same tests for the other instruction sets, and without oneDNN.
add_test(NAME kernels_avx2 COMMAND kernels_tests)
set_tests_properties(kernels_avx2 PROPERTIES
  ENVIRONMENT "ATEN_CPU_CAPABILITY=avx2;ONEDNN_MAX_CPU_ISA=AVX2")
add_test(NAME kernels_no_onednn COMMAND kernels_tests --test-case=*convolution*)
set_tests_properties(kernels_no_onednn PROPERTIES ENVIRONMENT KOILA_NO_ONEDNN=1)
add_test(NAME kernels_portable COMMAND kernels_tests)
set_tests_properties(kernels_portable PROPERTIES
  ENVIRONMENT "ATEN_CPU_CAPABILITY=default;KOILA_PORTABLE=1")
koila_test(runtime runtime/memory runtime/execute runtime/api LINK koila_test_runtime)
if(KOILA_COMPILER)
  koila_library(test_parser STATIC support/parse_graph.cpp USES koila_ir)
  koila_library(test_zip STATIC support/zip_bytes.cpp USES torch)
  koila_test(passes compiler/ir passes/transform passes/schedule LINK koila_passes koila_test_parser)

  # And these.
  set(shared checked_run.cpp operator_table_test.cpp property_test.cpp random_graph.cpp
             random_image_graph.cpp reference.cpp)
  list(TRANSFORM shared PREPEND exact/)
  koila_library(exact_cases OBJECT ${shared} USES koila_passes koila_test_runtime koila_test_parser)
  koila_test(exact exact EXCEPT ${shared} exact/job.cpp
             LINK koila_exact_cases koila_passes koila_test_runtime koila_test_parser)
  koila_optimise(koila_test_main koila_test_parser koila_kernel_cases koila_exact_cases exact_tests)
  if(KOILA_DISTRIBUTED)
    koila_sources(exact_tests exact/job.cpp passes/partition runtime/distributed)
  endif()
  if(NOT KOILA_CUDA)
    add_subdirectory(gpu_source)
  endif()
  add_subdirectory(compiler/import)
  add_subdirectory(fuzz)
endif()

# The same programs on a GPU. They report themselves as skipped where there is none.
if(KOILA_CUDA)
  set(exact_arguments --source-file=*operator_table_test*,*staging_test*,*transaction_test*)
  foreach(name kernels runtime exact)
    if(NOT TARGET ${name}_tests)
      continue()
    endif()
    add_dependencies(${name}_tests koila_cuda)
    add_test(NAME ${name}_cuda COMMAND sh -c "nvidia-smi -L || exit 77; exec \"$0\" \"$@\""
                                       $<TARGET_FILE:${name}_tests> ${${name}_arguments})
    set_tests_properties(${name}_cuda PROPERTIES
      ENVIRONMENT "KOILA_TEST_DEVICE=cuda;NVIDIA_TF32_OVERRIDE=0" SKIP_RETURN_CODE 77)
    if(name STREQUAL "runtime")  # it reads how much of the whole GPU is free
      set_tests_properties(${name}_cuda PROPERTIES RUN_SERIAL ON)
    endif()
    # And on the stand-in for one, which any machine can do.
    add_test(NAME ${name}_stand_in COMMAND ${name}_tests ${${name}_arguments})
    set_tests_properties(${name}_stand_in PROPERTIES
      ENVIRONMENT "KOILA_TEST_DEVICE=cuda;KOILA_STAND_IN=1;LD_PRELOAD=$<TARGET_FILE:koila_stand_in>")
  endforeach()

  add_library(koila_stand_in MODULE)
  koila_sources(koila_stand_in gpu/stand_in)
  target_link_libraries(koila_stand_in PRIVATE koila_runtime koila_cuda koila_torch_cuda)
  # The tests count the calls that reach the stand-in's attention.
  target_link_options(kernels_tests PRIVATE "LINKER:--export-dynamic-symbol=*fused_calls*")
  # So that LibTorch finds it loaded when it looks for the driver.
  target_link_options(koila_stand_in PRIVATE LINKER:-soname,libcuda.so.1)
endif()
