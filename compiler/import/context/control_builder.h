#pragma once

// Builds a graph's ControlFlow while a model is read.

#include <cstdint>
#include <exception>
#include <map>
#include <set>
#include <string>

#include "compiler/ir/builder.h"
#include "compiler/ir/control_flow.h"

namespace koila {

/// What one reading of a model has found out about its sizes, for the next to start from.
struct SizeFindings {
  /// What operators need a size from the data to be. The plan checks that when it runs.
  std::map<Symbol, Size> values;
  std::set<std::string> changing;  // the axes of loops' variables whose length a turn changes

  /// For `symbol == value`, where either has a size from the data. Throws Error if it is not linear
  /// in the latest of those.
  void equate(Symbol symbol, const Size& value, const std::string& source);
};

/// Thrown once there is a new finding.
class ReadAgain : public std::exception {};

class ControlBuilder {
 public:
  /// `dims` has the user's hints.
  ControlBuilder(Builder& builder, SizeFindings findings,
                 const std::map<std::string, std::int64_t>& dims)
      : builder_(&builder), findings_(std::move(findings)), dims_(&dims) {}

  [[nodiscard]] bool is_used() const { return blocks_.size() > 1 || !sizes_.empty(); }
  [[nodiscard]] const std::vector<BasicBlock>& blocks() const { return blocks_; }
  [[nodiscard]] SizeFindings& findings() { return findings_; }

  /// A symbol that gets its value when the plan runs, and `read` or `assign` says from what.
  Symbol new_size(std::int64_t hint);
  [[nodiscard]] std::size_t size_count() const { return sizes_.size(); }
  /// Whether a size has a symbol that came after the first `count`.
  [[nodiscard]] static bool is_newer(const Size& size, std::size_t count);
  /// What to use for the symbol from here on: itself, or what it has been found to be.
  Size settled(Symbol symbol);
  /// The value of an i64 scalar, which must not be negative.
  Size read(Expr count, std::int64_t hint);
  /// The size that this block has read from a value that is `alike`, if any.
  std::optional<Size> read_before(const std::function<bool(ValueId)>& alike);
  /// A condition that the plan checks, whether or not the hints meet it.
  void check_equal(const Size& a, const Size& b);

  /// Starts a block, which the one that ends goes on to. Returns the number of that one.
  std::size_t end_block();
  /// The same, where `condition` chooses between the new block and another that `skip_to` names.
  std::size_t end_block(Expr condition);
  [[nodiscard]] std::size_t current() const { return blocks_.size() - 1; }
  void jump(std::size_t from, std::size_t to) { blocks_[from].next = to; }
  void skip_to(std::size_t from, std::size_t to) { blocks_[from].otherwise = to; }

  /// A value that blocks assign to, as they end.
  Expr variable(const Type& type);
  void assign(std::size_t block, Expr variable, Expr value);
  void assign(std::size_t block, Symbol symbol, const Size& value);

  /// Gives the graph its control flow, if it has any.
  void finish();

 private:
  [[nodiscard]] std::string output_for(Symbol symbol) const;

  Builder* builder_;
  SizeFindings findings_;
  const std::map<std::string, std::int64_t>* dims_;
  std::vector<BasicBlock> blocks_{1};
  std::map<Symbol, std::string> sizes_;  // with their sources
  std::map<ValueId, std::string> variables_;
};

}  // namespace koila
