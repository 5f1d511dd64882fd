#include "tools/koilac/export_command.h"

#include <iostream>
#include <memory>

#include "koila/error.h"
#include "tools/driver/export/export_onnx.h"

namespace koila {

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

}  // namespace koila
