#include "runtime/execute/binding.h"

#include <algorithm>
#include <optional>
#include <set>

#include "runtime/plan/parts.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

using Shapes = std::map<std::string, std::vector<std::int64_t>>;

/// One dimension of an input.
struct Dimension {
  const Buffer* input = nullptr;
  const std::vector<std::int64_t>* shape = nullptr;
  std::size_t axis = 0;

  [[nodiscard]] const Size& wanted() const { return input->shape[axis]; }
  [[nodiscard]] std::int64_t given() const { return (*shape)[axis]; }
  [[nodiscard]] std::string subject() const {
    return concat("input '", input->name, "' has shape ", shape_text(*shape));
  }
};

[[noreturn]] void fail_missing(const Program& program, const Shapes& shapes) {
  std::string missing;
  for (const Buffer& buffer : program.buffers) {
    if (buffer.role == Role::input && !shapes.contains(buffer.name)) {
      missing += concat(missing.empty() ? "'" : ", '", buffer.name, "' (", buffer.dtype, " ",
                        buffer.shape, ")");
    }
  }
  std::string given;
  for (const auto& [name, shape] : shapes) {
    given += concat(given.empty() ? "'" : ", '", name, "'");
  }
  fail("missing input ", missing, "; the batch has ", given.empty() ? "nothing" : given);
}

std::vector<Dimension> dimensions_of(const Program& program, const Shapes& shapes) {
  std::vector<Dimension> dimensions;
  for (const Buffer& buffer : program.buffers) {
    if (buffer.role != Role::input) {
      continue;
    }
    const auto found = shapes.find(buffer.name);
    if (found == shapes.end()) {
      fail_missing(program, shapes);
    }
    if (found->second.size() != buffer.shape.size()) {
      fail(Dimension{&buffer, &found->second}.subject(), ", but the model takes ", buffer.shape);
    }
    for (std::size_t axis = 0; axis < buffer.shape.size(); ++axis) {
      dimensions.push_back({&buffer, &found->second, axis});
    }
  }
  return dimensions;
}

class Binder {
 public:
  Binder(const std::vector<Dimension>& dimensions, Bindings known) : bindings_(std::move(known)) {
    for (const Dimension& dimension : dimensions) {
      if (dimension.given() < 1 && !unknowns(dimension.wanted()).empty() &&
          !std::ranges::any_of(dimension.wanted().symbols(), &Symbol::may_be_empty)) {
        fail(dimension.subject(), ", which is empty: ", dimension.wanted(), " must be at least 1");
      }
    }
    // Plain symbols first, so that a mismatch is reported at the size that derives from them.
    for (const Dimension& dimension : dimensions) {
      if (dimension.wanted().symbol()) {
        solve(dimension);
      }
    }
    while (std::ranges::any_of(dimensions, [this](const Dimension& one) { return solve(one); })) {
    }
  }

  [[nodiscard]] const Bindings& bindings() const { return bindings_; }

  void check(const Dimension& dimension) const {
    const Size& wanted = dimension.wanted();
    if (!unknowns(wanted).empty() || wanted.evaluate(bindings_) != dimension.given()) {
      fail(dimension.subject(), ", but the model takes ", dimension.input->shape,
           origins_of(wanted.symbols()));
    }
  }

  void check(const Guard& guard) const {
    // A batch is also checked ahead of its step, when no part has given these sizes their values.
    const auto is_to_come = [](Symbol symbol) { return is_data_size(symbol.name()); };
    if (std::ranges::any_of(unknowns(guard.left - guard.right), is_to_come)) return;
    const std::int64_t left = guard.left.evaluate(bindings_);
    const std::int64_t right = guard.right.evaluate(bindings_);
    if (guard.equal ? left == right : left <= right) {
      return;
    }
    std::set<Symbol> symbols = guard.left.symbols();
    symbols.merge(guard.right.symbols());
    fail("the plan needs ", guard.left, guard.equal ? " == " : " <= ", guard.right, " (for ",
         guard.source, ")", origins_of(symbols),
         std::ranges::any_of(symbols, is_to_come)
             ? ". If the model allows that, compile it again with --dim for these sizes"
             : ". Compile it again with this batch as --example");
  }

 private:
  [[nodiscard]] std::set<Symbol> unknowns(const Size& size) const {
    std::set<Symbol> symbols = size.symbols();
    std::erase_if(symbols, [this](Symbol symbol) { return bindings_.find(symbol).has_value(); });
    return symbols;
  }

  /// Binds the one unknown of a size such as T, 2*T or T - 1. `check` tells if it was not linear.
  bool solve(const Dimension& dimension) {
    const std::set<Symbol> unknown = unknowns(dimension.wanted());
    if (unknown.size() != 1) {
      return false;
    }
    const Symbol symbol = *unknown.begin();
    const auto at = [&](std::int64_t value) {
      return dimension.wanted().substitute(symbol, value).evaluate(bindings_);
    };
    const std::int64_t least = symbol.may_be_empty() ? 0 : 1;
    const std::int64_t first = at(least);
    const std::int64_t slope = at(least + 1) - first;
    if (first < 0 || slope <= 0 || dimension.given() < first) {
      return false;
    }
    bindings_.set(symbol, least + ((dimension.given() - first) / slope));
    origins_.emplace(symbol, dimension);
    return true;
  }

  [[nodiscard]] std::string origins_of(const std::set<Symbol>& symbols) const {
    std::string text;
    for (const Symbol symbol : symbols) {
      if (const auto found = origins_.find(symbol); found != origins_.end()) {
        text += concat(text.empty() ? ", and " : "; ", symbol.name(), " is ",
                       Size(symbol).evaluate(bindings_), " since ", found->second.subject());
      } else if (const auto value = bindings_.find(symbol); value && is_data_size(symbol.name())) {
        text += concat(text.empty() ? ", and " : "; ", symbol.name(), " is ", *value,
                       " with these inputs");
      }
    }
    return text;
  }

  Bindings bindings_;
  std::map<Symbol, Dimension> origins_;
};

}  // namespace

void check_inputs_present(const Program& program, const Shapes& shapes) {
  dimensions_of(program, shapes);
}

Bindings bind_inputs(const Program& program, const Shapes& shapes, const Bindings& known) {
  const std::vector<Dimension> dimensions = dimensions_of(program, shapes);
  const Binder binder(dimensions, known);
  for (const Dimension& dimension : dimensions) {
    binder.check(dimension);
  }
  for (const Guard& guard : program.guards) {
    binder.check(guard);
  }
  return binder.bindings();
}

std::string shape_text(const std::vector<std::int64_t>& shape) {
  return concat(Shape(shape.begin(), shape.end()));
}

}  // namespace koila
