# `cmake --install`, find_package(koila), and an archive from `cpack`.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(libraries koila_runtime)
set(programs koila)
install(DIRECTORY runtime/include/koila TYPE INCLUDE)
if(TARGET koila_compiler_library)
  list(APPEND libraries koila_compiler_library)
  list(APPEND programs koilac)
  install(DIRECTORY tools/driver/include/koila TYPE INCLUDE)
endif()

# Koila's own files find each other by a relative path, so the tree can move. LibTorch and the other
# dependencies are looked for where they were at build time, after LD_LIBRARY_PATH.
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(${programs} PROPERTIES INSTALL_RPATH "$ORIGIN/${bin_to_lib}")
set_target_properties(${libraries} PROPERTIES
  INSTALL_RPATH "$ORIGIN"
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
set_target_properties(${programs} ${libraries} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
foreach(target IN LISTS programs libraries)
  target_link_options(${target} PRIVATE LINKER:--enable-new-dtags)
endforeach()

install(TARGETS ${programs})
install(TARGETS ${libraries} EXPORT koila INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY docs/ TYPE DOC)
install(FILES LICENSE TYPE DOC)

set(config_folder ${CMAKE_INSTALL_LIBDIR}/cmake/koila)
write_basic_package_version_file(koilaConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(EXPORT koila NAMESPACE koila:: FILE koilaTargets.cmake DESTINATION ${config_folder})
install(FILES cmake/koilaConfig.cmake ${PROJECT_BINARY_DIR}/koilaConfigVersion.cmake
        DESTINATION ${config_folder})

set(CPACK_GENERATOR TGZ)
set(CPACK_STRIP_FILES ON)
include(CPack)
