add_subdirectory(kernels)

# Plan -> results. It links LibTorch, and never ONNX or the compiler.
add_library(koila_runtime SHARED)
add_library(koila::runtime ALIAS koila_runtime)
koila_sources(koila_runtime memory execute library)
target_include_directories(koila_runtime INTERFACE
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_compile_features(koila_runtime PUBLIC cxx_std_20)
# All of koila_plan goes in, so that a program has one table of symbols and not two.
target_link_libraries(koila_runtime
  PUBLIC torch
  PRIVATE $<TARGET_OBJECTS:koila_plan> koila_kernels nlohmann_json::nlohmann_json)
target_compile_definitions(koila_runtime PRIVATE
  $<TARGET_PROPERTY:koila_plan,INTERFACE_COMPILE_DEFINITIONS>)
# LibTorch keeps a pointer to the allocator in this library, so it must never be unloaded.
target_link_options(koila_runtime PRIVATE LINKER:-z,nodelete LINKER:--no-undefined)
target_link_options(koila_runtime INTERFACE ${KOILA_LIBSTDCXX_FIRST})
set_target_properties(koila_runtime PROPERTIES EXPORT_NAME runtime)

add_subdirectory(distributed)
if(KOILA_CUDA)
  add_subdirectory(cuda)
  target_link_libraries(koila_runtime PRIVATE koila_cuda)
endif()
