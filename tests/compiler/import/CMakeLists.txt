koila_test(import unit LINK koila_import koila_test_zip koila_onnx)

# For the Python tests in this folder.
add_executable(import_server)
koila_sources(import_server server)
target_link_libraries(import_server PRIVATE koila_compiler_library)
koila_optimise(import_server)
