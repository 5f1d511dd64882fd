// Compiles and runs models for the Python tests beside it, which have thousands: starting koilac
// and koila for each would take half an hour. A request and its reply are one line of JSON each.

#include <algorithm>
#include <iostream>
#include <nlohmann/json.hpp>

#include "compiler/import/context/axis_tracker.h"
#include "compiler/import/onnx/import.h"
#include "compiler/import/torch/aten/program.h"
#include "compiler/ir/operator.h"
#include "koila/runner.h"
#include "runtime/io/safetensors.h"
#include "tests/compiler/import/server/calls.h"
#include "tools/driver/compile/compile.h"

namespace koila {
namespace {

using Json = nlohmann::json;

void write_tensors(const std::filesystem::path& path, const NamedTensors& tensors) {
  std::vector<TensorSource> sources;
  for (const auto& [name, tensor] : tensors) {
    if (!tensor.defined()) continue;
    sources.push_back(
        {name, aten_dtype(static_cast<int>(tensor.scalar_type())), tensor.sizes().vec(),
         [dense = tensor.tensor_data().contiguous()](AtomicFile& file) {
           file.write({static_cast<const std::byte*>(dense.const_data_ptr()), dense.nbytes()});
         }});
  }
  AtomicFile file(path);
  write_safetensors(file, sources);
  file.commit();
}

CompileOptions options_of(const Json& request) {
  const auto list = [&](const char* name) {
    return request.value(name, std::vector<std::string>());
  };
  CompileOptions options{.budget = request.value("budget", "4GiB"),
                         .device = "cpu",
                         .example = request.value("example", ""),
                         .dims = list("dims"),
                         .batch_axes = list("batch_axes"),
                         .loss = request.value("loss", ""),
                         .outputs = list("outputs"),
                         .inference = request.value("inference", false),
                         .grad_inputs = list("grad_inputs"),
                         .freeze = list("freeze"),
                         .train = list("train"),
                         .batchnorm = request.value("batchnorm", ""),
                         .as_exported = request.value("as_exported", false),
                         .unchunked = request.value("unchunked", false),
                         .with_eval = false};
  options.precision = request.value("precision", options.precision);
  options.spill = request.value("spill", "");
  if (request.contains("chunk")) options.chunk = request.at("chunk");
  return options;
}

/// True if the rules let some node that does work take a batch axis in chunks.
bool can_split(const Graph& step) {
  AxisTracker tracker;
  for (const Leaf& leaf : step.leaves) {
    if (leaf.batch_axis) tracker.start(step, leaf.value, *leaf.batch_axis);
  }
  return std::ranges::any_of(step.nodes, [&](const Node& node) {
    const AxisTracker::Step taken = tracker.follow(step, node);
    return !node.op->is_free() &&
           (taken == AxisTracker::Step::along || taken == AxisTracker::Step::reduces);
  });
}

Json serve(const Json& request) {
  if (!request.contains("folder")) {
    return {{"onnx", onnx_operators()},
            {"functions", standard_functions()},
            {"aten", aten_operators()}};
  }
  const std::filesystem::path folder = request.at("folder").get<std::string>();
  if (request.contains("calls")) {
    write_tensors(folder / "results.safetensors",
                  run_calls(request, read_tensors(folder / "inputs.safetensors")));
    return Json::object();
  }
  CompileOptions options = options_of(request);
  bool splittable = false;
  options.observe = [&](std::string_view pass, const Graph& step) {
    if (pass == pass_names().back()) splittable = can_split(step);
  };
  const Compilation compiled = compile(request.at("model").get<std::string>(), options);
  std::int64_t held_bytes = 0;
  Bindings hints;
  for (const auto& [name, size] : compiled.plan.hints) hints.set(Symbol(name), size);
  for (const Buffer& buffer : compiled.plan.main.buffers)
    held_bytes += bytes_of(buffer).evaluate(hints);
  Json reply{{"notes", compiled.plan.notes},
             {"splittable", splittable},
             {"held_bytes", held_bytes},
             {"unchunked_bytes", compiled.plan.unchunked_peak_bytes}};
  if (request.value("plan_only", false)) return reply;

  write_plan(folder / "plan.json", compiled);
  Runner runner(folder / "plan.json");
  const NamedTensors inputs = read_tensors(folder / "inputs.safetensors");
  const StepResult step =
      request.value("forward", false) ? runner.forward(inputs) : runner.step(inputs);

  NamedTensors results{{"loss", step.loss}};
  for (const auto& [name, tensor] : step.outputs) results["output/" + name] = tensor;
  for (const auto& [name, tensor] : step.input_gradients) results["grad/" + name] = tensor;
  for (const auto& [name, tensor] : runner.named_parameters())
    results["grad/" + name] = tensor.grad();
  for (const auto& [name, tensor] : runner.named_buffers()) results["state/" + name] = tensor;
  write_tensors(folder / "results.safetensors", results);
  reply["chunks"] = step.chunks;
  reply["peak_bytes"] = runner.budget().peak_bytes();
  return reply;
}

}  // namespace
}  // namespace koila

int main() {
  using koila::Json;
  for (std::string line; std::getline(std::cin, line);) {
    Json reply;
    try {
      reply = koila::serve(Json::parse(line));
    } catch (const koila::Error& error) {
      reply = {{"refusal", error.what()}};
    } catch (const std::exception& error) {
      reply = {{"fault", error.what()}};
    }
    std::cout << reply.dump(-1, ' ', false, Json::error_handler_t::replace) << '\n' << std::flush;
  }
}
