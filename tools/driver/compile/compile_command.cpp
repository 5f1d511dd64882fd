#include "tools/driver/compile/compile_command.h"

#include <iostream>

#include "compiler/ir/text.h"
#include "tools/driver/compile/spill_advice.h"
#include "tools/driver/compile/summary.h"
#include "tools/driver/usage_error.h"

namespace koila {

std::vector<std::string> printable_passes() { return pass_names(); }

void run(CompileCommand command, void (*calibrate)(const Plan&)) {
  if (command.model.empty()) throw UsageError("name a model, or see --help");
  if (command.plan.empty())
    command.plan = std::filesystem::path(command.model).replace_extension(".plan.json");
  CompileOptions& options = command.options;
  options.observe = [&](std::string_view pass, const Graph& graph) {
    if (pass == command.print_after) std::cout << to_text(graph);
  };
  const Compilation compilation = compile_or_advise(command.model, options);
  write_plan(command.plan, compilation);
  calibrate(compilation.plan);
  print_summary(std::cout, compilation, command.plan);
}

}  // namespace koila
