// The format is PyTorch's torch/_export/serde/schema.py, at major version 8.

#include "compiler/import/torch/exported.h"

#include <sys/mman.h>

#include <algorithm>
#include <set>

#include "compiler/import/context/stack_trace.h"
#include "compiler/import/torch/aten/assumptions.h"
#include "compiler/import/torch/exported_graph.h"
#include "compiler/import/torch/shared_storage.h"
#include "runtime/io/json_depth.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

using Json = nlohmann::json;

constexpr std::int64_t kSchemaVersion = 8;
constexpr int kMaxNesting = 128;

Json parse(std::string_view text) {
  if (nests_deeper_than(kMaxNesting, text)) fail("its JSON nests more than ", kMaxNesting, " deep");
  return Json::parse(text);
}

Ints constants(const Json& sizes) {
  Ints values;
  for (const Json& size : sizes) values.push_back(integer(size.at("as_int")));
  return values;
}

DeclaredInput declare(const std::string& name, const Json& meta) {
  DeclaredInput input{name, aten_dtype(scalar_type(meta.at("dtype"))), std::vector<DeclaredDim>()};
  for (const Json& size : meta.at("sizes")) {
    DeclaredDim& dim = input.dims->emplace_back();
    if (size.contains("as_int")) {
      dim.size = integer(size.at("as_int"));
      if (*dim.size < 0) fail("the input '", name, "' has a negative size");
      continue;
    }
    // Any expression but a symbol is left free, and operators then tie it.
    const std::string text = size.at("as_expr").at("expr_str");
    if (text.starts_with("Symbol('")) dim.name = text.substr(8, text.find('\'', 8) - 8);
    const Json& hint = size.at("as_expr").at("hint");
    if (hint.contains("as_int") && integer(hint.at("as_int")) > 0)
      dim.hint = integer(hint.at("as_int"));
  }
  return input;
}

/// Visits every object within `json`, whose nesting `parse` has bounded.
template <class Visit>
void for_each_object(const Json& json, const Visit& visit) {
  if (json.is_object()) visit(json);
  if (!json.is_structured()) return;
  for (const Json& item : json) for_each_object(item, visit);
}

std::set<std::string> names_read(const Json& graph) {
  std::set<std::string> names;
  for (const char* part : {"nodes", "outputs"}) {
    for_each_object(graph.at(part), [&](const Json& object) {
      if (object.size() == 1 && object.contains("name"))
        names.insert(object.at("name").get<std::string>());
    });
  }
  return names;
}

/// They take no memory unless they are read.
Blob untouched_zeros(const Type& type) {
  const auto size = static_cast<std::size_t>(bytes_of(type).evaluate({}));
  void* data = mmap(nullptr, size + 1, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) fail("there is no address space for ", type);
  return {{static_cast<const std::byte*>(data), size},
          std::shared_ptr<void>(data, [size](void* start) { munmap(start, size + 1); })};
}

class WeightReader {
 public:
  WeightReader(const Archive& archive, const std::string& model, bool shapes_only)
      : archive_(&archive), shapes_only_(shapes_only) {
    for (const char* kind : {"weights", "constants"}) {
      const std::string folder = concat("data/", kind, "/");
      const std::string config = concat(folder, model, "_", kind, "_config.json");
      if (!archive.has(config))
        fail("its weights are pickled, which is never read. Save it with PyTorch 2.9 or later");
      const Json json = parse(text_of(archive.read(config)));
      for (const auto& [name, entry] : json.at("config").items()) {
        entries_[name] = entry;
        entries_[name]["path_name"] = folder + entry.at("path_name").get<std::string>();
      }
    }
  }

  void add(AtenProgram& program, AtenVariable variable, const std::string& name, Role role,
           bool is_read) try {
    if (!entries_.contains(name)) fail("the file lacks it");
    const Json& entry = entries_.at(name);
    if (entry.at("use_pickle").get<bool>()) fail("it is pickled, which is never read");
    const Json& meta = entry.at("tensor_meta");
    if (role == Role::parameter && !meta.at("requires_grad").get<bool>()) role = Role::constant;
    if (meta.contains("device") && meta.at("device").value("type", "") == "meta") {
      if (!shapes_only_)
        fail(
            "it was saved on the meta device, with no elements. Only koilac fit takes such a file");
      const Type type =
          stored_type(aten_dtype(scalar_type(meta.at("dtype"))), constants(meta.at("sizes")));
      program.weights.push_back({variable, name, role, {type, untouched_zeros(type)}});
      return;
    }
    // Tied weights share a file and a place in it, and the graph reads them under one name.
    const auto [first, added] = places_.try_emplace(entry.at("path_name").dump() + meta.dump(),
                                                    Place{program.weights.size(), is_read});
    if (!added && role == Role::parameter && !(is_read && first->second.is_read)) {
      first->second.is_read |= is_read;
      AtenWeight& tied = program.weights[first->second.weight];
      tied.aliases.push_back(name);
      program.body.nodes.push_back(
          {"prim::Constant", name, {{"value", {tied.variable}}}, {variable}});
      return;
    }
    const Placement& at = placements.emplace_back(
        Placement{name, entry.at("path_name"), integer(meta.at("storage_offset").at("as_int")),
                  constants(meta.at("sizes")), constants(meta.at("strides"))});
    const Type type = stored_type(aten_dtype(scalar_type(meta.at("dtype"))), at.sizes);
    program.weights.push_back(
        {variable, name, role,
         read_strided(type, archive_->read(at.storage), at.offset, at.strides)});
  } catch (const Error& error) {
    fail("the weight '", name, "': ", error.what());
  }

