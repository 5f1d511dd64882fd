#pragma once

// What the oneDNN kernels share.

#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <dnnl.hpp>
#include <initializer_list>
#include <memory>
#include <utility>
#include <vector>

#include "runtime/kernels/array.h"

namespace koila::onednn {

/// A primitive, and all that is needed to run it.
struct Prepared {
  dnnl::primitive primitive;
  std::vector<std::pair<int, dnnl::memory::desc>> arguments;
  dnnl::memory::desc scratchpad;
  std::int64_t scratch_bytes = 0;  // a multiple of 64
};

/// The primitives of one kernel call, or none if oneDNN has no fitting form.
using Recipe = std::vector<Prepared>;

/// Preparing takes about a millisecond, so a few recipes are kept. The key must tell
/// all that `make` depends on but the thread count.
std::shared_ptr<const Recipe> cached(std::vector<std::int64_t> key,
                                     c10::function_ref<Recipe()> make);

const dnnl::engine& engine();
dnnl::memory::data_type data_type(DType dtype);
/// Scratch from the caller, and no rounding of float32 whatever the environment asks for.
dnnl::primitive_attr attributes(bool accumulate);
/// False for no form, and for the reference loops, which are slower than the portable kernels.
bool is_fast(const dnnl::primitive_desc_base& description);
Prepared prepare(const dnnl::primitive_desc_base& description,
                 std::initializer_list<int> arguments);

std::int64_t rounded_bytes(const dnnl::memory::desc& memory);

/// Runs a primitive any number of times, on one thread.
class Execution {
 public:
  Execution(const Prepared& prepared, void* scratch);
  /// The data are in the order of the prepared arguments. Any beyond those are ignored.
  void run(std::initializer_list<void*> data);

 private:
  const Prepared& prepared_;
  c10::SmallVector<dnnl::memory, 5> memories_;
  c10::SmallVector<dnnl_exec_arg_t, 5> arguments_;
};

}  // namespace koila::onednn
