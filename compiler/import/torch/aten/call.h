#pragma once

// What the importer of an ATen operator sees of a call.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "compiler/import/torch/aten/program.h"
#include "compiler/import/torch/aten/tensor.h"
#include "runtime/support/fail.h"

namespace koila {

/// What an importer returns.
struct AtenResult {
  AtenResult(AtenValue any) : value(std::move(any)) {}
  AtenResult(Expr x) : value{std::make_shared<AtenTensor>(x)} {}
  AtenResult(const std::vector<Expr>& each);

  AtenValue value;
};

class AtenCall {
 public:
  ImportContext& context;
  std::string op;  // with no "aten::", and with no "_" for working in place
  std::vector<AtenArgument> arguments;
  std::vector<bool> read;  // an argument that no importer reads would be misread
  bool in_place = false;
  DType default_dtype = DType::f32;  // torch.get_default_dtype()

  /// None for an argument that is left out.
  const AtenValue& get(std::string_view name);
  const AtenValue& at(std::size_t position);
  bool has(std::string_view name) { return !get(name).is_none(); }
  void ignore(std::string_view name) { get(name); }

  /// A number becomes a tensor with no dimensions.
  Expr tensor(const AtenValue& value);
  Expr tensor(std::string_view name) { return tensor(get(name)); }
  /// The first argument.
  Expr x() { return tensor(at(0)); }
  std::optional<Expr> optional(std::string_view name);
  std::vector<Expr> tensors(const AtenValue& list);
  /// The type of PyTorch's result, which is floating if `real`.
  DType result_type(const std::vector<AtenValue>& values, bool real = false);
  /// As tensors of that type.
  std::vector<Expr> promoted(const std::vector<AtenValue>& values, bool real = false);

  Scalar scalar(const AtenValue& value);
  Size size(const AtenValue& value);
  bool truth(const AtenValue& value);
  /// None is an empty list, and a number is a list of one.
  Shape sizes(std::string_view name);
  Ints integers(std::string_view name);
  std::int64_t integer(std::string_view name, std::optional<std::int64_t> absent = {});
  double number(std::string_view name, std::optional<double> absent = {});
  bool flag(std::string_view name, bool absent = false);
  std::string text(std::string_view name, const std::string& absent);
  DType dtype(DType absent);
  /// A dimension of the first argument.
  int dim(std::string_view name = "dim", std::optional<std::int64_t> absent = {});
};

/// Throws Error for anything but a list.
AtenList& items_of(const AtenValue& value);
AtenValue list_of(const Shape& sizes);
bool is_tensor(const AtenValue& value);

/// Leaves the call to LibTorch. `splits` are as for `opaque`.
AtenResult import_opaque(AtenCall& c, const std::vector<Ints>& splits = {});

/// Makes `view` share the memory of `base`, so that a write to either reaches the other.
AtenValue view_of(AtenCall& c, const AtenValue& base, Expr view);

struct AtenImporter {
  AtenResult (*import)(AtenCall&) = nullptr;
  Aliasing aliasing = Aliasing::fresh;
  bool wide = false;
};

class AtenTable {
 public:
  /// `names` are separated by spaces. One with no namespace is in "aten::".
  void add(std::string_view names, AtenResult (*import)(AtenCall&),
           Aliasing aliasing = Aliasing::fresh);
  /// For a formula that PyTorch has one kernel for. As there, 16-bit arguments become float32, and
  /// only the results are rounded.
  void add_wide(std::string_view names, AtenResult (*import)(AtenCall&));

  std::map<std::string, AtenImporter, std::less<>> importers;

 private:
  void add(std::string_view names, const AtenImporter& importer);
};

void add_aten_indexing(AtenTable& table);
void add_aten_layers(AtenTable& table);
void add_aten_losses(AtenTable& table);
void add_aten_pointwise(AtenTable& table);
void add_aten_python(AtenTable& table);
void add_aten_recorded(AtenTable& table);
void add_aten_reductions(AtenTable& table);
void add_aten_sources(AtenTable& table);
void add_aten_transformer(AtenTable& table);
void add_aten_views(AtenTable& table);
void add_aten_windows(AtenTable& table);

}  // namespace koila
