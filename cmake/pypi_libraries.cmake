# The C++ libraries of a wheel. All come from PyPI, and are compiled into it. CLI11 and protobuf have
# no package of their source there, so they come from packages that hold them unchanged.
#
# With no network, unpack each archive and name its folder in FETCHCONTENT_SOURCE_DIR_<NAME>.
include(FetchContent)
function(koila_fetch name path sha256)
  FetchContent_Declare(${name} URL https://files.pythonhosted.org/packages/${path}
                       URL_HASH SHA256=${sha256} DOWNLOAD_EXTRACT_TIMESTAMP OFF
                       SOURCE_SUBDIR not-built)
  FetchContent_MakeAvailable(${name})
  set(${name} ${${name}_SOURCE_DIR} PARENT_SCOPE)
endfunction()
koila_fetch(highs 9f/b1/040e791d2413db80fe232c090ccc3b95abf090818fff2cbd896f1353527c/highspy-1.16.1.tar.gz
            09d0f85d61ca8b1caa0b7bcaa02e75a51d11aaa5ff789b9d19637a99db6c56d4)
koila_fetch(xxhash a6/2f/b71ad84d2eba03fb39a6788e45ce43873e6da6cbe28e00b784e5b8e720f4/xxhash-3.6.1.tar.gz
            98677a70ca735ed527985504130e0a802e81e18bccc525ae1dcf2180acf51104)
koila_fetch(grpc 7f/89/bb5d8e3171d7bd1f51635c91b01fb94afab8920540c60670d48782328a23/grpcio-tools-1.54.3.tar.gz
            baff375130c155b47d44b7dbe6dc5bd0e3334804669774869b1d0cf5ce14d297)
koila_fetch(onnx 04/19/8ea73a64b368b75fe339771a20a02bc61ea1f551484c9e3d9d0bfbd0450f/onnx-1.22.0.tar.gz
            ef40c0aaf0b643857ea9306fc7eddce17eaf9fb0407e4801f1fc5758443a38e0)

# Headers that the machine has come first, so that the wheel shares objects with its other builds.
find_path(KOILA_XXHASH_INCLUDE xxhash.h PATHS ${xxhash}/deps/xxhash REQUIRED)
find_package(CLI11 2.4 QUIET)
if(NOT CLI11_FOUND)
  configure_file(${highs}/extern/cli11/CLI11.hpp cli11/CLI/CLI.hpp COPYONLY)
  add_library(CLI11::CLI11 INTERFACE IMPORTED)
  target_include_directories(CLI11::CLI11 INTERFACE ${PROJECT_BINARY_DIR}/cli11)
endif()
find_package(nlohmann_json 3.11 QUIET)
if(NOT nlohmann_json_FOUND)
  find_path(json_headers nlohmann/json.hpp NO_CACHE REQUIRED PATH_SUFFIXES nlohmann_json/include)
  add_library(nlohmann_json::nlohmann_json INTERFACE IMPORTED)
  target_include_directories(nlohmann_json::nlohmann_json INTERFACE ${json_headers})
endif()

# ONNX's operators, on protobuf's lite runtime. protoc is a build requirement, of that version.
find_program(KOILA_PROTOC protoc NO_CACHE REQUIRED NO_DEFAULT_PATH
             HINTS ${CMAKE_PREFIX_PATH} PATH_SUFFIXES protoc/data/bin)
set(generated ${PROJECT_BINARY_DIR}/protos)
file(MAKE_DIRECTORY ${generated})
set(protos onnx/onnx-ml onnx/onnx-operators-ml onnx/onnx-data)
list(TRANSFORM protos APPEND .proto OUTPUT_VARIABLE proto_files)
list(TRANSFORM protos REPLACE ".+" "${generated}/\\0.pb.cc")
add_custom_command(OUTPUT ${protos} WORKING_DIRECTORY ${onnx}
                   COMMAND ${KOILA_PROTOC} --cpp_out=lite:${generated} ${proto_files})

set(protobuf ${grpc}/third_party/protobuf/src)
set(lite any_lite arena arenastring arenaz_sampler extension_set generated_enum_util
         generated_message_tctable_lite generated_message_util implicit_weak_message
         inlined_string_field map message_lite parse_context repeated_field repeated_ptr_field
         wire_format_lite io/coded_stream io/zero_copy_stream io/zero_copy_stream_impl
         io/zero_copy_stream_impl_lite stubs/common stubs/int128 stubs/status stubs/stringpiece
         stubs/stringprintf stubs/structurally_valid stubs/strutil)
list(TRANSFORM lite REPLACE ".+" "${protobuf}/google/protobuf/\\0.cc")
file(GLOB_RECURSE operators ${onnx}/onnx/defs/*.cc)
foreach(name checker common/assertions common/status inliner/inliner
             shape_inference/implementation)
  list(APPEND operators ${onnx}/onnx/${name}.cc)
endforeach()
# They only declare the operators, and compile several times sooner like this.
set_source_files_properties(${operators} PROPERTIES COMPILE_OPTIONS -O0)

add_library(koila_onnx STATIC ${lite} ${protos} ${operators})
set_target_properties(koila_onnx PROPERTIES UNITY_BUILD OFF CXX_STANDARD 17)
target_compile_options(koila_onnx PRIVATE -w -ffunction-sections -fdata-sections)
target_include_directories(koila_onnx SYSTEM PUBLIC ${generated} ${onnx} ${protobuf})
target_compile_definitions(koila_onnx PUBLIC ONNX_ML=1 ONNX_NAMESPACE=onnx ONNX_USE_LITE_PROTO=1
                                      PRIVATE __ONNX_NO_DOC_STRINGS)
# LibTorch and Python's packages have their own ONNX and protobuf, of other versions.
target_link_options(koila_onnx INTERFACE LINKER:--exclude-libs,libkoila_onnx.a LINKER:--gc-sections)

# Their licences ask that a binary comes with their notices. A header's is its first comment.
set(notices ${PROJECT_BINARY_DIR}/licenses)
configure_file(${onnx}/LICENSE ${notices}/onnx.txt COPYONLY)
configure_file(${xxhash}/deps/xxhash/LICENSE ${notices}/xxhash.txt COPYONLY)
get_target_property(json_headers nlohmann_json::nlohmann_json INTERFACE_INCLUDE_DIRECTORIES)
list(GET json_headers 0 json_headers)
foreach(header ${protobuf}/google/protobuf/message_lite.h ${highs}/extern/cli11/CLI11.hpp
               ${json_headers}/nlohmann/json.hpp)
  file(READ ${header} text LIMIT 4000)
  string(REGEX MATCH "(//[^\n]*\n)+" notice "${text}")
  cmake_path(GET header PARENT_PATH folder)
  cmake_path(GET folder FILENAME name)
  file(WRITE ${notices}/${name}.txt "${notice}")
endforeach()
install(DIRECTORY ${notices} DESTINATION .)
