#include "runtime/plan/plan_file.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <unordered_map>
#include <utility>

#include "runtime/io/json_depth.h"
#include "runtime/io/mapped_file.h"
#include "runtime/plan/role.h"
#include "runtime/plan/verify_plan.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

using Json = nlohmann::json;

constexpr int kMaxJsonDepth = 64;
constexpr std::array<std::string_view, 4> kOptimizers{"none", "sgd", "momentum", "adam"};

Json write(const Size& size) {
  const auto constant = size.constant();
  return constant ? Json(*constant) : Json(size.text());
}

/// JSON has no infinity and no NaN.
Json write(double number) {
  if (std::isfinite(number)) return {{"float", number}};
  return {{"float", std::isnan(number) ? "nan" : number > 0 ? "inf" : "-inf"}};
}

Json write(const Scalar& scalar);
Json write(const View& view);
Json write(const Argument& argument);
Json write(const Step& step);
Json write(const Buffer& buffer);
Json write(const Guard& guard);
Json write(const Schedule& schedule);

template <class Item>
Json write_all(const std::vector<Item>& items) {
  Json list = Json::array();
  for (const Item& item : items) list.push_back(write(item));
  return list;
}

Json write(const Scalar& scalar) {
  return std::visit([](const auto& value) { return write(value); }, scalar);
}

Json write(const View& view) {
  return Json::array({static_cast<std::uint32_t>(view.buffer), write(view.offset),
                      write_all(view.shape), write_all(view.strides)});
}

struct ArgumentWriter {
  Json operator()(std::monostate /*none*/) const { return nullptr; }
  Json operator()(bool value) const { return value; }
  Json operator()(const Size& value) const { return write(value); }
  Json operator()(double value) const { return write(value); }
  Json operator()(const std::string& value) const { return {{"text", value}}; }
  Json operator()(DType value) const { return {{"dtype", name_of(value)}}; }
  Json operator()(const Shape& value) const { return write_all(value); }
  Json operator()(const std::vector<Scalar>& value) const {
    return {{"scalars", write_all(value)}};
  }
  Json operator()(const View& value) const { return {{"view", write(value)}}; }
  Json operator()(const std::vector<View>& value) const { return {{"views", write_all(value)}}; }
};

Json write(const Argument& argument) { return std::visit(ArgumentWriter{}, argument); }

Json write(const Step& step) {
  if (const auto* sweep = std::get_if<Sweep>(&step)) {
    return {{"sweep", sweep->id},
            {"index", sweep->index},
            {"extent", write(sweep->extent)},
            {"barrier", sweep->barrier},
            {"steps", write_all(sweep->body)}};
  }
  const auto* call = std::get_if<Call>(&step);
  if (call == nullptr) return {{"pause", true}};
  Json json{
      {"call", call->op}, {"arguments", write_all(call->arguments)}, {"source", call->source}};
  if (!call->results.empty()) json["results"] = write_all(call->results);
  if (call->scratch_bytes != 0) json["scratch"] = write(call->scratch_bytes);
  if (call->flops != 0) json["flops"] = write(call->flops);
  return json;
}

Json write(const Buffer& buffer) {
  Json json{
      {"name", buffer.name}, {"dtype", name_of(buffer.dtype)}, {"shape", write_all(buffer.shape)}};
  if (buffer.role != Role::temporary) json["role"] = name_of(buffer.role);
  if (!buffer.aliases.empty()) json["aliases"] = buffer.aliases;
  if (!buffer.reached_by.empty()) json["aliases"] = buffer.reached_by;
  if (!buffer.reason.empty()) json["reason"] = buffer.reason;
  if (buffer.spilled) json["spilled"] = true;
  if (buffer.batch_axis != 0) json["batch_axis"] = buffer.batch_axis;
  return json;
}

Json write(const Guard& guard) {
  return {{"left", write(guard.left)},
          {"right", write(guard.right)},
          {"equal", guard.equal},
          {"source", guard.source}};
}

Json write(const Schedule& schedule) {
  return {{"temporaries", write_all(schedule.temporaries)},
          {"steps", write_all(schedule.body)},
          {"sweep_count", schedule.sweep_count}};
}

Json write(const Program& program) {
  Json json{{"buffers", write_all(program.buffers)},
            {"guards", write_all(program.guards)},
            {"schedules", write_all(program.schedules)}};
  for (const ProgramPart& part : program.parts) {
    Json own = write(part.program);
    own["next"] = part.next;
    if (part.otherwise) own["otherwise"] = *part.otherwise;
    json["parts"].push_back(std::move(own));
  }
  return json;
}

