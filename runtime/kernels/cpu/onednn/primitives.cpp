#include "runtime/kernels/cpu/onednn/primitives.h"

#include <map>
#include <mutex>
#include <new>
#include <random>
#include <string_view>

#include "runtime/kernels/cpu/host.h"
#include "runtime/plan/machine.h"

namespace koila::onednn {
namespace {

/// A recipe holds about 350 KiB of code, which the budget does not see.
constexpr std::size_t kMaxRecipes = 80;

[[noreturn]] void raise(dnnl_status_t status, std::string_view what) {
  if (status == dnnl_out_of_memory) {
    throw std::bad_alloc();
  }
  fail("oneDNN failed with status ", static_cast<int>(status), ": ", what);
}

}  // namespace

std::shared_ptr<const Recipe> cached(std::vector<std::int64_t> key,
                                     c10::function_ref<Recipe()> make) {
  engine();  // made before the recipes, so that it outlives them
  static std::mutex mutex;
  static std::map<std::vector<std::int64_t>, std::shared_ptr<const Recipe>> recipes;
  key.push_back(cpu::thread_count());
  const std::scoped_lock lock(mutex);
  if (const auto found = recipes.find(key); found != recipes.end()) {
    return found->second;
  }
  if (recipes.size() >= kMaxRecipes) {
    // A step goes round its shapes in a cycle, where dropping the oldest would drop each in turn.
    static std::minstd_rand dice;
    recipes.erase(std::next(recipes.begin(), static_cast<int>(dice() % kMaxRecipes)));
  }
  Recipe recipe;
  try {
    recipe = make();
  } catch (const dnnl::error& error) {
    // Other failures mean that oneDNN does not take these sizes or strides.
    if (error.status == dnnl_out_of_memory) {
      raise(error.status, error.what());
    }
  }
  return recipes[std::move(key)] = std::make_shared<const Recipe>(std::move(recipe));
}

const dnnl::engine& engine() {
  static const dnnl::engine kEngine = [] {
    dnnl::set_primitive_cache_capacity(0);  // or it would keep what the recipes have let go
    return dnnl::engine(dnnl::engine::kind::cpu, 0);
  }();
  return kEngine;
}

dnnl::memory::data_type data_type(DType dtype) {
  using Type = dnnl::memory::data_type;
  if (dtype == DType::f32 || dtype == DType::f64) {
    return dtype == DType::f32 ? Type::f32 : Type::f64;
  }
  return dtype == DType::bf16 ? Type::bf16 : Type::f16;
}

dnnl::primitive_attr attributes(bool accumulate) {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  attributes.set_fpmath_mode(dnnl::fpmath_mode::strict);
  if (accumulate) {
    dnnl::post_ops sum;
    sum.append_sum();
    attributes.set_post_ops(sum);
  }
  return attributes;
}

bool is_fast(const dnnl::primitive_desc_base& description) {
  if (!description) return false;
  // Without instructions for the type, "gemm:jit" calls a plain loop, at a hundredth of the speed.
  const std::string_view name = description.impl_info_str();
  return name.find("ref") == std::string_view::npos &&
         name.find("gemm:jit") == std::string_view::npos;
}

Prepared prepare(const dnnl::primitive_desc_base& description,
                 std::initializer_list<int> arguments) {
  Prepared prepared{.primitive = dnnl::primitive(description.get()),
                    .scratchpad = description.scratchpad_desc(),
                    .scratch_bytes = rounded_bytes(description.scratchpad_desc())};
  for (const int argument : arguments) {
    prepared.arguments.emplace_back(argument,
                                    description.query_md(dnnl::query::exec_arg_md, argument));
  }
  return prepared;
}

std::int64_t rounded_bytes(const dnnl::memory::desc& memory) {
  return charged_bytes(static_cast<std::int64_t>(memory.get_size()), /*cuda=*/false);
}

Execution::Execution(const Prepared& prepared, void* scratch) : prepared_(prepared) {
  const auto add = [&](int argument, const dnnl::memory::desc& description, void* data) {
    memories_.emplace_back(description, engine(), data);
    arguments_.push_back({argument, memories_.back().get()});
  };
  for (const auto& [argument, description] : prepared.arguments) {
    add(argument, description, nullptr);
  }
  if (prepared.scratch_bytes > 0) {
    add(DNNL_ARG_SCRATCHPAD, prepared.scratchpad, scratch);
  }
}

void Execution::run(std::initializer_list<void*> data) {
  thread_local const dnnl::stream kStream(engine());
  for (std::size_t i = 0; i < prepared_.arguments.size(); ++i) {
    memories_[i].set_data_handle(std::data(data)[i]);
  }
  const dnnl_status_t status =
      dnnl_primitive_execute(prepared_.primitive.get(), kStream.get(),
                             static_cast<int>(arguments_.size()), arguments_.data());
  if (status != dnnl_success) {
    raise(status, "a primitive did not run");
  }
}

}  // namespace koila::onednn
