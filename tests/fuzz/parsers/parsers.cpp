#include "tests/fuzz/parsers/parsers.h"

#include <map>
#include <stdexcept>

#include "compiler/import/onnx/import.h"
#include "compiler/import/torch/exported.h"
#include "compiler/ir/text.h"
#include "compiler/ir/verify.h"
#include "passes/pipeline.h"
#include "runtime/cost/simulate.h"
#include "runtime/io/npy.h"
#include "runtime/io/safetensors.h"
#include "runtime/io/torch_save.h"
#include "runtime/plan/plan_file.h"
#include "runtime/support/budget.h"
#include "runtime/support/fail.h"
#include "tests/support/parse_graph.h"
#include "tests/support/scratch_folder.h"
#include "tests/support/zip_bytes.h"

namespace koila {
namespace {

/// What holds of whatever was accepted. Here a refusal is a fault too.
template <class Check>
void insist(const char* what, const Check& holds) {
  try {
    if (!holds()) fail("it differs");
  } catch (const Error& error) {
    throw std::logic_error(concat(what, ": ", error.what()));
  }
}

std::filesystem::path file_with(std::string_view bytes) {
  static ScratchFolder folder;
  return folder.write("input", bytes);
}

/// A copy that ends where its allocation does, so that a read past it is seen.
Blob blob_of(std::string_view bytes) {
  const auto view = std::as_bytes(std::span(bytes));
  return make_blob({view.begin(), view.end()});
}

void read_size(std::string_view text) {
  budget_problem(std::string(text));
  const Size size = parse_size(text);
  Bindings values;
  for (const Symbol symbol : size.symbols()) values.set(symbol, 3);
  const std::int64_t value = size.evaluate(values);
  const Size again = parse_size(size.text());
  insist("a size's text", [&] { return again.evaluate(values) == value; });
}

void read_plan_text(std::string_view text) {
  const PlanFile file = plan_from_json(text);
  const Setting setting{file.plan, file.plan.main, hints_of(file.plan), {}};
  trace(setting, choose(setting, file.plan.budget_bytes));
}

void read_ir(std::string_view text) {
  const std::string printed = to_text(parse_graph(text));
  to_text(parse_graph(printed));
}

void read_safetensors(std::string_view bytes) {
  const SafetensorsReader reader(file_with(bytes));
  for (const TensorEntry& entry : reader.entries()) {
    insist("a tensor of a safetensors file", [&] {
      std::vector<std::byte> elements(entry.bytes);
      reader.read(entry, elements);
      return entry.bytes == checked_bytes(entry.name, entry.dtype, entry.shape);
    });
  }
}

void read_npy(std::string_view bytes) {
  const StoredArray array = read_npy_header(InputFile(file_with(bytes)), 0, std::ssize(bytes));
  insist("the array of a .npy file",
         [&] { return array.offset + array.bytes() == std::ssize(bytes); });
}

void read_saved_data(std::string_view bytes) {
  const InputFile file(file_with(bytes));
  for (const auto& [name, array] : read_torch_save(file, read_zip_directory(file))) {
    if (!array || array->bytes() == 0) continue;
    std::int64_t last = array->offset;
    for (std::size_t d = 0; d < array->shape.size(); ++d)
      last += (array->shape[d] - 1) * array->strides[d] * array->type.bytes;
    insist("a tensor from torch.save", [&] { return last + array->type.bytes <= file.size(); });
  }
}

void check_imported(const Graph& graph) {
  insist("an imported graph", [&] {
    verify(graph);
    return !graph.outputs.empty();
  });
}

void read_pt2(std::string_view bytes) {
  std::string archive(bytes);
  if (const std::size_t gap = bytes.find("\n\n"); !bytes.starts_with("PK") && gap != bytes.npos) {
    archive = zip_bytes({{"models/model.json", archive.substr(0, gap)},
                         {"data/weights/model_weights_config.json", archive.substr(gap)},
                         {"data/weights/w", std::string(1024, '?')},
                         {"data/constants/model_constants_config.json", R"({"config": {}})"}});
  }
  check_imported(import_exported(Archive(blob_of(archive)), {}));
}

void read_onnx(std::string_view bytes) {
  const OnnxModel model = parse_onnx(blob_of(bytes), file_with(""));
  const Graph graph = import_onnx(model, {.inference = true});
  check_imported(graph);
  make_plan(graph, {.objective = {.inference = true}});
  check_imported(import_onnx(model, {}));
}

}  // namespace

bool accepts(std::string_view parser, std::string_view bytes) {
  static const std::map<std::string_view, void (*)(std::string_view)> readers{
      {"size", read_size}, {"plan", read_plan_text},
      {"ir", read_ir},     {"safetensors", read_safetensors},
      {"npy", read_npy},   {"pt2", read_pt2},
      {"onnx", read_onnx}, {"pt", read_saved_data}};
  try {
    readers.at(parser)(bytes);
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace koila
