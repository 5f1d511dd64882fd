# The GPU's kernels, checked without a GPU: NVRTC compiles them, and the CPU runs the same source.
file(GLOB wheels "$ENV{CONDA_PREFIX}/lib/python3*/site-packages/nvidia/cu13")
find_path(KOILA_NVRTC_HEADERS nvrtc.h HINTS ${wheels} PATHS /usr/local/cuda PATH_SUFFIXES include)
find_library(KOILA_NVRTC NAMES libnvrtc.so.13 nvrtc NAMES_PER_DIR
             HINTS ${wheels} PATHS /usr/local/cuda PATH_SUFFIXES lib lib64)
if(NOT KOILA_NVRTC_HEADERS OR NOT KOILA_NVRTC)
  add_test(NAME gpu_source
           COMMAND sh -c "echo 'This needs NVRTC. Install environment-dev.yml, and run CMake again.'; exit 1")
  return()
endif()

add_executable(gpu_source_tests ../gpu/stand_in/cuda_only_operators.cpp)
koila_sources(gpu_source_tests . ${PROJECT_SOURCE_DIR}/runtime/kernels/cuda/nvrtc)
target_link_libraries(gpu_source_tests PRIVATE
  koila_kernel_cases koila_exact_cases koila_passes koila_runtime doctest::doctest
  ${KOILA_NVRTC})
koila_optimise(gpu_source_tests)
target_include_directories(gpu_source_tests SYSTEM PRIVATE ${KOILA_NVRTC_HEADERS})
# A fortified _longjmp refuses to change stacks.
target_compile_options(gpu_source_tests PRIVATE -U_FORTIFY_SOURCE)
set_source_files_properties(host_program.cpp PROPERTIES COMPILE_DEFINITIONS
  "KOILA_HOST_COMPILER=\"${CMAKE_CXX_COMPILER}\";KOILA_SHIM_FOLDER=\"${CMAKE_CURRENT_SOURCE_DIR}\"")

# That one sums 2^29 elements, and launch_test.cpp has a shorter one in its place.
add_test(NAME gpu_source COMMAND gpu_source_tests "--test-case-exclude=long sums lose nothing")
set_tests_properties(gpu_source PROPERTIES COST 1000)  # the longest, so it starts first
set_source_files_properties(main.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)  # it holds doctest