  std::vector<Placement> placements;

 private:
  struct Place {
    std::size_t weight = 0;
    bool is_read = false;
  };

  const Archive* archive_;
  bool shapes_only_;
  std::map<std::string, Json> entries_;
  std::map<std::string, Place> places_;
};

/// Nests `leaves`, last first, as one of PyTorch's tree specifications says.
AtenValue nest(const Json& tree, std::vector<AtenValue>& leaves) {
  if (tree.at("type").is_null()) {
    if (leaves.empty()) fail("its signature has more outputs than its graph");
    AtenValue leaf = leaves.back();
    leaves.pop_back();
    return leaf;
  }
  std::vector<AtenValue> items;
  for (const Json& child : tree.at("children_spec")) items.push_back(nest(child, leaves));
  std::vector<std::string> keys;
  const std::string context = tree.at("context").is_string() ? tree.at("context") : "";
  for (const Json& key : context.starts_with("[") ? parse(context) : Json::array()) {
    keys.push_back(key.is_string() ? key.get<std::string>() : key.dump());
  }
  if (keys.size() != items.size()) keys.clear();
  return list_of(std::move(items), std::move(keys));
}

void read_outputs(const Json& module, const std::map<std::string, AtenVariable>& buffers,
                  AtenBlock& body) {
  const Json& specs = module.at("signature").at("output_specs");
  if (specs.size() != body.outputs.size())
    fail("its signature and its graph differ in their outputs");
  std::vector<AtenValue> leaves;
  for (std::size_t i = specs.size(); i-- > 0;) {
    const auto [kind, spec] = choice(specs.at(i));
    if (kind == "user_output") {
      leaves.push_back(body.outputs[i]);
    } else if (kind == "buffer_mutation" && buffers.contains(spec.at("buffer_name"))) {
      const std::string name = spec.at("buffer_name");
      body.nodes.push_back(
          {"aten::copy_", name, {{"self", {buffers.at(name)}}, {"src", body.outputs[i]}}});
    } else if (kind != "user_input_mutation") {
      fail("outputs of the kind ", kind, " are not supported");
    }
  }
  const std::string tree = module.at("module_call_graph").at(0).at("signature").at("out_spec");
  body.outputs = {nest(parse(tree).at(1), leaves)};
}

/// An input's size as `scale * symbol + shift`, the form that a Dim made from another has.
struct Affine {
  std::string symbol;
  Size scale = 1;
  Size shift = 0;
};

/// From SymPy's "Add(Mul(Integer(2), Symbol('s0', ...)), Integer(1))", or a part of that.
std::optional<Affine> read_affine(std::string_view text) {
  const auto skip = [&](std::string_view word) {
    const bool found = text.starts_with(word);
    if (found) text.remove_prefix(word.size());
    return found;
  };
  const auto until = [&](char end) {
    const std::string_view part = text.substr(0, text.find(end));
    text.remove_prefix(std::min(text.size(), part.size() + 1));
    return part;
  };
  Affine affine;
  const bool shifted = skip("Add(");
  const bool scaled = skip("Mul(Integer(");
  if (scaled) affine.scale = parse_size(until(')'));
  if (!skip(scaled ? ", Symbol('" : "Symbol('")) return {};
  affine.symbol = until('\'');
  until(')');
  if ((scaled && !skip(")")) || (shifted && !skip(", Integer("))) return {};
  if (shifted) affine.shift = parse_size(until(')'));
  if (text != (shifted ? ")" : "") || affine.scale.constant() < 1) return {};
  return affine;
}

/// The graph holds only for sizes in the ranges that it was exported for, and under its guards.
void read_sizes(const Json& json, AtenProgram& program) {
  const Json& ranges = json.at("range_constraints");
  const Json& tensors = json.at("graph_module").at("graph").at("tensor_values");
  program.assumptions = json.value("guards_code", std::vector<std::string>());
  std::map<std::string, std::string> symbols;  // each in terms of the first size that has it
  for (DeclaredInput& input : program.inputs) {
    for (std::size_t axis = 0; axis < input.dims->size(); ++axis) {
      const Json& size = tensors.at(input.name).at("sizes").at(axis);
      if (!size.contains("as_expr")) continue;
      const auto affine = read_affine(size.at("as_expr").at("expr_str").get<std::string>());
      if (!affine) continue;
      const auto& [symbol, scale, shift] = *affine;
      const std::string own = concat("L['", input.name, "'].size()[", axis, "]");
      const std::string& root =
          symbols.try_emplace(symbol, concat("((", own, " - (", shift, ")) // ", scale, ")"))
              .first->second;
      program.assumptions.push_back(concat(own, " == ", scale, " * ", root, " + (", shift, ")"));
      if (!ranges.contains(symbol)) continue;
      DeclaredDim& dim = (*input.dims)[axis];
      for (const auto& [key, bound] : {std::pair("min_val", &dim.least), {"max_val", &dim.most}}) {
        if (const Json& value = ranges.at(symbol).at(key); value.is_number())
          *bound = (scale * integer(value) + shift).constant();
      }
      if (dim.least <= 1) dim.least.reset();
    }
  }
}

