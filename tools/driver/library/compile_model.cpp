#include "koila/compiler.h"
#include "tools/driver/compile/compile.h"

namespace koila {

std::vector<std::string> compile_model(const std::filesystem::path& model,
                                       const std::filesystem::path& plan,
                                       const CompileOptions& options) {
  const Compilation compiled = compile(model, options);
  write_plan(plan, compiled);
  return compiled.plan.notes;
}

}  // namespace koila
