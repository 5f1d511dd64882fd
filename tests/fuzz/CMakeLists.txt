koila_test(fuzz parsers replay LINK koila_import koila_test_parser koila_test_zip)
target_compile_definitions(fuzz_tests PRIVATE KOILA_FUZZ_INPUTS="${CMAKE_CURRENT_SOURCE_DIR}/inputs")

# This needs clang, and the flags of the preset "fuzz". Other builds only tell the linter of it.
add_executable(fuzzer EXCLUDE_FROM_ALL)
koila_sources(fuzzer parsers engine)
target_link_libraries(fuzzer PRIVATE koila_import koila_test_parser koila_test_zip)
target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
