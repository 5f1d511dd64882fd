set(fuzzed koila_import koila_passes koila_test_parser koila_test_zip koila_onnx)

koila_test(fuzz parsers replay LINK ${fuzzed})
target_compile_definitions(fuzz_tests PRIVATE KOILA_FUZZ_INPUTS="${CMAKE_CURRENT_SOURCE_DIR}/inputs")

# This needs clang, and the flags of the preset "fuzz". Other builds only tell the linter of it.
add_executable(fuzzer EXCLUDE_FROM_ALL)
koila_sources(fuzzer parsers engine)
target_link_libraries(fuzzer PRIVATE ${fuzzed})
target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
