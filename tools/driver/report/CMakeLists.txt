# The views of a plan. They need neither LibTorch nor the compiler.
add_library(koila_report STATIC)
koila_sources(koila_report .)
target_link_libraries(koila_report PUBLIC koila_plan CLI11::CLI11 nlohmann_json::nlohmann_json)

# The page is built into the program, with its style and its script inside it.
foreach(part css js html)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page/report.${part})
  file(READ page/report.${part} ${part})
endforeach()
string(CONFIGURE "${html}" page @ONLY)
file(CONFIGURE OUTPUT report_page.inc CONTENT "R\"page(@page@)page\"" @ONLY)
target_include_directories(koila_report PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
