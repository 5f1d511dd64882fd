#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "compiler/import/compose/shapes.h"
#include "compiler/import/context/control_builder.h"
#include "compiler/import/context/fold.h"
#include "compiler/import/context/free_batch.h"
#include "compiler/import/context/selection.h"
#include "compiler/import/context/stored_tensor.h"
#include "compiler/import/load_model.h"

namespace koila {

/// A graph while a file is read into it. Importers append nodes for everything, arithmetic on sizes
/// included, and ask for a value's elements where they need them. `finish` removes what is left
/// over.
class ImportContext : public Builder {
 public:
  ImportContext(Graph& graph, const ImportOptions& options, SizeFindings findings = {})
      : Builder(graph), options_(&options), control_(*this, std::move(findings), options.dims) {}

  [[nodiscard]] const ImportOptions& options() const { return *options_; }

  /// A leaf, under a name that no other has.
  Expr weight(Role role, const std::string& name, const StoredTensor& tensor);
  /// A literal if all its elements are the same, and else a constant leaf.
  Expr constant(const std::string& name, const StoredTensor& tensor);
  /// Sizes as an i64 vector.
  Expr vector_of(const Shape& sizes);
  /// Null for a value that a node makes.
  Leaf* leaf_of(Expr x);
  /// `producer`, once all nodes so far have been folded.
  const Node* producer_of(Expr x) {
    catch_up();
    return producer(x.id);
  }
  /// Makes a weight a constant. Any other value stays as it is.
  void freeze(Expr x);

  /// The elements of a small value that depends on nothing but constants and sizes.
  const Elements* known(Expr x);
  /// The same, which must be there. This may add guards, and it freezes the weights that it reads.
  const Elements& elements(Expr x);
  Shape sizes(Expr x);
  Ints integers(Expr x);
  std::vector<double> numbers(Expr x);
  /// Of a value with one element.
  Scalar scalar(Expr x);
  Size size(Expr x);
  double number(Expr x);

  /// True if the elements cannot be known until the plan runs.
  bool needs_data(Expr x);
  /// `size`, or one that the plan reads when it has run this far. That must not be negative. It is
  /// tuned for `hint`, unless the user or the example says otherwise.
  Size read_size(Expr x, std::int64_t hint);
  ControlBuilder& control() { return control_; }
  /// ControlBuilder::end_block. What was assumed in one block need not hold in the next.
  std::size_t end_block(std::optional<Expr> condition = {});

  /// From here on, `batch` stands for a size that the file has as the constant `exported`.
  void free_batch(Symbol batch, std::int64_t exported) {
    free_batch_.emplace(graph(), batch, exported);
  }
  /// Says that the current source is a mean or a loss, which is right for a batch of any size.
  void pools_batch();
  /// `reshape`, to a shape that may have a -1, or the exported batch size.
  Expr view(Expr x, const Shape& shape);
  /// FreeBatch::stretch, while the batch is being freed.
  Expr stretch(Expr x, int dim) { return free_batch_ ? free_batch_->stretch(x, dim) : x; }
  /// `cat`, of parts that may have the exported batch size.
  Expr join(std::vector<Expr> parts, int dim);

  /// Of a vector of truth values. The plan reads how many there are.
  Expr positions_of_true(Expr mask);
  /// For each dimension, the coordinates of the elements that are not 0.
  std::vector<Expr> nonzero(Expr x);
  /// `slice`, also of rows whose number depends on the data.
  Expr range_of(Expr x, int dim, const Size& start, const Size& end, std::int64_t step);

  /// BatchNorm as the options want it, where the file says `training`. Its running statistics
  /// become state, and their updates are recorded.
  BatchNormResult batch_norm(Expr x, BatchNorm layer, bool training);
  [[nodiscard]] bool is_statistic(Expr x) const { return statistics_.contains(x.id); }
  /// Dropout, or nothing under inference.
  std::pair<Expr, Expr> dropout(Expr x, double ratio, bool training);

  /// Says that outputs which cannot be made are not among the graph's. Throws IntentError if a plan
  /// would have had to return or score one of them.
  void leave_out(const std::string& names, const std::string& reason, bool had_first);

  /// Makes literals of known values, and removes the nodes and constants that nothing reads.
  void finish();

 private:
  void catch_up();
  bool try_fold(const Node& node, std::int64_t limit, bool assume);
  const Elements* stored(ValueId value, std::int64_t limit);
  /// True if the same nodes make both from the same values.
  bool same_recipe(ValueId a, ValueId b);
  /// Of an integer scalar, if it follows from small inputs alone.
  std::optional<std::int64_t> in_example(Expr x);
  Expr selected_by(Expr mask);
  void make_literals();
  void remove_unread();
  [[nodiscard]] bool depends_on_data(const Size& size) const;
  void resolve_selections();
  void resolve_or_leave_out();

  const ImportOptions* options_;
  ControlBuilder control_;
  std::unordered_set<std::string> names_;
  std::unordered_set<ValueId> statistics_;
  std::unordered_map<ValueId, std::size_t> leaves_;

  std::unordered_map<ValueId, Elements> known_;
  std::vector<ValueId> assumed_;  // those of them that this block's guards stand for
  std::optional<FreeBatch> free_batch_;
  std::vector<Selection> selections_;
  std::size_t leaves_seen_ = 0;
  std::size_t nodes_seen_ = 0;
};

}  // namespace koila
