#include "tools/driver/train/training_state.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "runtime/api/checkpoint.h"
#include "runtime/api/engine.h"
#include "runtime/distributed/write_together.h"
#include "runtime/execute/scale_search.h"
#include "runtime/io/checkpoint_names.h"
#include "runtime/io/safetensors.h"
#include "runtime/kernels/tensor_types.h"
#include "runtime/plan/provenance.h"
#include "runtime/support/fail.h"
#include "runtime/support/printable.h"
#include "tools/driver/train/sampled_digests.h"

namespace koila {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr const char* kKey = "koila.training";
constexpr int kVersion = 2;

struct Saved {
  int version = 0;
  TrainingState state;
};

std::int64_t count_in(const Json& json, const char* key, std::int64_t most) {
  const Json& count = json.at(key);
  if (!count.is_number_unsigned() || count.get<std::uint64_t>() > static_cast<std::uint64_t>(most))
    fail("its ", key, " is out of range");
  return count;
}

Saved parse_state(const Json& json) {
  Saved saved{json.at("version")};
  if (saved.version < 1 || saved.version > kVersion)
    fail("it has version ", saved.version, ", and this Koila reads up to version ", kVersion);
  TrainingState& state = saved.state;
  state.identity = {json.at("options"), json.value("model", Texts()),
                    json.value("frozen", Texts())};
  state.step = count_in(json, "step", INT64_MAX);
  state.epoch_loss = json.at("epoch_loss");
  if (saved.version == 1) return saved;
  state.last_loss = json.at("last_loss").get<double>();
  state.scaler = {json.at("loss_scale"), count_in(json, "clean_steps", state.step),
                  count_in(json, "skipped_steps", state.step)};
  if (state.scaler.scale < ScaleSearch::kLeast || state.scaler.scale > ScaleSearch::kMost)
    fail("its loss_scale is out of range");
  return saved;
}

Saved state_in(const SafetensorsReader& reader) {
  const std::string name = reader.path().string();
  const auto text = reader.metadata().find(kKey);
  if (text == reader.metadata().end()) fail(name, " is not a checkpoint that koila train wrote");
  try {
    return parse_state(Json::parse(text->second));
  } catch (const Json::exception& error) {
    fail(name, " is damaged: ", error.what());
  } catch (const Error& error) {
    fail("cannot resume from ", name, ": ", error.what());
  }
}

/// Parameters that do not train, and statistics that are not updated.
NamedTensors frozen_weights(const Runner& runner) {
  NamedTensors frozen = runner.named_buffers();
  for (const auto& [name, tensor] : runner.engine().weights().updated()) frozen.erase(name);
  frozen.merge(runner.frozen_parameters());
  return frozen;
}

/// As a checkpoint of version 1 would have it. Each stage answers for its own weights.
RunIdentity in_version_1(RunIdentity identity, const Runner& runner, const Dataset& data) {
  identity.options["--data"] = sampled_digest(data);
  identity.frozen.clear();
  for (const auto& [name, weight] : runner.frozen_parameters())
    identity.frozen[name] = sampled_digest(weight);
  return identity;
}

/// A line for each. What only one side lists cannot be compared.
std::string differences(const RunIdentity& saved, const RunIdentity& now) {
  const auto same = [](const Texts& texts, const auto& entry) {
    const auto found = texts.find(entry.first);
    return found == texts.end() || found->second == entry.second;
  };
  std::string lines;
  const auto add = [&](const auto&... parts) { lines += "\n  " + printable(concat(parts...)); };
  for (const auto& option : now.options) {
    if (same(saved.options, option)) continue;
    add(option.first, " was ", saved.options.at(option.first), " and is now ", option.second);
  }
  const auto same_model = [&](const auto& digest) { return same(saved.model, digest); };
  if (!now.model.empty() && std::ranges::none_of(now.model, same_model))
    add("the model had other operators, shapes or constants");
  const auto changed = std::ranges::find_if_not(
      now.frozen, [&](const auto& digest) { return same(saved.frozen, digest); });
  if (changed != now.frozen.end()) add("the frozen weight '", changed->first, "' had other values");
  return lines;
}

void read_moments(const SafetensorsReader& reader, const NamedTensors& moments) {
  for (const auto& [name, tensor] : moments) {
    const TensorEntry* entry = reader.find(name);
    if (entry == nullptr || entry->dtype != dtype_of(tensor.scalar_type()) ||
        tensor.sizes() != entry->shape) {
      fail(reader.path().string(), " has no '", name, "' of the shape ", tensor.sizes());
    }
    const at::Tensor host = tensor.cpu().contiguous();  // on the CPU, the tensor itself
    TensorEntry next = *entry;
    visit_memory(host, [&](std::span<std::byte> part) {
      next.bytes = std::ssize(part);
      reader.read(next, part);
      next.offset += next.bytes;
    });
    tensor.copy_(host);
  }
}

/// A stage passes over other stages' weights. One that no stage has would be lost at the next save.
void check_all_taken(const SafetensorsReader& reader, const Runner& runner, Group& group) {
  const NamedTensors ours = checkpoint_of(runner).tensors;
  std::string taken;
  for (const TensorEntry& entry : reader.entries())
    taken += ours.contains(entry.name) || is_optimizer_state(entry.name) ? 'y' : 'n';
  const std::vector<std::string> all = group.gather("load a checkpoint", taken);
  for (std::size_t i = 0; i < taken.size(); ++i) {
    const auto takes = [i](const std::string& rank) { return i < rank.size() && rank[i] == 'y'; };
    if (std::ranges::any_of(all, takes)) continue;
    fail(reader.path().string(), " has '", reader.entries()[i].name,
         "', which this plan neither trains nor updates");
  }
}

}  // namespace

