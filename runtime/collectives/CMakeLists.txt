# What ranks say to each other is always built, and is all that a lone rank needs. The folder c10d
# carries it between processes.
koila_library(collectives OBJECT . ON memory USES torch)

if(NOT KOILA_DISTRIBUTED)
  return()
endif()
# PyPI's torch is used without its own targets, and has Gloo and NCCL.
set(torch_features USE_DISTRIBUTED USE_C10D_GLOO)
if(TARGET torch_cpu)
  get_target_property(torch_features torch_cpu INTERFACE_COMPILE_DEFINITIONS)
endif()
if(NOT "USE_C10D_GLOO" IN_LIST torch_features)
  message(FATAL_ERROR "This LibTorch has no Gloo. Configure with -DKOILA_DISTRIBUTED=OFF")
endif()

koila_sources(koila_collectives c10d/backends.cpp c10d/transport.cpp)
target_compile_definitions(koila_collectives PRIVATE KOILA_C10D ${torch_features})

# LibTorch holds Gloo, and ships a header that includes five of Gloo's without shipping those.
foreach(header algorithm common/error context rendezvous/store transport/device)
  file(CONFIGURE OUTPUT include/gloo/${header}.h
       CONTENT "#include \"runtime/collectives/c10d/gloo_names.h\"\n")
endforeach()
target_include_directories(koila_collectives SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/include)
