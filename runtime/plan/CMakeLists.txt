# All that the compiler and the runtime share. It is free of LibTorch.
add_library(koila_plan STATIC)
koila_sources(koila_plan . ../files ../budget)
target_link_libraries(koila_plan PRIVATE nlohmann_json::nlohmann_json)

# One header of xxHash. Like the other two libraries of headers, a wheel fetches it if it must.
find_path(KOILA_XXHASH_INCLUDE xxhash.h)
if(NOT KOILA_XXHASH_INCLUDE AND SKBUILD)
  FetchContent_Declare(xxhash GIT_REPOSITORY https://github.com/Cyan4973/xxHash.git GIT_TAG v0.8.3
                       GIT_SHALLOW ON)
  FetchContent_MakeAvailable(xxhash)
  set(KOILA_XXHASH_INCLUDE ${xxhash_SOURCE_DIR})
elseif(NOT KOILA_XXHASH_INCLUDE)
  message(FATAL_ERROR "Koila needs xxhash.h, of xxHash 0.8 or later (libxxhash-dev on Debian). "
                      "Install it, or name its folder in KOILA_XXHASH_INCLUDE")
endif()
set_source_files_properties(../files/checksum.cpp PROPERTIES
                            INCLUDE_DIRECTORIES ${KOILA_XXHASH_INCLUDE})
