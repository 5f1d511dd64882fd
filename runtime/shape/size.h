#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <ostream>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace koila {

/// A named unknown. A model's dimensions are identifiers, and are at least 1 unless a '?' follows.
/// Names that start with '$' are Koila's own, and may be 0.
class Symbol {
 public:
  explicit Symbol(std::string_view name);
  [[nodiscard]] const std::string& name() const { return *name_; }
  [[nodiscard]] std::size_t id() const { return id_; }
  /// True for a model's dimension that may be 0.
  [[nodiscard]] bool may_be_empty() const { return name().ends_with('?'); }
  bool operator==(const Symbol& other) const { return id_ == other.id_; }
  bool operator<(const Symbol& other) const { return name() < other.name(); }

 private:
  const std::string* name_;
  std::size_t id_;
};

/// Values for symbols.
class Bindings {
 public:
  void set(Symbol symbol, std::int64_t value);
  [[nodiscard]] std::optional<std::int64_t> find(Symbol symbol) const;
  bool operator==(const Bindings&) const = default;

 private:
  std::vector<std::optional<std::int64_t>> values_;
};

/// An integer polynomial over symbols, floor divisions, minima and maxima. The form is canonical,
/// so equal polynomials compare equal. Arithmetic that overflows throws Error.
class Size {
 public:
  Size(std::int64_t constant = 0) : constant_(constant) {}
  Size(Symbol symbol);

  [[nodiscard]] std::optional<std::int64_t> constant() const;
  /// The symbol, if this is nothing but one.
  [[nodiscard]] std::optional<Symbol> symbol() const;
  [[nodiscard]] std::set<Symbol> symbols() const;
  /// Throws Error if a symbol has no value.
  [[nodiscard]] std::int64_t evaluate(const Bindings& bindings) const {
    return terms_ ? evaluate_terms(bindings) : constant_;
  }
  [[nodiscard]] Size substitute(Symbol symbol, const Size& value) const;
  /// Such as "2*batch*(T//4) + max(T, 3) - 1". `parse_size` reads it back.
  [[nodiscard]] std::string text() const;

  bool operator==(const Size& other) const;

 private:
  friend struct Polynomial;
  struct Term;
  [[nodiscard]] std::int64_t evaluate_terms(const Bindings& bindings) const;

  std::int64_t constant_ = 0;
  std::shared_ptr<const std::vector<Term>> terms_;  // null for a constant
};

Size operator+(const Size& a, const Size& b);
Size operator-(const Size& a, const Size& b);
Size operator*(const Size& a, const Size& b);
Size operator-(const Size& a);
Size floor_div(const Size& a, const Size& b);
Size ceil_div(const Size& a, const Size& b);
Size min(const Size& a, const Size& b);
Size max(const Size& a, const Size& b);
/// a / b, if it is a polynomial.
std::optional<Size> divide_exactly(const Size& a, const Size& b);
/// A common divisor: the greatest for products, and a if the two are equal.
Size gcd(const Size& a, const Size& b);
/// True if a <= b whatever the symbols are. False means "not known".
bool provably_at_most(const Size& a, const Size& b);

/// Reads +, -, *, //, min, max and brackets, nested at most 64 deep.
Size parse_size(std::string_view text);
std::ostream& operator<<(std::ostream& out, const Size& size);

using Shape = std::vector<Size>;

Size product(const Shape& shape);
std::vector<std::int64_t> evaluate(const Shape& shape, const Bindings& bindings);
/// Prints "[batch, 3]".
std::ostream& operator<<(std::ostream& out, const Shape& shape);

}  // namespace koila
