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
koila_layer(driver_compile compile ON passes import driver_report)
target_include_directories(koila_driver_compile PUBLIC include)

# The compiler but for what needs LibTorch, so that a wheel holds it once for all its torches. It
# stands on nothing: the libraries that are loaded with it supply the runtime and the rest.
add_library(koila_core SHARED)
set(layers ir ops import_common import_aten import transform lower schedule partition passes
           driver_report driver_compile)
if(KOILA_ONNX)
  koila_onnx_layer(driver_export export)
  list(APPEND layers import_onnx import_proto driver_export)
  target_link_libraries(koila_core PRIVATE koila_onnx)
endif()
foreach(layer IN LISTS layers)
  target_sources(koila_core PRIVATE $<TARGET_OBJECTS:koila_${layer}>)
endforeach()
set_target_properties(koila_core PROPERTIES EXPORT_NAME core)

# The rest of it, and one public header for programs that compile at start-up.
add_library(koila_compiler_library SHARED $<TARGET_OBJECTS:koila_import_probe>
                                          $<TARGET_OBJECTS:koila_import_torch>)
add_library(koila::compiler ALIAS koila_compiler_library)
koila_sources(koila_compiler_library library)
target_include_directories(koila_compiler_library PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(koila_compiler_library PUBLIC koila_core koila_runtime)
target_link_options(koila_compiler_library PRIVATE LINKER:--no-undefined)
set_target_properties(koila_compiler_library PROPERTIES
  EXPORT_NAME compiler
  OUTPUT_NAME koila_compiler)

koila_library(driver_verify STATIC verify ON compiler_library driver_calibrate
              USES nlohmann_json::nlohmann_json)
koila_library(driver_doctor STATIC doctor ON driver_verify)
target_compile_options(koila_driver_doctor PRIVATE -O0)
koila_library(driver_recording STATIC recording ON compiler_library driver_calibrate
              USES nlohmann_json::nlohmann_json)