template <class Integer>
Integer integer(const Json& json) {
  const bool fits =
      json.is_number_unsigned()
          ? std::in_range<Integer>(json.get<std::uint64_t>())
          : json.is_number_integer() && std::in_range<Integer>(json.get<std::int64_t>());
  if (!fits) fail("a whole number is missing or out of range");
  return json.get<Integer>();
}

class Reader {
 public:
  Program program(const Json& json) {
    Program read{all(json.at("buffers"), &Reader::buffer), all(json.at("guards"), &Reader::guard),
                 all(json.at("schedules"), &Reader::schedule)};
    if (json.contains("parts")) read.parts = all(json["parts"], &Reader::part);
    return read;
  }

 private:
  ProgramPart part(const Json& json) {
    ProgramPart read{program(json), integer<std::size_t>(json.at("next"))};
    if (json.contains("otherwise")) read.otherwise = integer<std::size_t>(json["otherwise"]);
    return read;
  }

  template <class Item>
  std::vector<Item> all(const Json& json, Item (Reader::*read)(const Json&)) {
    if (!json.is_array()) fail("a list is missing");
    std::vector<Item> items;
    items.reserve(json.size());
    for (const Json& item : json) items.push_back((this->*read)(item));
    return items;
  }

  Size size(const Json& json) {
    if (!json.is_string()) return integer<std::int64_t>(json);
    const auto& text = json.get_ref<const std::string&>();
    const auto known = sizes_.find(text);
    return known != sizes_.end() ? known->second : sizes_[text] = parse_size(text);
  }

  static double number(const Json& json) {
    if (json == "nan") return std::nan("");
    if (json == "inf") return HUGE_VAL;
    return json == "-inf" ? -HUGE_VAL : json.get<double>();
  }

  Scalar scalar(const Json& json) {
    return json.is_object() ? Scalar(number(json.at("float"))) : Scalar(size(json));
  }

  View view(const Json& json) {
    return {static_cast<BufferId>(integer<std::uint32_t>(json.at(0))), size(json.at(1)),
            all(json.at(2), &Reader::size), all(json.at(3), &Reader::size)};
  }

  Argument argument(const Json& json) {
    if (json.is_null()) return std::monostate{};
    if (json.is_boolean()) return json.get<bool>();
    if (json.is_array()) return all(json, &Reader::size);
    if (!json.is_object()) return size(json);
    if (json.contains("view")) return view(json["view"]);
    if (json.contains("views")) return all(json["views"], &Reader::view);
    if (json.contains("scalars")) return all(json["scalars"], &Reader::scalar);
    if (json.contains("dtype")) return parse_dtype(json["dtype"].get<std::string>());
    if (json.contains("text")) return json["text"].get<std::string>();
    return number(json.at("float"));
  }

  Step step(const Json& json) {
    if (json.contains("pause")) return Pause{};
    if (json.contains("sweep")) {
      Sweep sweep{integer<int>(json["sweep"]), json.at("index"), size(json.at("extent")),
                  json.at("barrier"), all(json.at("steps"), &Reader::step)};
      if (std::ranges::any_of(sweep.body, is_transfer)) sweep.kind = Sweep::Kind::pipelined;
      return sweep;
    }
    return Call{json.at("call"),
                all(json.at("arguments"), &Reader::argument),
                all(json.value("results", Json::array()), &Reader::view),
                size(json.value("scratch", Json(0))),
                size(json.value("flops", Json(0))),
                json.at("source")};
  }

  Buffer buffer(const Json& json) {
    Buffer read{json.at("name"),
                parse_role(json.value("role", "temporary")),
                parse_dtype(json.at("dtype").get<std::string>()),
                all(json.at("shape"), &Reader::size),
                json.value("aliases", std::vector<std::string>{}),
                json.value("reason", ""),
                json.value("spilled", false)};
    read.batch_axis = json.value("batch_axis", 0);
    // The file has one key for both.
    if (read.role == Role::gradient || read.role == Role::input_gradient)
      std::swap(read.aliases, read.reached_by);
    return read;
  }

  Guard guard(const Json& json) {
    return {size(json.at("left")), size(json.at("right")), json.at("equal"), json.at("source")};
  }

