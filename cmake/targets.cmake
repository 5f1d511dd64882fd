# Most of a small file's compile time goes into the headers, so a target's files are compiled in
# batches. File-local names must therefore differ within a target.
set(CMAKE_UNITY_BUILD ON CACHE BOOL "Compile each target's files in batches")
set(CMAKE_UNITY_BUILD_BATCH_SIZE 14)
set(CMAKE_UNITY_BUILD_RELOCATABLE ON)  # so that ccache serves other build folders too

# koila_sources(TARGET [FILE_OR_FOLDER...] [EXCEPT FILE...])
# Gives TARGET the project's include paths and warnings, and sources. A folder stands for its own
# .cpp files.
function(koila_sources target)
  cmake_parse_arguments(ARG "" "" EXCEPT ${ARGN})
  foreach(path IN LISTS ARG_UNPARSED_ARGUMENTS)
    if(NOT path MATCHES "[.]cpp$")
      file(GLOB path CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${path}/*.cpp)
      list(REMOVE_ITEM path ${ARG_EXCEPT})
    endif()
    target_sources(${target} PRIVATE ${path})
  endforeach()
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}
                                               ${PROJECT_SOURCE_DIR}/runtime/include)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
endfunction()

# koila_library(NAME STATIC|OBJECT SOURCES... [ON LAYER...] [USES LIBRARY...])
# The target koila_NAME, which stands on lower layers. SOURCES are as for koila_sources.
function(koila_library name kind)
  cmake_parse_arguments(ARG "" "" "ON;USES" ${ARGN})
  add_library(koila_${name} ${kind})
  koila_sources(koila_${name} ${ARG_UNPARSED_ARGUMENTS})
  list(TRANSFORM ARG_ON PREPEND koila_)
  target_link_libraries(koila_${name} PUBLIC ${ARG_ON} PRIVATE ${ARG_USES})
endfunction()

# The same for code that is free of LibTorch. It reads users' files and runs no kernel, so it keeps
# libstdc++'s bounds checks. Its objects are the same in every build, whatever the LibTorch.
function(koila_layer name)
  koila_library(${name} STATIC ${ARGN})
  target_compile_definitions(koila_${name} PRIVATE _GLIBCXX_ASSERTIONS)
endfunction()

# Compiles FILE alone, with a macro that is 1 if the condition holds and absent otherwise. The
# other files of its target then do not depend on the condition.
function(koila_switch file macro condition)
  set_source_files_properties(${file} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  if(${condition})
    set_property(SOURCE ${file} APPEND PROPERTY COMPILE_DEFINITIONS ${macro})
  endif()
endfunction()

# A layer of code that includes ONNX's headers. It must not see LibTorch's, since those from PyPI
# hold another protobuf.
function(koila_onnx_layer name)
  koila_layer(${name} ${ARGN} USES koila_onnx)
  target_compile_options(koila_${name} PRIVATE $<$<CONFIG:Release>:-O1> -fvisibility-inlines-hidden)
endfunction()
