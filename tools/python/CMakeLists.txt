# The Python package. A build leaves it in python/koila, ready to be imported from there.
find_library(KOILA_TORCH_PYTHON torch_python PATHS ${TORCH_INSTALL_PREFIX}/lib NO_DEFAULT_PATH)
# CMake keeps the first Python that it finds. Before torch's is installed, that would be another.
if(KOILA_TORCH_PYTHON)
  find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
endif()
if(Python_FOUND AND NOT KOILA_TORCH_VERSION)
  execute_process(COMMAND ${Python_EXECUTABLE} -c
    "import importlib.metadata; print(importlib.metadata.version('torch'), end='')"
    OUTPUT_VARIABLE KOILA_TORCH_VERSION ERROR_QUIET)
endif()
if(NOT Python_FOUND OR NOT KOILA_TORCH_PYTHON OR NOT KOILA_TORCH_VERSION)
  if(SKBUILD)
    message(FATAL_ERROR "Koila needs Python's headers. On Debian and Ubuntu, install python3-dev")
  endif()
  message(STATUS "Koila: building without the Python package, which needs Python and its torch")
  return()
endif()

set(package ${PROJECT_BINARY_DIR}/python/koila)
Python_add_library(koila_python MODULE WITH_SOABI)
koila_sources(koila_python binding)
target_link_libraries(koila_python PRIVATE koila_driver_recording ${KOILA_TORCH_PYTHON})
# The binding only hands over arguments, and compiles in half the time like this.
set_source_files_properties(binding/module.cpp PROPERTIES COMPILE_OPTIONS "-O0;-Wno-attributes")
set_target_properties(koila_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package})

file(CONFIGURE OUTPUT ${package}/torch_version.txt CONTENT ${KOILA_TORCH_VERSION})
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.py *.pyi py.typed)
foreach(source IN LISTS sources)
  cmake_path(GET source PARENT_PATH folder)
  file(MAKE_DIRECTORY ${package}/../${folder})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${source} ${package}/../${source} SYMBOLIC)
endforeach()
