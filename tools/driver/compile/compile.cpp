#include "tools/driver/compile/compile.h"

#include <algorithm>
#include <deque>
#include <iomanip>

#include "compiler/import/load_model.h"
#include "compiler/ir/control_flow.h"
#include "passes/transform/attach_loss.h"
#include "runtime/io/atomic_file.h"
#include "runtime/io/distinct_files.h"
#include "runtime/io/mapped_file.h"
#include "runtime/io/safetensors.h"
#include "runtime/kernels/cuda_library.h"
#include "runtime/plan/parts.h"
#include "runtime/plan/plan_file.h"
#include "runtime/plan/provenance.h"
#include "runtime/plan/ranks.h"
#include "runtime/plan/spill.h"
#include "runtime/support/digest.h"
#include "runtime/support/fail.h"
#include "tools/driver/compile/flags.h"
#include "tools/driver/compile/gpu_probe.h"
#include "tools/driver/compile/model_digests.h"
#include "tools/driver/compile/plan_or_spill.h"

namespace koila {
namespace {

/// Enough for an input that is a shape.
constexpr std::int64_t kSmallExampleBytes = 256;

std::string default_device() {
  return cuda_library_problem().empty() && free_gpu_memory(0) ? "cuda" : "cpu";
}

FreeMemory free_memory_of(const std::string& device) {
  if (device == "cpu") return free_host_memory();
  const auto free =
      free_gpu_memory(device == "cuda" ? 0 : std::stoi(device.substr(device.find(':') + 1)));
  if (!free)
    fail("this machine has no ", device, " to measure. To compile for one, give --budget a size");
  return *free;
}

Graph load_with_loss(const std::filesystem::path& path, const std::filesystem::path& loss,
                     const ImportOptions& options) {
  Graph model = load_model(path, options);
  if (loss.empty()) return model;

  // The loss is read twice: for its inputs' names, and then at the sizes that the model gives them.
  ImportOptions of_loss{.inference = options.inference,
                        .batchnorm = options.batchnorm,
                        .train = options.train,
                        .freeze = options.freeze,
                        .as_exported = options.as_exported,
                        .is_loss = true};
  const Graph unsized = load_model(loss, of_loss);
  of_loss.example = options.example;
  const Bindings hints = hints_of(model);
  for (const auto& [name, value] : loss_connections(model, unsized)) {
    const auto sizes = evaluate(model.type(value).shape, hints);
    of_loss.example[name] = {model.type(value).dtype, {sizes.begin(), sizes.end()}};
  }
  return attach_loss(std::move(model), load_model(loss, of_loss));
}

/// Memory grows with each size, so the plan for the most serves a whole range unless a guard
/// breaks.
void check_ranges(const Graph& graph, const std::vector<DimRange>& ranges) {
  constexpr std::int64_t kTried = 1024;  // from each end; guards are bounds or divisibility
  std::vector<Guard> guards = graph.guards;
  for (const BasicBlock& block : graph.control ? graph.control->blocks : std::vector<BasicBlock>())
    guards.insert(guards.end(), block.guards.begin(), block.guards.end());
  std::erase_if(guards, [](const Guard& guard) { return has_data_size(guard.right - guard.left); });
  for (const auto& [name, least, most] : ranges) {
    Bindings sizes = hints_of(graph);
    for (std::int64_t value = least; value < most; ++value) {
      if (value == least + kTried) value = std::max(value, most - kTried);
      sizes.set(Symbol(graph.hints.contains(name) ? name : name + '?'), value);
      for (const Guard& guard : guards) {
        const std::int64_t slack = (guard.right - guard.left).evaluate(sizes);
        if (guard.equal ? slack == 0 : slack >= 0) continue;
        fail("--dim ", name, "=", least, "..", most, " cannot be guaranteed: ", guard.source,
             " needs ", guard.left, guard.equal ? " == " : " <= ", guard.right, ", which fails at ",
             value);
      }
    }
  }
}

/// What a resumed run must repeat. The budget, the device and the precision change only rounding.
std::map<std::string, std::string> objective_flags(const CompileOptions& options,
                                                   const PlanOptions& planning) {
  std::map<std::string, std::string> flags{{"--loss", options.loss},
                                           {"--loss-model", ""},
                                           {"--loss-output", ""},
                                           {"--batchnorm", options.batchnorm}};
  if (options.loss_model.empty()) {
    std::vector<LossTerm> terms = planning.objective.loss_outputs;
    std::ranges::stable_sort(terms, {}, &LossTerm::output);
    std::string& text = flags["--loss-output"];
    for (const auto& [name, weight] : terms)
      text += concat(text.empty() ? "" : " ", name, "=", std::setprecision(15), weight);
  } else {
    const MappedFile file(options.loss_model);
    flags["--loss-model"] =
        concat("a file with the digest ", std::hex,
               digest({reinterpret_cast<const char*>(file.bytes().data()), file.bytes().size()}));
  }
  if (planning.pinned_chunk)
    flags["--batchnorm"] += concat(" with --chunk ", planning.max_chunk.value_or(0));
  for (auto& [flag, value] : flags) {
    if (value.empty()) value = "not given";
  }
  return flags;
}

void write_files(AtomicFile& plan, AtomicFile& weights, const Compiled& compiled) {
  std::vector<TensorSource> sources;
  sources.reserve(compiled.weights.size());
  for (const Weight& weight : compiled.weights) {
    sources.push_back({weight.name, weight.type.dtype, evaluate(weight.type.shape, {}),
                       [&weight](AtomicFile& file) { file.write(weight.data.bytes); }});
  }
  const std::string checksum = write_safetensors(weights, sources);
  plan.write(to_json({compiled.plan, weights.path().filename().string(), checksum}));
}

}  // namespace

Compilation compile(const std::filesystem::path& model, const CompileOptions& options) {
  ImportOptions importing = read_import_options(options);
  importing.shapes_only = options.shapes_only;
  PlanOptions planning = read_plan_options(options);
  planning.model = model.filename().string();
  if (planning.device.empty()) planning.device = default_device();
  if (planning.spill == kSpillToHost && planning.device == "cpu")
    throw UsageError("--spill host is for a GPU. On the CPU, name a folder");
  planning.stream = options.inference || !planning.spill.empty() || planning.device != "cpu";
  const Budget budget =
      resolve_budget(options.budget, [&] { return free_memory_of(planning.device); });
  planning.budget_bytes = budget.bytes;
  if (options.optimizer.empty() && budget.relative && !options.inference)
    planning.optimizer = Optimizer::adam;

  if (!options.example.empty()) {
    const SafetensorsReader example(options.example);
    for (const TensorEntry& entry : example.entries()) {
      importing.example[entry.name] = {entry.dtype, {entry.shape.begin(), entry.shape.end()}};
      if (entry.bytes > kSmallExampleBytes) continue;
      std::vector<std::byte> bytes(entry.bytes);
      example.read(entry, bytes);
      importing.example_data[entry.name] = make_blob(std::move(bytes));
    }
    if (importing.example.contains("target"))
      planning.objective.target = importing.example["target"];
  }

  const OpenedFiles model_files;
  Graph graph = load_with_loss(model, options.loss_model, importing);
  check_ranges(graph, read_dims(options));
  if (!options.inference && !options.shapes_only) {
    planning.objective_flags = objective_flags(options, planning);
    planning.objective_flags.merge(model_digests(graph, model_files.paths()));
  }
  if (planning.mixed_precision == DType::f16) planning.objective_flags[kFloat16] = "yes";
  if (planning.pinned_chunk) {
    graph.notes.push_back(
        concat("--batchnorm ghost changes the result: statistics are those of each chunk of up to ",
               planning.max_chunk.value_or(0), " samples"));
  } else if (importing.batchnorm == Statistics::frozen && !options.inference) {
    graph.notes.emplace_back(
        "--batchnorm frozen changes the result: running statistics are used, and not updated");
  }
  std::optional<Graph> eval;
  if (options.with_eval && !options.inference) {
    importing.inference = true;
    importing.batchnorm.reset();
    importing.names_outputs = true;  // it may lack those that the training step does
    eval = load_with_loss(model, options.loss_model, importing);
  }
  std::vector<std::filesystem::path> sources = model_files.paths();
  sources.push_back(options.example);
  return {plan_or_spill(std::move(graph), planning, std::move(eval)), budget, std::move(sources)};
}

std::filesystem::path weights_path(const std::filesystem::path& plan) {
  return std::filesystem::path(plan).replace_extension(".weights.safetensors");
}

void write_plan(const std::filesystem::path& path, const Compilation& compiled) {
  std::vector<std::filesystem::path> taken = compiled.sources;
  std::deque<AtomicFile> files;
  for (std::int64_t stage = 0; stage <= std::ssize(compiled.later_stages); ++stage) {
    const std::filesystem::path own = stage_path(path, stage);
    for (const std::filesystem::path& output : {own, weights_path(own)}) {
      check_distinct("the plan's file", output, taken);
      taken.push_back(output);
    }
    AtomicFile& weights = files.emplace_back(weights_path(own));
    write_files(files.emplace_back(own), weights,
                stage == 0 ? compiled : compiled.later_stages[stage - 1]);
  }
  for (AtomicFile& file : files) file.commit();
}

}  // namespace koila
