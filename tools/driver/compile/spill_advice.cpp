#include "tools/driver/compile/spill_advice.h"

#include "runtime/support/bytes_text.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

/// Only the planner knows what can be spilled, so it is asked. Nothing is written.
std::string advice(const std::filesystem::path& model, CompileOptions options, std::int64_t floor) {
  options.spill = ".";
  options.observe = nullptr;
  options.with_eval = false;
  try {
    compile(model, options);
    return " With --spill DIR it fits as it is, and is slower.";
  } catch (const BudgetError& error) {
    if (error.required_bytes() > floor - (floor / 10)) return "";
    return concat(" With --spill DIR, which is slower, ", budget_flag_for(error.required_bytes()),
                  " is enough.");
  }
}

}  // namespace

Compilation compile_or_advise(const std::filesystem::path& model, const CompileOptions& options) {
  try {
    return compile(model, options);
  } catch (const BudgetError& error) {
    // Beside a GPU, the floor is already the one with spilling.
    if (!options.spill.empty() || options.stages > 1 || options.device.starts_with("cuda")) throw;
    throw BudgetError(error.what() + advice(model, options, error.required_bytes()),
                      error.required_bytes());
  }
}

}  // namespace koila
