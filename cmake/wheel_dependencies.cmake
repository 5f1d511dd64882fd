# What a wheel is built against: the torch that is installed, and whatever else this machine has.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)

# pip hides the installed packages from a build by a PYTHONPATH of its own, which -E ignores.
set(question [[
import importlib.metadata, torch, torch.utils
print(importlib.metadata.version("torch"), torch.utils.cmake_prefix_path,
      int(torch.cuda.is_available()), sep=";", end="")
]])
foreach(flags IN ITEMS -P "-P;-E")
  execute_process(COMMAND ${Python_EXECUTABLE} ${flags} -c "${question}"
                  OUTPUT_VARIABLE answer ERROR_VARIABLE problem RESULT_VARIABLE failed)
  if(NOT failed)
    break()
  endif()
endforeach()
if(failed)
  message(FATAL_ERROR "Koila is built for the torch that is installed, and ${Python_EXECUTABLE} "
    "cannot import one. Install torch first. With a tool other than pip, also install "
    "scikit-build-core and pass --no-build-isolation.\n${problem}")
endif()
list(POP_FRONT answer KOILA_TORCH_VERSION torch_prefix has_gpu)
if(KOILA_TORCH_VERSION VERSION_LESS 2.10)
  message(FATAL_ERROR "Koila needs torch 2.10 or later, and ${KOILA_TORCH_VERSION} is installed")
endif()

# The build folder may have served another torch.
unset(Torch_DIR CACHE)
unset(Caffe2_DIR CACHE)
unset(KOILA_TORCH_PYTHON CACHE)
file(REAL_PATH ${torch_prefix} torch_prefix)  # in conda, it is a link into the environment
list(PREPEND CMAKE_PREFIX_PATH ${torch_prefix})

if(NOT DEFINED KOILA_CUDA)
  set(KOILA_CUDA ${has_gpu})
endif()

if(NOT DEFINED KOILA_ONNX)
  find_package(Protobuf CONFIG QUIET)
  if(Protobuf_FOUND)
    find_package(ONNX 1.22 QUIET)
  endif()
  if(NOT ONNX_FOUND)
    set(KOILA_ONNX OFF)
    message(STATUS "Koila: building without ONNX; koilac will read .pt2 and TorchScript files")
  endif()
endif()

# Two libraries of headers. One that is not installed is fetched from its makers.
include(FetchContent)
function(koila_headers name version repository tag)
  find_package(${name} ${version} QUIET GLOBAL)
  if(NOT ${name}_FOUND)
    FetchContent_Declare(${name} GIT_REPOSITORY https://github.com/${repository}.git GIT_TAG ${tag}
                         GIT_SHALLOW ON EXCLUDE_FROM_ALL SYSTEM OVERRIDE_FIND_PACKAGE)
    FetchContent_MakeAvailable(${name})
  endif()
endfunction()
koila_headers(nlohmann_json 3.11 nlohmann/json v3.11.3)
koila_headers(CLI11 2.4 CLIUtils/CLI11 v2.7.2)
