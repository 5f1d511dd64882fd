# A wheel is built for the torch that Python has.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
set(KOILA_TORCH_OF ${Python_EXECUTABLE} CACHE FILEPATH "The Python whose torch the wheel is for")

# pip hides the installed packages from a build by a PYTHONPATH of its own, which -E ignores. If
# there is no torch among them, pip has put one on that path.
set(question [[
import torch, torch.utils
print(torch.__version__, torch.utils.cmake_prefix_path, int(bool(torch.version.cuda)), sep=";", end="")
]])
foreach(flags IN ITEMS -E "")
  execute_process(COMMAND ${KOILA_TORCH_OF} ${flags} -c "${question}"
                  OUTPUT_VARIABLE answer ERROR_VARIABLE problem RESULT_VARIABLE failed)
  if(NOT failed)
    break()
  endif()
endforeach()
if(failed)
  message(FATAL_ERROR "${KOILA_TORCH_OF} cannot import torch. Install torch first.\n${problem}")
endif()
list(POP_FRONT answer KOILA_TORCH_VERSION torch_prefix has_cuda)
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
  set(KOILA_CUDA ${has_cuda})
endif()
