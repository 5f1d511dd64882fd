#include "runtime/shape/size.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <mutex>
#include <numeric>

#include "runtime/support/fail.h"

namespace koila {

/// An unknown of a polynomial. Atoms are interned, so equal ones have one address.
struct Atom {
  enum class Kind : std::uint8_t { symbol, floor_div, min, max };
  Kind kind;
  std::optional<Symbol> symbol;
  Size a;
  Size b;
  std::string text;
};

namespace {

constexpr std::size_t kMaxTerms = 1024;
constexpr std::size_t kMaxDegree = 64;
// Multiplying out repeats a quotient in each term, so a short text can stand for a vast one.
constexpr std::size_t kMaxTextBytes = 1 << 20;

std::int64_t add(std::int64_t a, std::int64_t b) {
  std::int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) fail("a size overflows 64 bits");
  return sum;
}

std::int64_t multiply(std::int64_t a, std::int64_t b) {
  std::int64_t result = 0;
  if (__builtin_mul_overflow(a, b, &result)) fail("a size overflows 64 bits");
  return result;
}

std::int64_t floor_quotient(std::int64_t a, std::int64_t b) {
  if (b == 0) fail("a size is divided by zero");
  if (b == -1) return multiply(a, -1);
  return (a / b) - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

const Atom* intern(const Atom& atom) {
  static std::mutex mutex;
  static auto& atoms = *new std::map<std::string, Atom>;  // outlives every static Size
  const std::scoped_lock lock(mutex);
  return &atoms.try_emplace(atom.text, atom).first->second;
}

using Monomial = std::vector<const Atom*>;  // sorted by text

bool atom_before(const Atom* a, const Atom* b) { return a != b && a->text < b->text; }

/// Graded lexicographic, highest first: long division needs an order that products respect.
bool monomial_before(const Monomial& a, const Monomial& b) {
  if (a.size() != b.size()) return a.size() > b.size();
  return std::ranges::lexicographical_compare(a, b, atom_before);
}

std::int64_t value_of(const Atom& atom, const Bindings& bindings) {
  if (atom.symbol) {
    const auto value = bindings.find(*atom.symbol);
    if (!value) fail("the size '", atom.text, "' has no value");
    return *value;
  }
  const std::int64_t a = atom.a.evaluate(bindings);
  const std::int64_t b = atom.b.evaluate(bindings);
  if (atom.kind == Atom::Kind::floor_div) return floor_quotient(a, b);
  return atom.kind == Atom::Kind::min ? std::min(a, b) : std::max(a, b);
}

}  // namespace

struct Size::Term {
  std::int64_t coefficient;
  Monomial atoms;
  bool operator==(const Term&) const = default;
};

/// The working form of a Size, in which the constant is a term like the others.
struct Polynomial {
  using Term = Size::Term;
  using Terms = std::vector<Term>;

  static Terms terms(const Size& size) {
    Terms all = size.terms_ ? *size.terms_ : Terms{};
    if (size.constant_ != 0) all.push_back({size.constant_, {}});
    return all;
  }

  static Size make(Terms terms) {
    std::ranges::sort(terms, monomial_before, &Term::atoms);
    Size size;
    Terms merged;
    for (Term& term : terms) {
      if (term.atoms.empty()) {
        size.constant_ = add(size.constant_, term.coefficient);
      } else if (!merged.empty() && merged.back().atoms == term.atoms) {
        merged.back().coefficient = add(merged.back().coefficient, term.coefficient);
      } else {
        merged.push_back(std::move(term));
      }
    }
    std::erase_if(merged, [](const Term& term) { return term.coefficient == 0; });
    if (merged.size() > kMaxTerms || (!merged.empty() && merged[0].atoms.size() > kMaxDegree)) {
      fail("a size has more than ", kMaxTerms, " terms, or a degree above ", kMaxDegree);
    }
    if (!merged.empty()) size.terms_ = std::make_shared<const Terms>(std::move(merged));
    return size;
  }

  static Size of(const Atom* atom) { return make({{1, {atom}}}); }

  static Size shifted(Size size, std::int64_t by) {
    size.constant_ = add(size.constant_, by);
    return size;
  }

  /// The atom, if the size is one atom plus a constant.
  static const Atom* lone_atom(const Size& size) {
    if (!size.terms_ || size.terms_->size() != 1) return nullptr;
    const Term& term = size.terms_->front();
    return term.coefficient == 1 && term.atoms.size() == 1 ? term.atoms[0] : nullptr;
  }

  static std::int64_t constant_part(const Size& size) { return size.constant_; }

