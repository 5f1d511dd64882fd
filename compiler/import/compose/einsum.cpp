#include "compiler/import/compose/einsum.h"

#include <algorithm>
#include <set>
#include <string>

#include "compiler/import/compose/indexing.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

/// A tensor with one label for each dimension.
struct Term {
  Expr x;
  std::string labels;
};

// The dimensions of an ellipsis get the last of these, which no equation can spell.
constexpr std::string_view kEllipsisLabels = "0123456789";

bool has(std::string_view labels, char label) { return labels.find(label) != std::string::npos; }

std::string spell_ellipsis(std::string labels, std::int64_t count) {
  const std::size_t at = labels.find("...");
  if (at == std::string::npos) return labels;
  if (count < 0 || count > std::ssize(kEllipsisLabels)) {
    fail("the ellipsis in '", labels, "' cannot stand for ", count, " dimensions");
  }
  return labels.replace(at, 3, kEllipsisLabels.substr(kEllipsisLabels.size() - count));
}

Expr arrange(const Term& term, std::string_view labels) {
  Dims order;
  for (const char label : labels) order.push_back(static_cast<int>(term.labels.find(label)));
  return permute(term.x, order);
}

/// Takes diagonals, and sums over each label that is not `needed`.
Term simplify(Term term, std::string_view needed) {
  for (int dim = term.x.rank() - 1; dim >= 0; --dim) {
    const int first = static_cast<int>(term.labels.find(term.labels[dim]));
    if (first == dim && has(needed, term.labels[dim])) continue;
    if (first < dim) term.x.builder->require_equal(term.x.size(first), term.x.size(dim));
    term.x = first < dim ? diagonal(term.x, first, dim) : squeeze(sum(term.x, {dim}), dim);
    term.labels.erase(dim, 1);
  }
  return term;
}

Term contract(const Term& a, const Term& b, std::string_view needed) {
  std::string batch;
  std::string rows;
  std::string inner;
  std::string columns;
  for (const char label : a.labels) {
    if (!has(b.labels, label)) rows += label;
    if (has(b.labels, label)) (has(needed, label) ? batch : inner) += label;
  }
  for (const char label : b.labels) {
    if (!has(a.labels, label)) columns += label;
  }
  const auto count = [](const std::string& labels) { return static_cast<int>(labels.size()); };
  const int at = count(batch);
  const Expr left = arrange(a, batch + rows + inner);
  const Expr right = arrange(b, batch + inner + columns);
  const auto matrix = [&](Expr x, int major) {
    return flatten(flatten(x, at + major, x.rank()), at, at + major);
  };
  const Expr p = matrix(left, count(rows));
  const Expr q = matrix(right, count(inner));
  Expr y = inner.empty() ? p * q : matmul(p, q);
  y = regroup(y, at + 1, at + 2, part_of(right.shape(), at + count(inner), right.rank()));
  y = regroup(y, at, at + 1, part_of(left.shape(), at, at + count(rows)));
  return {y, batch + rows + columns};
}

std::string without_spaces(std::string_view equation) {
  std::string text(equation);
  std::erase(text, ' ');
  return text;
}

std::vector<Term> read_terms(const std::string& text, const std::vector<Expr>& operands) {
  if (std::ranges::count(text, ',') + 1 != std::ssize(operands)) {
    fail("'", text, "' does not name ", operands.size(), " operands");
  }
  std::vector<Term> terms;
  std::size_t start = 0;
  for (const Expr x : operands) {
    const std::string spelt = text.substr(start, text.find(',', start) - start);
    start += spelt.size() + 1;
    terms.push_back({x, spell_ellipsis(spelt, x.rank() + 3 - std::ssize(spelt))});
    if (std::ssize(terms.back().labels) != x.rank()) fail("'", spelt, "' does not suit ", x.type());
  }
  return terms;
}

}  // namespace

Expr einsum(std::string_view equation, const std::vector<Expr>& operands) {
  const std::string text = without_spaces(equation);
  const std::size_t arrow = text.find("->");
  const std::vector<Term> terms = read_terms(text.substr(0, arrow), operands);
  std::string all;
  for (const Term& term : terms) all += term.labels;
  std::ranges::sort(all);

  std::string result;
  for (const char label : all) {
    const bool kept =
        has(kEllipsisLabels, label) ? !has(result, label) : std::ranges::count(all, label) == 1;
    if (kept) result += label;
  }
  if (arrow != std::string::npos) {
    const auto hidden =
        std::ranges::count_if(result, [](char c) { return has(kEllipsisLabels, c); });
    result = spell_ellipsis(text.substr(arrow + 2), hidden);
  }
  for (const char label : result) {
    if (!has(all, label) || std::ranges::count(result, label) > 1) {
      fail("the result of '", equation, "' cannot have the label ", label);
    }
  }

  Term total = terms[0];
  for (std::size_t i = 1; i < terms.size(); ++i) {
    std::string needed = result;
    for (std::size_t later = i + 1; later < terms.size(); ++later) needed += terms[later].labels;
    total = contract(simplify(total, needed + terms[i].labels),
                     simplify(terms[i], needed + total.labels), needed);
  }
  return arrange(simplify(total, result), result);
}

int label_count(std::string_view equation, Expr operand) {
  const std::string text = without_spaces(equation);
  const std::string labels = read_terms(text.substr(0, text.find("->")), {operand})[0].labels;
  return static_cast<int>(std::set(labels.begin(), labels.end()).size());
}

}  // namespace koila