/// A program, and what else its file tells.
struct Exported {
  AtenProgram program;
  Json json;
  std::vector<Placement> placements;
};

Exported read_program(const Archive& archive, bool shapes_only) {
  std::vector<std::string> models;
  for (const auto& [name, data] : archive.entries()) {
    if (name.starts_with("models/") && name.ends_with(".json"))
      models.push_back(name.substr(7, name.size() - 12));
  }
  if (models.size() != 1)
    fail("the archive has ", models.size(), " exported programs, and one is needed");
  const std::string& model = models[0];
  Json json = parse(text_of(archive.read("models/" + model + ".json")));
  if (const std::int64_t version = integer(json.at("schema_version").at("major"));
      version != kSchemaVersion) {
    fail("its schema has version ", version, ", and only ", kSchemaVersion, " is supported");
  }
  const Json& module = json.at("graph_module");
  const Json& graph = module.at("graph");
  AtenProgram program;
  std::size_t variable_count = 0;
  Variables variables{&variable_count};
  WeightReader weights(archive, model, shapes_only);
  const std::set<std::string> read = names_read(graph);
  std::map<std::string, AtenVariable> buffers;
  for (const Json& each : module.at("signature").at("input_specs")) {
    const auto [kind, spec] = choice(each);
    if (kind == "parameter" || kind == "buffer" || kind == "tensor_constant") {
      const std::string name = spec.at(kind + "_name");
      const std::string placeholder = spec.at("arg").at("name");
      const AtenVariable variable = variables.named(placeholder);
      weights.add(program, variable, name,
                  kind == "parameter" ? Role::parameter
                  : kind == "buffer"  ? Role::state
                                      : Role::constant,
                  read.contains(placeholder));
      buffers[name] = variable;
    } else if (kind == "user_input" && spec.at("arg").contains("as_tensor")) {
      const std::string name = spec.at("arg").at("as_tensor").at("name");
      program.inputs.push_back(declare(name, graph.at("tensor_values").at(name)));
      program.body.inputs.push_back(variables.named(name));
    } else if (kind != "constant_input" &&
               (kind != "user_input" || !spec.at("arg").contains("as_none"))) {
      fail("inputs that are not tensors are not supported");
    }
  }
  read_nodes(graph, variables, program.body);
  read_outputs(module, buffers, program.body);
  return {std::move(program), std::move(json), std::move(weights.placements)};
}

/// An assumption that cannot be checked holds at the sizes that the model was exported with.
Graph import_at_exported_sizes(AtenProgram program, const ImportOptions& options,
                               const std::string& reason) try {
  program.assumptions.clear();
  program.notes.push_back(reason + ", so the plan is only for the exported sizes");
  for (DeclaredInput& input : program.inputs) {
    for (DeclaredDim& dim : *input.dims) {
      if (!dim.size) dim = {dim.hint.value_or(0)};
    }
  }
  return import_aten(program, options);
} catch (const Error& error) {
  fail(reason, ", so only the exported sizes can run, and ", error.what());
}

void refuse_custom_functions(const Graph& graph, const ImportOptions& options, const Json& nodes) {
  if (!wants_module_gradients(options)) return;
  std::set<std::string> sources;
  for_each_object(nodes, [&](const Json& node) {
    if (!node.contains("target") || !node.contains("metadata")) return;
    const Json& metadata = node.at("metadata");
    const auto modules = std::ranges::count(metadata.value("nn_module_stack", ""), ';') + 1;
    if (ran_in_custom_function(metadata.value("stack_trace", ""), modules))
      sources.insert(source_of(node));
  });
  const GradientPaths paths(graph, options);
  for (const Node& node : graph.nodes) {
    if (!sources.contains(node.source) || std::ranges::none_of(node.operands, [&](ValueId x) {
          return paths.cross(x, node.results[0]);
        })) {
      continue;
    }
    refuse_to_train(concat("the node ", node.source, " ", kInCustomFunction), kAvoidCustomFunction);
  }
}

}  // namespace

Graph import_exported(const Archive& archive, const ImportOptions& options) try {
  auto [program, json, placements] = read_program(archive, options.shapes_only);
  read_sizes(json, program);
  Graph graph;
  try {
    graph = import_aten(program, options);
  } catch (const UnreadableAssumption& error) {
    graph = import_at_exported_sizes(program, options, error.what());
  }
  refuse_shared_storage(graph, options, placements);
  refuse_custom_functions(graph, options, json.at("graph_module").at("graph").at("nodes"));
  return graph;
} catch (const Json::exception& error) {
  fail("its graph is damaged: ", error.what());
}

}  // namespace koila
