find_package(Protobuf CONFIG REQUIRED)
find_package(ONNX REQUIRED)

koila_test(import unit LINK koila_import koila_test_zip  ONNX::onnx protobuf::libprotobuf)

# For the Python tests in this folder.
add_executable(import_server)
koila_sources(import_server server)
target_link_libraries(import_server PRIVATE koila_driver_compile koila_runtime)
koila_optimise(import_server)
