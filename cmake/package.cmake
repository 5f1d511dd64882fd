# `cmake --install`, find_package(koila), an archive from `cpack`, and a wheel's compiled part.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(libraries koila_runtime)
set(programs koila)
install(DIRECTORY runtime/include/koila TYPE INCLUDE)
if(KOILA_COMPILER)
  list(APPEND libraries koila_compiler_library)
  list(APPEND programs koilac)
  install(DIRECTORY tools/driver/include/koila TYPE INCLUDE)
endif()
if(KOILA_CUDA)
  set(opened koila_cuda)
endif()

# Koila's own files find each other by a relative path, so the tree can move.
if(SKBUILD)
  # A wheel may hold several torches' folders. Python or the launcher says where LibTorch is.
  set(core_folder lib)
  set(library_folder lib/${KOILA_ADAPTER})
  set(program_folder ${library_folder})
  list(APPEND opened koila_python)
  set_target_properties(${programs} ${libraries} ${opened} PROPERTIES
                        INSTALL_RPATH "$ORIGIN;$ORIGIN/..")
  install(FILES tools/python/_koila_launcher.py DESTINATION ${SKBUILD_PLATLIB_DIR})
else()
  # LibTorch and the other dependencies are looked for where they were at build time, after
  # LD_LIBRARY_PATH.
  set(core_folder ${CMAKE_INSTALL_LIBDIR})
  set(library_folder ${CMAKE_INSTALL_LIBDIR})
  set(program_folder ${CMAKE_INSTALL_BINDIR})
  file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  set(all ${programs} ${libraries} ${opened})
  if(KOILA_COMPILER)
    list(APPEND all koila_core)
  endif()
  set_target_properties(${all} PROPERTIES INSTALL_RPATH "$ORIGIN/${bin_to_lib};$ORIGIN"
                                          INSTALL_RPATH_USE_LINK_PATH ON)
  set_target_properties(${libraries} PROPERTIES
    VERSION ${PROJECT_VERSION}
    SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
  install(DIRECTORY docs/ TYPE DOC)
  install(FILES LICENSE TYPE DOC)
endif()

install(TARGETS ${programs} DESTINATION ${program_folder})
install(TARGETS ${libraries} EXPORT koila DESTINATION ${library_folder}
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
foreach(target IN LISTS opened)
  install(TARGETS ${target} DESTINATION ${library_folder})
endforeach()
if(KOILA_COMPILER)
  install(TARGETS koila_core EXPORT koila DESTINATION ${core_folder})
endif()

set(config_folder ${core_folder}/cmake/koila)
string(REGEX MATCH "^[0-9]+[.][0-9]+" torch_series "${Torch_VERSION}")
write_basic_package_version_file(koilaConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(EXPORT koila NAMESPACE koila:: FILE torch-${torch_series}.cmake DESTINATION ${config_folder})
install(FILES cmake/koilaConfig.cmake ${PROJECT_BINARY_DIR}/koilaConfigVersion.cmake
        DESTINATION ${config_folder})

set(CPACK_GENERATOR TGZ)
set(CPACK_STRIP_FILES ON)
include(CPack)
