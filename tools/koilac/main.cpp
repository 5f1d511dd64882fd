// The command line of koilac. The work is in tools/driver.

#include <cmath>
#include <iostream>
#include <memory>

#include "koila/error.h"
#include "tools/driver/calibrate/calibrate.h"
#include "tools/driver/command_line.h"
#include "tools/driver/compile/compile_command.h"
#include "tools/driver/compile/fit.h"
#include "tools/driver/doctor/doctor.h"
#include "tools/driver/export/export_onnx.h"
#include "tools/driver/report/inspect.h"
#include "tools/driver/verify/verify.h"

namespace koila {
namespace {

/// The flags that say how a model is compiled. `options` must outlive the parse.
void add_compile_options(CLI::App& app, CompileOptions& options) {
  const auto one = [&](const char* flag, auto& field, const char* form, const char* help) {
    return app.add_option(flag, field, help)->type_name(form);
  };
  // One value for each use, so that the model's path may follow.
  const auto many = [&](const char* flag, auto& field, const char* form, const char* help) {
    one(flag, field, form, help)->allow_extra_args(false);
  };
  one("--budget", options.budget, "auto|SIZE", "Memory for a step: bytes, 512MiB, 1.5GB or 80%")
      ->capture_default_str();
  one("--device", options.device, "cpu|cuda[:N]", "By default a GPU, where there is one");
  one("--example", options.example, "FILE", "A safetensors batch whose shapes are planned for");
  many("--dim", options.dims, "NAME=N", "A size to plan for, or a range LEAST..MOST to guarantee");
  many("--batch-axis", options.batch_axes, "INPUT=AXIS|none", "Overrides the guess");
  one("--loss", options.loss, "cross-entropy|mse|l1|bce",
      "Appends a mean loss, and the input 'target'");
  one("--loss-model", options.loss_model, "FILE", "Appends a loss that was exported by itself");
  many("--loss-output", options.loss_outputs, "NAME[=WEIGHT]",
       "A scalar output that is a term of the loss");
  many("--output", options.outputs, "NAME", "An output to return beside the loss");
  app.add_flag("--inference", options.inference, "Forward only, in eval mode");
  many("--grad-input", options.grad_inputs, "NAME", "Also differentiates by this input");
  many("--freeze", options.freeze, "GLOB", "Parameters that get no gradient");
  many("--train", options.train, "GLOB", "The only parameters that get a gradient");
  one("--optimizer", options.optimizer, "none|sgd|momentum|adam",
      "Reserves its state; by default adam with auto or a percentage, and none with a size");
  one("--batchnorm", options.batchnorm, "batch|frozen|ghost", "By default what the file says");
  app.add_flag("--as-exported", options.as_exported,
               "Trains the file as it is, even where it shows that the module differed");
  one("--precision", options.precision, "file|bf16|fp16",
      "Rounds matrix products and convolutions to 16 bits, and keeps float32 weights");
  one("--spill", options.spill, "DIR",
      "Lets what does not fit lie in files there, or beside a GPU, in `host` memory");
  one("--chunk", options.chunk, "N", "Forces chunks of at most N samples");
}

void add_inspect_command(CLI::App& app) {
  const auto options = std::make_shared<InspectOptions>();
  CLI::App* command = app.add_subcommand("inspect", "Show where a plan's memory goes");
  command->add_option("plan", options->plan, "A plan that koilac wrote")->required();
  command->add_option("--budget", options->budget, "Show what the plan does in this budget")
      ->check(is_budget());
  command->add_flag("--json", options->json, "Print the report as JSON");
  command->add_option("--html", options->html, "Write the report as one page");
  command->callback([options] { inspect(*options); });
}

void add_verify_command(CLI::App& app) {
  const auto options = std::make_shared<VerifyOptions>();
  CLI::App* command =
      app.add_subcommand("verify", "Check that chunked and whole give the same result");
  command->add_option("model", options->model, "As for compiling")->required();
  add_compile_options(*command, options->compile);
  command->add_option("--plan", options->plan,
                      "Check this plan, which was compiled with the same options");
  command
      ->add_option("--whole-budget", options->whole_budget, "Memory for the step that runs whole")
      ->check(is_budget())
      ->capture_default_str();
  command->add_option("--tolerance", options->tolerance,
                      "The largest relative error; by default 0.001, or 0.05 with 16-bit types");
  command->add_flag("--tf32", options->tf32, "As for koila run");
  command->callback([options] {
    const double tolerance = options->tolerance.value_or(0);
    if (!std::isfinite(tolerance) || tolerance < 0)
      throw CLI::ValidationError("--tolerance", "must be a number from 0 up");
    verify_model(*options);
  });
}

void add_fit_command(CLI::App& app) {
  const auto options = std::make_shared<FitOptions>();
  CLI::App* command =
      app.add_subcommand("fit", "Find the largest batch or length that fits a budget");
  command->add_option("model", options->model, "As for compiling")->required();
  command->add_option("--maximize", options->dim, "The name of the size")
      ->type_name("DIM")
      ->required();
  command->add_flag("--json", options->json, "Print the answer as JSON");
  add_compile_options(*command, options->compile);
  command->callback([options] { find_fit(*options); });
}

void add_export_command(CLI::App& app) {
  struct Paths {
    std::string model;
    std::string checkpoint;
    std::string output;
  };
  const auto paths = std::make_shared<Paths>();
  CLI::App* command = app.add_subcommand("export", "Write trained weights back into an ONNX model");
  command->add_option("model", paths->model, "The ONNX model")->required();
  command->add_option("--checkpoint", paths->checkpoint, "From koila train or Runner::save")
      ->required();
  command->add_option("-o", paths->output, "The new model")->required();
  command->callback([paths] {
#ifdef KOILA_WITHOUT_ONNX
    throw Error("this build of Koila has no ONNX, which koilac export writes");
#else
    const std::size_t count = export_onnx(paths->model, paths->checkpoint, paths->output);
    std::cout << "Wrote " << paths->output << " with " << count << " tensors from "
              << paths->checkpoint << ".\n";
#endif
  });
}

void add_commands(CLI::App& app) {
  const auto command = std::make_shared<CompileCommand>();
  app.add_option("model", command->model, "An ONNX, TorchScript or .pt2 file")->type_name("FILE");
  app.add_option("-o", command->plan, "By default the model's path with the suffix .plan.json")
      ->type_name("PLAN");
  add_compile_options(app, command->options);
  app.add_option("--ranks", command->options.ranks,
                 "Plans for N data-parallel processes, and runs in any number")
      ->type_name("N");
  app.add_option("--stages", command->options.stages,
                 "Cuts the model into a pipeline of N processes, each with its own weights")
      ->type_name("N");
  app.add_option("--print-after", command->print_after, "Prints the IR after this pass")
      ->check(CLI::IsMember(printable_passes()));
  app.require_subcommand(0, 1);
  add_inspect_command(app);
  add_verify_command(app);
  add_fit_command(app);
  add_export_command(app);
  app.add_subcommand("doctor", "As koila doctor")->callback([] { run_doctor(KOILA_VERSION); });
  app.callback([&app, command] {
    if (app.get_subcommands().empty()) run(*command, calibrate_for);
  });
}

}  // namespace
}  // namespace koila

int main(int count, char** arguments) {
  return koila::run_command_line("koilac",
                                 "Compiles a model into a plan that runs inside a memory budget.",
                                 count, arguments, koila::add_commands);
}
