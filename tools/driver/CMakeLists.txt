# The work behind each command. Only these see the private headers of the layers below.

add_library(koila_command_line INTERFACE)
target_link_libraries(koila_command_line INTERFACE CLI11::CLI11)
target_compile_definitions(koila_command_line INTERFACE KOILA_VERSION="${PROJECT_VERSION}")
# A command line is read once, and CLI11 compiles sooner like this.
target_compile_options(koila_command_line INTERFACE $<$<CONFIG:Release>:-O1>)

# The views of a plan. The page is built in, with its style and its script inside it.
koila_layer(driver_report report ON cost)
target_link_libraries(koila_driver_report PUBLIC nlohmann_json::nlohmann_json)
foreach(part css js html)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS report/page/report.${part})
  file(READ report/page/report.${part} ${part})
endforeach()
string(CONFIGURE "${html}" page @ONLY)
file(CONFIGURE OUTPUT report_page.inc CONTENT "R\"page(@page@)page\"" @ONLY)
set_source_files_properties(report/html_view.cpp PROPERTIES
                            INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR})

koila_library(driver_calibrate STATIC calibrate ON runtime)

# `koila run` and `koila train`, which need no compiler.
koila_library(driver_data STATIC data ON runtime)
koila_library(driver_run STATIC run ON driver_data driver_calibrate
              USES nlohmann_json::nlohmann_json)
koila_library(driver_train STATIC train ON driver_run USES nlohmann_json::nlohmann_json)
if(NOT KOILA_COMPILER)
  return()
endif()

# From files and flags to a plan, which needs no runtime.
koila_layer(driver_compile compile ON passes import driver_report USES ${CMAKE_DL_LIBS})
target_include_directories(koila_driver_compile PUBLIC include)
koila_switch(compile/compile.cpp KOILA_CUDA KOILA_CUDA)

koila_library(driver_verify STATIC verify ON driver_compile driver_calibrate)
koila_library(driver_recording STATIC recording ON driver_compile driver_calibrate)

# For programs that compile at start-up, with one public header.
add_library(koila_compiler_library SHARED)
add_library(koila::compiler ALIAS koila_compiler_library)
koila_sources(koila_compiler_library library)
target_include_directories(koila_compiler_library INTERFACE
  "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include;${PROJECT_SOURCE_DIR}/runtime/include>")
target_compile_features(koila_compiler_library PUBLIC cxx_std_20)
target_link_libraries(koila_compiler_library PRIVATE koila_driver_compile)
target_link_options(koila_compiler_library PRIVATE LINKER:--no-undefined)
set_target_properties(koila_compiler_library PROPERTIES
  EXPORT_NAME compiler
  OUTPUT_NAME koila_compiler)
