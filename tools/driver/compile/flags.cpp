#include "tools/driver/compile/flags.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "runtime/plan/ranks.h"
#include "runtime/plan/spill.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

constexpr std::int64_t kMaxDim = std::int64_t{1} << 40;
constexpr std::int64_t kDefaultGhostChunk = 32;

[[noreturn]] void misspelt(std::string_view flag, std::string_view text, std::string_view form) {
  throw UsageError(concat(flag, " takes ", form, ", not '", text, "'"));
}

template <class Number>
std::optional<Number> number(std::string_view text) {
  Number value{};
  const char* last = std::to_address(text.end());
  const auto [end, error] = std::from_chars(std::to_address(text.begin()), last, value);
  return error == std::errc() && end == last ? std::optional(value) : std::nullopt;
}

/// Splits at the last '=', since a name may hold one.
std::pair<std::string, std::string> name_and_value(const std::string& text) {
  const std::size_t equals = text.rfind('=');
  if (equals == std::string::npos) return {text, ""};
  return {text.substr(0, equals), text.substr(equals + 1)};
}

/// `names` lists the enumeration's values in order.
template <class Enum>
std::optional<Enum> one_of(std::string_view flag, const std::string& text,
                           std::initializer_list<std::string_view> names) {
  if (text.empty()) return std::nullopt;
  const auto* found = std::ranges::find(names, text);
  if (found != names.end()) return static_cast<Enum>(found - names.begin());
  std::string form;
  for (const std::string_view name : names) form += concat(form.empty() ? "" : "|", name);
  misspelt(flag, text, form);
}

std::optional<DType> read_precision(const std::string& text) {
  if (text == "bf16") return DType::bf16;
  if (text == "fp16") return DType::f16;
  if (!text.empty() && text != "file") misspelt("--precision", text, "file|bf16|fp16");
  return std::nullopt;
}

LossTerm read_loss_term(const std::string& text) {
  const auto [name, value] = name_and_value(text);
  const auto weight = name == text ? 1.0 : number<double>(value);
  if (!weight || !std::isfinite(*weight)) misspelt("--loss-output", text, "NAME or NAME=WEIGHT");
  return {name, *weight};
}

}  // namespace

std::vector<DimRange> read_dims(const CompileOptions& options) {
  std::vector<DimRange> ranges;
  for (const std::string& text : options.dims) {
    const auto [name, value] = name_and_value(text);
    const std::size_t dots = value.find("..");
    const auto least = number<std::int64_t>(value.substr(0, dots));
    const auto most =
        dots == std::string::npos ? least : number<std::int64_t>(value.substr(dots + 2));
    if (name.empty() || !least || !most || *least < 1 || *most < *least || *most > kMaxDim) {
      misspelt("--dim", text, "NAME=N or NAME=LEAST..MOST, from 1 to 2^40");
    }
    ranges.push_back({name, *least, *most});
  }
  return ranges;
}

ImportOptions read_import_options(const CompileOptions& options) {
  ImportOptions read{.inference = options.inference,
                     .batchnorm = one_of<Statistics>("--batchnorm", options.batchnorm,
                                                     {"batch", "frozen", "ghost"})};
  if (options.inference && read.batchnorm.value_or(Statistics::frozen) != Statistics::frozen) {
    throw UsageError("--inference uses running statistics, and excludes --batchnorm " +
                     options.batchnorm);
  }
  read.scored = !options.loss.empty() || !options.loss_model.empty();
  read.train = options.train;
  read.freeze = options.freeze;
  read.grad_inputs = options.grad_inputs;
  read.names_outputs = !options.outputs.empty() || !options.loss_outputs.empty();
  read.as_exported = options.as_exported;
  for (const DimRange& range : read_dims(options)) read.dims[range.name] = range.most;
  for (const std::string& text : options.batch_axes) {
    const auto [name, value] = name_and_value(text);
    const auto axis = number<int>(value);
    if (!axis && value != "none") misspelt("--batch-axis", text, "INPUT=AXIS or INPUT=none");
    read.batch_axes[name] = axis;
  }
  return read;
}

PlanOptions read_plan_options(const CompileOptions& options) {
  if (const std::string problem = budget_problem(options.budget); !problem.empty())
    throw UsageError(problem);
  const std::string& device = options.device;
  const bool numbered = device.starts_with("cuda:") && number<std::uint8_t>(device.substr(5));
  if (!device.empty() && device != "cpu" && device != "cuda" && !numbered) {
    misspelt("--device", device, "cpu, cuda or cuda:N");
  }
  if (options.chunk && *options.chunk < 1)
    misspelt("--chunk", concat(*options.chunk), "a number from 1");
  if (!options.loss_model.empty() && (!options.loss.empty() || !options.loss_outputs.empty())) {
    throw UsageError("--loss-model excludes --loss and --loss-output");
  }
  for (const auto& [flag, count] :
       {std::pair("--ranks", options.ranks), std::pair("--stages", options.stages)}) {
    if (count && (*count < 1 || *count > kMaxRanks))
      misspelt(flag, concat(*count), concat("a number from 1 to ", kMaxRanks));
  }
  if (options.ranks && options.stages) throw UsageError("--ranks excludes --stages");
  if (options.stages > 1 && !options.spill.empty()) throw UsageError("--stages excludes --spill");
  if (options.ranks && options.batchnorm == "ghost")
    throw UsageError("--ranks excludes --batchnorm ghost, whose result would depend on the shares");

  PlanOptions read{.objective = {.inference = options.inference,
                                 .loss = one_of<Loss>("--loss", options.loss,
                                                      {"cross-entropy", "mse", "l1", "bce"}),
                                 .outputs = options.outputs,
                                 .grad_inputs = options.grad_inputs,
                                 .freeze = options.freeze,
                                 .train = options.train},
                   .device = device,
                   .budget = options.budget,
                   .optimizer = one_of<Optimizer>("--optimizer", options.optimizer,
                                                  {"none", "sgd", "momentum", "adam"})
                                    .value_or(Optimizer::none),
                   .max_chunk = options.chunk,
                   .pinned_chunk = options.batchnorm == "ghost",
                   .spill = options.spill.empty() || options.spill == kSpillToHost
                                ? options.spill.string()
                                : std::filesystem::absolute(options.spill).string(),
                   .mixed_precision = read_precision(options.precision),
                   .ranks = options.ranks.value_or(0),
                   .stages = options.stages.value_or(1),
                   .unchunked = options.unchunked,
                   .observe = options.observe};
  for (const std::string& text : options.loss_outputs)
    read.objective.loss_outputs.push_back(read_loss_term(text));
  if (!options.loss_model.empty()) read.objective.loss_outputs = {{"loss", 1}};
  if (read.pinned_chunk && !read.max_chunk) read.max_chunk = kDefaultGhostChunk;
  return read;
}

}  // namespace koila
