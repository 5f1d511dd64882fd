# The Python package. A build leaves it in python/koila, ready to be imported from there.
find_library(KOILA_TORCH_PYTHON torch_python PATHS ${TORCH_INSTALL_PREFIX}/lib NO_DEFAULT_PATH)
# CMake keeps the first Python that it finds. Before torch's is installed, that would be another.
if(KOILA_TORCH_PYTHON)
  find_package(Python 3.10 COMPONENTS Interpreter Development.SABIModule)
endif()
if(Python_FOUND)
  execute_process(COMMAND ${Python_EXECUTABLE} -B _koila_launcher.py ${KOILA_TORCH_VERSION}
                  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR} OUTPUT_VARIABLE adapter ERROR_QUIET)
endif()
if(NOT KOILA_TORCH_PYTHON OR NOT adapter)
  if(SKBUILD)
    message(FATAL_ERROR "Koila needs Python's headers. On Debian and Ubuntu, install python3-dev")
  endif()
  message(STATUS "Koila: building without the Python package, which needs Python and its torch")
  return()
endif()
set(KOILA_ADAPTER ${adapter} CACHE INTERNAL "The folder of what is compiled for this torch")

set(package ${PROJECT_BINARY_DIR}/python/koila)
Python_add_library(koila_python MODULE USE_SABI 3.10 WITH_SOABI)
koila_sources(koila_python binding)
target_link_libraries(koila_python PRIVATE koila_driver_recording ${KOILA_TORCH_PYTHON})
set_target_properties(koila_python PROPERTIES OUTPUT_NAME _native
                                              LIBRARY_OUTPUT_DIRECTORY ${package}/lib/${adapter})

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.py py.typed)
foreach(source IN LISTS sources)
  cmake_path(GET source PARENT_PATH folder)
  file(MAKE_DIRECTORY ${package}/../${folder})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${source} ${package}/../${source} SYMBOLIC)
endforeach()