RunIdentity identity_of(const Recipe& recipe, const Runner& runner, const Dataset& data,
                        Group& group) {
  RunIdentity identity{.options = fixed_options(recipe)};
  identity.options["--data"] = data.fingerprint();
  for (const auto& [key, value] : runner.engine().plan().objective) {
    if (key == kModelFiles || key == kModelGraph) {
      identity.model[key] = value;
    } else if (key != kFloat16) {
      identity.options["koilac " + key] = value;
    }
  }
  Texts own;
  for (const auto& [name, weight] : frozen_weights(runner)) own[name] = checksum_of(weight);
  for (const std::string& text : group.gather("name their frozen weights", Json(own).dump()))
    identity.frozen.merge(Json::parse(text).get<Texts>());
  return identity;
}

void save_training_state(const fs::path& path, const Runner& runner, const NamedTensors& moments,
                         const TrainingState& state, Group& group) {
  TensorFile contents = checkpoint_of(runner);
  contents.tensors.insert(moments.begin(), moments.end());
  const Json json{{"version", kVersion},
                  {"step", state.step},
                  {"epoch_loss", state.epoch_loss},
                  {"last_loss", state.last_loss.value_or(0)},
                  {"loss_scale", state.scaler.scale},
                  {"clean_steps", state.scaler.clean_steps},
                  {"skipped_steps", state.scaler.skipped_steps},
                  {"options", state.identity.options},
                  {"model", state.identity.model},
                  {"frozen", state.identity.frozen}};
  contents.metadata[kKey] = json.dump();
  std::optional<AtomicFile> file;
  if (group.rank() == 0) file.emplace(path);
  write_together(group, file ? &*file : nullptr, contents);
  if (file) file->commit();
  group.meet("go on from a checkpoint");
}

void load_training_state(const fs::path& path, Runner& runner, const NamedTensors& moments,
                         const Dataset& data, TrainingState& state, Group& group) {
  // Runner::load verifies the whole file, so it is read for that here only to explain a refusal.
  const SafetensorsReader reader(path, SafetensorsReader::Verify::later);
  Saved saved;
  try {
    saved = state_in(reader);
    const std::string lines = differences(
        saved.state.identity,
        saved.version == 1 ? in_version_1(state.identity, runner, data) : state.identity);
    if (!lines.empty()) {
      fail(path.string(), " is from another run:", lines,
           "\nRepeat that run's plan, data and options, or name another --checkpoint.");
    }
  } catch (const Error&) {
    reader.verify();
    throw;
  }
  if (group.size() > 1) check_all_taken(reader, runner, group);
  runner.load(path);
  read_moments(reader, moments);
  saved.state.identity = std::move(state.identity);
  if (saved.version == 1) saved.state.scaler = state.scaler;
  state = std::move(saved.state);
}

}  // namespace koila
