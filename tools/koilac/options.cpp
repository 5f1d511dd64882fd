#include "tools/koilac/options.h"

namespace koila {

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

}  // namespace koila