  static std::uint64_t hash(const Size& size, std::uint64_t seed) {
    const auto mix = [&](std::uint64_t part) { seed = (seed ^ part) * 0x9e3779b97f4a7c15U; };
    mix(static_cast<std::uint64_t>(size.constant_));
    if (!size.terms_) return seed;
    for (const Term& term : *size.terms_) {
      mix(static_cast<std::uint64_t>(term.coefficient));
      for (const Atom* atom : term.atoms) mix(std::hash<const Atom*>()(atom));
    }
    return seed;
  }

  /// The polynomial with each atom replaced by what `change` gives for it.
  template <class Change>
  static Size map_atoms(const Size& size, const Change& change) {
    Size total;
    for (const Term& term : terms(size)) {
      Size part = term.coefficient;
      for (const Atom* atom : term.atoms) part = part * change(*atom);
      total = total + part;
    }
    return total;
  }
};

namespace {

using Term = Polynomial::Term;

/// A model has few distinct sizes, and each layer does the same sums with them. So each operation
/// keeps its latest results, in a small table for each thread.
template <class Operation>
auto memoised(const Size& a, const Size& b, const Operation& operation) {
  struct Entry {
    Size a;
    Size b;
    std::optional<decltype(operation())> result;
  };
  thread_local std::vector<Entry> entries(256);
  Entry& entry = entries[Polynomial::hash(b, Polynomial::hash(a, 1)) >> 56U];
  if (!entry.result || entry.a != a || entry.b != b) entry = {a, b, operation()};
  return *entry.result;
}

std::string bracketed(const Size& size) {
  const bool bare = size.symbol() || size.constant().value_or(-1) >= 0;
  return bare ? size.text() : "(" + size.text() + ")";
}

Size quotient_atom(const Size& a, const Size& b) {
  return Polynomial::of(
      intern({Atom::Kind::floor_div, {}, a, b, "(" + bracketed(a) + "//" + bracketed(b) + ")"}));
}

Size extreme_atom(Atom::Kind kind, Size a, Size b) {
  if (b.text() < a.text()) std::swap(a, b);
  const std::string text = concat(kind == Atom::Kind::min ? "min(" : "max(", a, ", ", b, ")");
  return Polynomial::of(intern({kind, {}, a, b, text}));
}

std::optional<std::int64_t> lower_bound(const Size& size);

std::optional<std::int64_t> lower_bound(const Atom& atom) {
  if (atom.symbol) return atom.text.starts_with('$') || atom.symbol->may_be_empty() ? 0 : 1;
  const auto a = lower_bound(atom.a);
  const auto b = lower_bound(atom.b);
  if (atom.kind == Atom::Kind::max) return std::max(a, b);
  if (!a || !b) return std::nullopt;
  if (atom.kind == Atom::Kind::min) return std::min(a, b);
  if (*b <= 0) return std::nullopt;
  if (atom.b.constant()) return floor_quotient(*a, *b);
  return *a >= 0 ? std::optional<std::int64_t>(0) : std::nullopt;
}

/// Writes each atom as its least value plus an unknown that is not negative.
std::optional<std::int64_t> lower_bound(const Size& size) {
  if (size.constant()) return size.constant();
  bool bounded = true;
  const Size shifted = Polynomial::map_atoms(size, [&](const Atom& atom) {
    const auto least = lower_bound(atom);
    bounded = bounded && least;
    return Polynomial::of(&atom) + least.value_or(0);
  });
  for (const Term& term : Polynomial::terms(shifted)) {
    bounded = bounded && (term.coefficient > 0 || term.atoms.empty());
  }
  return bounded ? std::optional(Polynomial::constant_part(shifted)) : std::nullopt;
}

/// The greatest term that divides every term.
Term content(const Polynomial::Terms& terms) {
  Term common{0, terms.front().atoms};
  for (const Term& term : terms) {
    common.coefficient = std::gcd(common.coefficient, multiply(term.coefficient, -1));
    Monomial shared;
    std::ranges::set_intersection(common.atoms, term.atoms, std::back_inserter(shared),
                                  atom_before);
    common.atoms = std::move(shared);
  }
  return common;
}

}  // namespace

Symbol::Symbol(std::string_view name) {
  static std::mutex mutex;
  static auto& ids = *new std::map<std::string, std::size_t, std::less<>>;
  const std::scoped_lock lock(mutex);
  const auto entry = ids.try_emplace(std::string(name), ids.size()).first;
  name_ = &entry->first;
  id_ = entry->second;
}

void Bindings::set(Symbol symbol, std::int64_t value) {
  if (values_.size() <= symbol.id()) values_.resize(symbol.id() + 1);
  values_[symbol.id()] = value;
}

std::optional<std::int64_t> Bindings::find(Symbol symbol) const {
  return symbol.id() < values_.size() ? values_[symbol.id()] : std::nullopt;
}

Size::Size(Symbol symbol)
    : Size(memoised(static_cast<std::int64_t>(symbol.id()), 0, [&] {
        return Polynomial::of(intern({Atom::Kind::symbol, symbol, {}, {}, symbol.name()}));
      })) {}

std::optional<std::int64_t> Size::constant() const {
  return terms_ ? std::nullopt : std::optional(constant_);
}

std::optional<Symbol> Size::symbol() const {
  const Atom* atom = Polynomial::lone_atom(*this);
  return atom != nullptr && constant_ == 0 ? atom->symbol : std::nullopt;
}

std::set<Symbol> Size::symbols() const {
  std::set<Symbol> all;
  if (!terms_) return all;
  for (const Term& term : *terms_) {
    for (const Atom* atom : term.atoms) {
      if (atom->symbol) all.insert(*atom->symbol);
      all.merge(atom->a.symbols());
      all.merge(atom->b.symbols());
    }
  }
  return all;
}

std::int64_t Size::evaluate_terms(const Bindings& bindings) const {
  std::int64_t total = constant_;
  for (const Term& term : *terms_) {
    std::int64_t part = term.coefficient;
    for (const Atom* atom : term.atoms) part = multiply(part, value_of(*atom, bindings));
    total = add(total, part);
  }
  return total;
}

Size Size::substitute(Symbol symbol, const Size& value) const {
  if (!terms_) return *this;
  return Polynomial::map_atoms(*this, [&](const Atom& atom) -> Size {
    if (atom.symbol) return *atom.symbol == symbol ? value : Polynomial::of(&atom);
    const Size a = atom.a.substitute(symbol, value);
    const Size b = atom.b.substitute(symbol, value);
    if (atom.kind == Atom::Kind::floor_div) return floor_div(a, b);
    return atom.kind == Atom::Kind::min ? min(a, b) : max(a, b);
  });
}

std::string Size::text() const {
  if (!terms_) return std::to_string(constant_);
  std::string out;
  for (const Term& term : Polynomial::terms(*this)) {
    std::string digits = std::to_string(term.coefficient);
    const bool negative = term.coefficient < 0;
    if (negative) digits.erase(0, 1);
    if (!out.empty()) {
      out += negative ? " - " : " + ";
    } else if (negative) {
      out += '-';
    }
    const bool bare = digits == "1" && !term.atoms.empty();
    if (!bare) out += digits;
    for (std::size_t i = 0; i < term.atoms.size(); ++i) {
      if (i > 0 || !bare) out += '*';
      out += term.atoms[i]->text;
      if (out.size() > kMaxTextBytes) fail("a size is over ", kMaxTextBytes, " characters long");
    }
  }
  return out;
}

bool Size::operator==(const Size& other) const {
  if (constant_ != other.constant_) return false;
  return terms_ == other.terms_ || (terms_ && other.terms_ && *terms_ == *other.terms_);
}

Size operator+(const Size& a, const Size& b) {
  if (const auto constant = b.constant()) return Polynomial::shifted(a, *constant);
  if (const auto constant = a.constant()) return Polynomial::shifted(b, *constant);
  return memoised(a, b, [&] {
    auto terms = Polynomial::terms(a);
    std::ranges::move(Polynomial::terms(b), std::back_inserter(terms));
    return Polynomial::make(std::move(terms));
  });
}

Size operator*(const Size& a, const Size& b) {
  const auto x = a.constant();
  const auto y = b.constant();
  if (x && y) return multiply(*x, *y);
  if (x == 1) return b;
  if (y == 1) return a;
  return memoised(a, b, [&] {
    Polynomial::Terms terms;
    const auto right_terms = Polynomial::terms(b);
    for (const Term& left : Polynomial::terms(a)) {
      for (const Term& right : right_terms) {
        Term term{multiply(left.coefficient, right.coefficient), {}};
        std::ranges::merge(left.atoms, right.atoms, std::back_inserter(term.atoms), atom_before);
        terms.push_back(std::move(term));
      }
    }
    return Polynomial::make(std::move(terms));
  });
}

Size operator-(const Size& a) { return a * -1; }
Size operator-(const Size& a, const Size& b) { return a + -b; }

std::optional<Size> divide_exactly(const Size& a, const Size& b) {
  if (b == 0) return std::nullopt;
  if (b == 1) return a;
  if (a == b) return 1;
  return memoised(a, b, [&]() -> std::optional<Size> {
    const Term lead = Polynomial::terms(b).front();
    Size quotient;
    for (Size rest = a; rest != 0;) {
      const Term top = Polynomial::terms(rest).front();
      const std::int64_t times = floor_quotient(top.coefficient, lead.coefficient);
      if (multiply(times, lead.coefficient) != top.coefficient ||
          !std::ranges::includes(top.atoms, lead.atoms, atom_before)) {
        return std::nullopt;
      }
      Term term{times, {}};
      std::ranges::set_difference(top.atoms, lead.atoms, std::back_inserter(term.atoms),
                                  atom_before);
      const Size part = Polynomial::make({term});
      quotient = quotient + part;
      rest = rest - part * b;
    }
    return quotient;
  });
}

Size gcd(const Size& a, const Size& b) {
  if (divide_exactly(b, a)) return a;
  if (divide_exactly(a, b) || a == 0) return b;
  auto terms = Polynomial::terms(a);
  std::ranges::move(Polynomial::terms(b), std::back_inserter(terms));
  return Polynomial::make({content(terms)});
}

Size floor_div(const Size& a, const Size& b) {
  const auto divisor = b.constant();
  if (divisor == 0) fail("a size is divided by zero");
  if (const auto dividend = a.constant(); dividend && divisor) {
    return floor_quotient(*dividend, *divisor);
  }
  if (const auto exact = divide_exactly(a, b)) return *exact;
  if (!divisor) return quotient_atom(a, b);
  if (*divisor < 0) return floor_div(-a, -b);

  return memoised(a, b, [&] {
    // Multiples of the divisor move outside, so that equal quotients have one spelling.
    Polynomial::Terms outside;
    Polynomial::Terms inside;
    std::int64_t common = *divisor;
    for (const Term& term : Polynomial::terms(a)) {
      if (term.atoms.empty()) continue;
      (term.coefficient % *divisor == 0 ? outside : inside).push_back(term);
      common = std::gcd(common, term.coefficient % *divisor);
    }
    const std::int64_t carried = floor_quotient(Polynomial::constant_part(a), *divisor);
    const std::int64_t left = Polynomial::constant_part(a) - multiply(carried, *divisor);
    for (Term& term : outside) term.coefficient /= *divisor;
    Size whole = Polynomial::make(outside) + carried;
    if (inside.empty()) return whole;

    for (Term& term : inside) term.coefficient /= common;
    const Size rest = Polynomial::make(inside) + left / common;
    const Size by = *divisor / common;
    const Atom* nested = Polynomial::lone_atom(rest);
    if (nested != nullptr && nested->kind == Atom::Kind::floor_div && nested->b.constant()) {
      return whole + floor_div(nested->a + nested->b * (left / common), nested->b * by);
    }
    return whole + quotient_atom(rest, by);
  });
}

Size ceil_div(const Size& a, const Size& b) { return floor_div(a + b - 1, b); }

bool provably_at_most(const Size& a, const Size& b) {
  if (a.constant() && b.constant()) return a.constant() <= b.constant();
  if (lower_bound(b - a).value_or(-1) >= 0) return true;
  if (const Atom* atom = Polynomial::lone_atom(a)) {
    const Size limit = b - Polynomial::constant_part(a);
    if (atom->kind == Atom::Kind::min) {
      return provably_at_most(atom->a, limit) || provably_at_most(atom->b, limit);
    }
    if (atom->kind == Atom::Kind::floor_div && atom->b.constant()) {
      return provably_at_most(atom->a + 1, (limit + 1) * atom->b);
    }
  }
  if (const Atom* atom = Polynomial::lone_atom(b);
      atom != nullptr && atom->kind == Atom::Kind::max) {
    const Size least = a - Polynomial::constant_part(b);
    return provably_at_most(least, atom->a) || provably_at_most(least, atom->b);
  }
  return false;
}

Size min(const Size& a, const Size& b) {
  if (a.constant() && b.constant()) return a.constant() < b.constant() ? a : b;
  return memoised(a, b, [&] {
    if (provably_at_most(a, b)) return a;
    return provably_at_most(b, a) ? b : extreme_atom(Atom::Kind::min, a, b);
  });
}

Size max(const Size& a, const Size& b) {
  if (a.constant() && b.constant()) return a.constant() < b.constant() ? b : a;
  return memoised(a, b, [&] {
    if (provably_at_most(a, b)) return b;
    return provably_at_most(b, a) ? a : extreme_atom(Atom::Kind::max, a, b);
  });
}

Size product(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), Size(1), std::multiplies<>());
}

std::vector<std::int64_t> evaluate(const Shape& shape, const Bindings& bindings) {
  std::vector<std::int64_t> sizes;
  sizes.reserve(shape.size());
  for (const Size& size : shape) sizes.push_back(size.evaluate(bindings));
  return sizes;
}

}  // namespace koila