  Schedule schedule(const Json& json) {
    return {all(json.at("temporaries"), &Reader::buffer), all(json.at("steps"), &Reader::step),
            integer<int>(json.at("sweep_count"))};
  }

  std::unordered_map<std::string, Size> sizes_;  // a plan repeats a few hundred sizes
};

PlanFile read(const Json& json) {
  if (!json.is_object() || !json.contains("format_version")) {
    fail("it has no format_version, so it is not a plan");
  }
  if (const auto version = integer<std::int64_t>(json["format_version"]);
      version != kPlanFormatVersion) {
    fail("its format version is ", version, ", and this Koila reads version ", kPlanFormatVersion,
         ". Use a newer Koila, or compile the model again");
  }
  PlanFile file{{}, json.at("weights"), json.value("weights_checksum", "")};
  if (file.weights.find_first_of(std::string_view("/\\\0", 3)) != std::string::npos) {
    fail("its weights must be a file in the same folder");
  }
  Plan& plan = file.plan;
  plan.model = json.at("model");
  plan.device = json.at("device");
  plan.budget = json.at("budget");
  plan.budget_bytes = integer<std::int64_t>(json.at("budget_bytes"));
  plan.unchunked_peak_bytes = integer<std::int64_t>(json.at("unchunked_peak_bytes"));
  const auto* optimizer = std::ranges::find(kOptimizers, json.at("optimizer").get<std::string>());
  if (optimizer == kOptimizers.end()) fail("its optimizer is unknown");
  plan.optimizer = static_cast<Optimizer>(optimizer - kOptimizers.begin());
  for (const auto& [name, hint] : json.at("hints").items()) {
    plan.hints[name] = integer<std::int64_t>(hint);
  }
  if (json.contains("max_chunk")) plan.max_chunk = integer<std::int64_t>(json["max_chunk"]);
  plan.pinned_chunk = json.at("pinned_chunk");
  plan.notes = json.at("notes").get<std::vector<std::string>>();
  plan.spill = json.value("spill", "");
  plan.objective = json.value("objective", decltype(plan.objective)());
  Reader reader;
  plan.main = reader.program(json.at("main"));
  if (json.contains("eval")) plan.eval = reader.program(json["eval"]);
  verify(plan);
  return file;
}

}  // namespace

std::string to_json(const PlanFile& file) {
  const Plan& plan = file.plan;
  const auto dump = [](const Json& json) {
    return json.dump(-1, ' ', false, Json::error_handler_t::replace);
  };
  Json head{{"weights", file.weights},
            {"model", plan.model},
            {"device", plan.device},
            {"budget", plan.budget},
            {"budget_bytes", plan.budget_bytes},
            {"unchunked_peak_bytes", plan.unchunked_peak_bytes},
            {"optimizer", kOptimizers.at(static_cast<std::size_t>(plan.optimizer))},
            {"hints", plan.hints},
            {"pinned_chunk", plan.pinned_chunk},
            {"notes", plan.notes}};
  if (!file.weights_checksum.empty()) head["weights_checksum"] = file.weights_checksum;
  if (plan.max_chunk) head["max_chunk"] = *plan.max_chunk;
  if (!plan.spill.empty()) head["spill"] = plan.spill;
  if (!plan.objective.empty()) head["objective"] = plan.objective;

  // The version and the settings come first, a line each, where a person can read them.
  std::string text = concat("{\n\"format_version\": ", kPlanFormatVersion);
  for (const auto& [key, value] : head.items()) text += ",\n\"" + key + "\": " + dump(value);
  text += ",\n\"main\": " + dump(write(plan.main));
  if (plan.eval) text += ",\n\"eval\": " + dump(write(*plan.eval));
  return text + "\n}\n";
}

PlanFile plan_from_json(std::string_view text) {
  if (nests_deeper_than(kMaxJsonDepth, text))
    fail("it is nested more than ", kMaxJsonDepth, " deep");
  try {
    return read(Json::parse(text));
  } catch (const Json::parse_error& error) {
    fail("it is cut short or is not JSON (at byte ", error.byte, ")");
  } catch (const Json::exception& error) {
    fail("it is malformed: ", error.what());
  }
}

PlanFile read_plan(const std::filesystem::path& path) {
  const MappedFile file(path);
  try {
    return plan_from_json(
        {reinterpret_cast<const char*>(file.bytes().data()), file.bytes().size()});
  } catch (const Error& error) {
    fail("cannot read the plan ", path.string(), ": ", error.what());
  }
}

}  // namespace koila
