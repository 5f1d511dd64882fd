#pragma once

#include <functional>
#include <set>

#include "compiler/ir/operator.h"

namespace koila {

/// The temporaries of the schedule that is being lowered.
struct Temporaries {
  std::size_t first_id = 0;
  std::vector<Buffer> buffers;
  std::set<BufferId> overwriters;  // those whose kernel may write over an operand

  View add(const Type& type, const Order& order, std::string name, std::string reason = "");
};

/// Where the values of one block lie in memory. A view or a koila::empty gets its place when it is
/// first used, so a kept value can take the order of whatever fills it.
class Values {
 public:
  /// Gives the place of a leaf. `wish` is the order to use if it has none yet.
  using Leaves = std::function<View(std::size_t leaf, const std::optional<Order>& wish)>;

  Values(const Graph& graph, Block& block, Temporaries& temporaries, Leaves leaves);

  /// Called before a value is looked up that no emitted call has made yet.
  std::function<void(ValueId)> make_ready;

  [[nodiscard]] const Graph& graph() const { return graph_; }
  [[nodiscard]] const std::vector<std::size_t>& readers(ValueId id) const {
    return readers_[index(id)];
  }
  [[nodiscard]] std::size_t reader_count(ValueId id) const { return readers_[index(id)].size(); }
  /// Of the node that makes it.
  [[nodiscard]] std::size_t position(ValueId id) const { return producers_[index(id)].value(); }
  [[nodiscard]] std::optional<Scalar> literal(ValueId id) const;
  /// True for a store whose work its value's kernel has done.
  [[nodiscard]] bool is_done(const Node& store) const { return done_.contains(&store); }
  /// True for a store that `destination` does whatever the strides are.
  [[nodiscard]] bool will_place(const Node& store) const;

  View view(ValueId id, const std::optional<Order>& wish = std::nullopt);
  View dense(ValueId id, const Order& order);
  void set(ValueId id, View view) { views_[index(id)] = std::move(view); }
  void forget(ValueId id) { views_[index(id)].reset(); }

  /// The order in which the reshapes that read a value would need no copy.
  [[nodiscard]] std::optional<Order> preferred(ValueId id) const;
  /// Where a kernel writes a result: the target of its store if it can, or else a new temporary.
  Destination destination(ValueId id, const Order& order, Accepts accepts, bool overwrites);
  View temporary(ValueId id, const Order& order);

  void copy(const View& to, const View& from, DType dtype, const std::string& source);
  void fill(const View& to, const Scalar& value, DType dtype, const std::string& source);
  void append(std::optional<Call> call);

 private:
  View locate(ValueId id, const std::optional<Order>& wish);
  [[nodiscard]] const Node* store_of(ValueId id, bool adding) const;
  [[nodiscard]] const Node* producer(ValueId id) const;

  const Graph& graph_;
  Block& block_;
  Temporaries& temporaries_;
  Leaves leaves_;
  std::vector<std::optional<std::size_t>> producers_;
  std::vector<std::vector<std::size_t>> readers_;
  std::vector<std::size_t> leaf_numbers_;
  std::vector<std::optional<View>> views_;
  std::set<const Node*> done_;
};

}  // namespace koila
