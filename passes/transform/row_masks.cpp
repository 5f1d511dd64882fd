#include "passes/transform/row_masks.h"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <ranges>

#include "compiler/ops/math.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

/// A longer formula becomes the atoms that all of its terms share.
constexpr std::size_t kMostTerms = 16;
/// And a longer term loses its latest atoms. Both keep the work for each node constant.
constexpr std::size_t kMostAtoms = 8;

MaskFormula only(std::size_t atom) { return MaskFormula(std::vector(1, MaskFormula::Atoms{atom})); }

Size length_of(const Part& part) { return part.outer * part.extent * part.inner; }

/// Appends what becomes of a cut, which may span several factors. False if `to` lacks one of them.
bool move_cut(const Cut& cut, const Factors& factors, Port from, Port to, std::vector<Cut>& moved) {
  const auto major = std::ssize(moved);
  Size below = 1;  // the product of the minor factors
  Size inner = cut.part.inner;
  Size left = cut.part.extent;
  for (const int number : std::views::reverse((*from.dims)[cut.dim])) {
    const Factor& factor = factors.factors[number];
    const auto offset = divide_exactly(inner, below);
    below = below * factor.size;
    if (left == 1 || divide_exactly(inner, below)) continue;
    const auto room = divide_exactly(below, inner);
    if (!offset || !room || factor.window || factor.kind == Factor::Kind::whole) return false;
    const auto rest = divide_exactly(left, *room);
    const Size piece = rest ? *room : left;
    const auto outer = divide_exactly(*room, piece);
    const auto own =
        outer ? cut_by(factors, *to.dims, {number, {*outer, piece, *offset}}) : std::nullopt;
    if (!own || length_of(own->part) != (*to.shape)[own->dim]) return false;
    moved.insert(moved.begin() + major, *own);
    inner = inner * piece;
    left = rest.value_or(1);
  }
  return left == 1 && below == (*from.shape)[cut.dim];
}

/// Within a dimension, a cut comes before those that lie in its inner part.
bool lies_before(const Cut& a, const Cut& b) {
  if (a.dim != b.dim) return a.dim < b.dim;
  return divide_exactly(b.part.outer, a.part.outer * a.part.extent).has_value();
}

}  // namespace

MaskFormula::MaskFormula(std::vector<Atoms> terms) {
  for (Atoms& term : terms) term.resize(std::min(term.size(), kMostAtoms));
  std::ranges::stable_sort(terms, {}, &Atoms::size);
  for (Atoms& term : terms) {
    const auto absorbs = [&](const Atoms& shorter) { return std::ranges::includes(term, shorter); };
    if (std::ranges::none_of(terms_, absorbs)) terms_.push_back(std::move(term));
  }
  if (terms_.size() > kMostTerms) {
    Atoms shared = terms_[0];
    for (const Atoms& term : terms_)
      std::erase_if(shared, [&](auto atom) { return !std::ranges::binary_search(term, atom); });
    terms_ = {shared};
  }
  std::ranges::sort(terms_);
}

bool MaskFormula::is_within(const MaskFormula& other) const {
  return std::ranges::all_of(terms_, [&](const Atoms& term) {
    return std::ranges::any_of(
        other.terms_, [&](const Atoms& wider) { return std::ranges::includes(term, wider); });
  });
}

std::string MaskFormula::text() const {
  std::string text;
  for (const Atoms& term : terms_) {
    for (const std::size_t atom : term) text += concat(atom, " ");
    text += '|';
  }
  return text;
}

MaskFormula MaskFormula::substitute(
    const std::function<MaskFormula(std::size_t)>& replacement) const {
  if (is_all()) return *this;
  MaskFormula result;
  for (const Atoms& term : terms_) {
    MaskFormula both = all();
    for (const std::size_t atom : term) both = both & replacement(atom);
    result = result | both;
  }
  return result;
}

MaskFormula operator|(const MaskFormula& a, const MaskFormula& b) {
  if (a.is_within(b)) return b;
  std::vector<MaskFormula::Atoms> terms = a.terms();
  terms.insert(terms.end(), b.terms().begin(), b.terms().end());
  return MaskFormula(std::move(terms));
}

MaskFormula operator&(const MaskFormula& a, const MaskFormula& b) {
  if (a.is_within(b)) return a;
  if (b.is_within(a)) return b;
  std::vector<MaskFormula::Atoms> terms;
  for (const MaskFormula::Atoms& left : a.terms()) {
    for (const MaskFormula::Atoms& right : b.terms())
      std::ranges::set_union(left, right, std::back_inserter(terms.emplace_back()));
  }
  return MaskFormula(std::move(terms));
}

MaskFormula RowMasks::of(Source source) {
  std::vector<Cut> cuts;
  for (int dim = 0; dim < std::ssize(source.shape); ++dim) {
    if (source.shape[dim] == 0) return MaskFormula::all();
    if (source.shape[dim] != 1) cuts.push_back({dim, {1, source.shape[dim], 1}});
  }
  const auto [known, added] = keys_.try_emplace(source.key, sources_.size());
  if (added) sources_.push_back(std::move(source));
  const bool dropped = kept_ && !sources_[known->second].from && !kept_->contains(known->second);
  return dropped || cuts.empty() ? MaskFormula::all() : place(known->second, cuts);
}

void RowMasks::keep_only(const std::vector<MaskFormula>& masks) {
  kept_.emplace();
  for (std::vector<MaskFormula> open = masks; !open.empty();) {
    const MaskFormula mask = std::move(open.back());
    open.pop_back();
    for (const std::size_t atom : std::views::join(mask.terms())) {
      const std::size_t source = atoms_[atom].source;
      if (kept_->insert(source).second && sources_[source].from)
        open.push_back(*sources_[source].from);
    }
  }
}

MaskFormula RowMasks::place(std::size_t source, const std::vector<Cut>& cuts) {
  Placement placement{source, {}};
  for (const Cut& cut : cuts) {
    Cut* last = placement.cuts.empty() ? nullptr : &placement.cuts.back();
    if (last != nullptr && last->dim == cut.dim &&
        last->part.inner == cut.part.extent * cut.part.inner) {
      last->part = {last->part.outer, last->part.extent * cut.part.extent, cut.part.inner};
    } else {
      placement.cuts.push_back(cut);
    }
  }
  for (auto [each, end] = atoms_by_source_.equal_range(source); each != end; ++each) {
    if (atoms_[each->second] == placement) return only(each->second);
  }
  atoms_by_source_.emplace(source, atoms_.size());
  atoms_.push_back(std::move(placement));
  return only(atoms_.size() - 1);
}

MaskFormula RowMasks::across(const MaskFormula& mask, const Factors& factors, Port from, Port to) {
  return mask.substitute([&](std::size_t atom) {
    std::vector<Cut> moved;
    for (const Cut& cut : atoms_[atom].cuts) {
      if (!move_cut(cut, factors, from, to, moved)) return MaskFormula::all();
    }
    return place(atoms_[atom].source, moved);
  });
}

MaskFormula RowMasks::along(const MaskFormula& mask, const std::set<int>& dims) const {
  return mask.substitute([&](std::size_t atom) {
    const auto named = [&](const Cut& cut) { return dims.contains(cut.dim); };
    return std::ranges::all_of(atoms_[atom].cuts, named) ? only(atom) : MaskFormula::all();
  });
}

Size RowMasks::length(const MaskFormula& mask, int dim) const {
  for (const std::size_t atom : std::views::join(mask.terms())) {
    const auto cut = std::ranges::find(atoms_[atom].cuts, dim, &Cut::dim);
    if (cut != atoms_[atom].cuts.end()) return length_of(cut->part);
  }
  return 1;
}

MaskFormula RowMasks::without_tilings(const MaskFormula& mask) const {
  std::set<std::size_t> slices;
  for (const std::size_t atom : std::views::join(mask.terms())) {
    if (sources_[atoms_[atom].source].positional) slices.insert(atom);
  }
  if (slices.size() < 2) return mask;
  return mask.substitute(
      [&](std::size_t atom) { return slices.contains(atom) ? MaskFormula::all() : only(atom); });
}

Shape RowMasks::shape_of_atom(std::size_t atom) const {
  const std::vector<Cut>& cuts = atoms_[atom].cuts;
  Shape shape(std::ranges::max(cuts, {}, &Cut::dim).dim + 1, 1);
  for (const Cut& cut : cuts) shape[cut.dim] = length_of(cut.part);
  return shape;
}

MaskFormula RowMasks::padded_atom(std::size_t atom, const Interval& slice) {
  if (!varies(only(atom), slice.dim)) return only(atom);
  Shape shape = shape_of_atom(atom);
  shape[slice.dim] = slice.whole;
  const auto make = [this, atom, slice, rank = static_cast<int>(shape.size())] {
    return pad(compute(only(atom), rank), slice.dim, slice.start,
               slice.whole - slice.start - slice.length);
  };
  MaskFormula whole = of({concat("pad ", atom, " ", Shape{slice.dim, slice.start, slice.whole}),
                          shape, make, only(atom), sources_[atoms_[atom].source].positional});
  for (const std::size_t own : std::views::join(whole.terms()))
    paddings_.try_emplace(own, slice, only(atom));
  return whole;
}

MaskFormula RowMasks::padded(const MaskFormula& mask, const Interval& slice, bool tight) {
  MaskFormula whole;
  for (const MaskFormula::Atoms& atoms : mask.terms()) {
    const MaskFormula term(std::vector(1, atoms));
    const MaskFormula own =
        term.substitute([&](std::size_t atom) { return padded_atom(atom, slice); });
    whole = whole | (tight && !varies(term, slice.dim) ? own & inside(slice) : own);
  }
  return whole;
}

MaskFormula RowMasks::sliced(const MaskFormula& mask, const Interval& slice) {
  return mask.substitute([&](std::size_t atom) {
    if (!varies(only(atom), slice.dim)) return only(atom);
    if (const auto padding = paddings_.find(atom);
        padding != paddings_.end() && padding->second.first == slice) {
      return padding->second.second;
    }
    if (sources_[atoms_[atom].source].positional) return MaskFormula::all();
    Shape shape = shape_of_atom(atom);
    shape[slice.dim] = slice.length;
    const auto make = [this, atom, slice, rank = static_cast<int>(shape.size())] {
      return narrow(compute(only(atom), rank), slice.dim, slice.start, slice.length);
    };
    return of({concat("slice ", atom, " ", Shape{slice.dim, slice.start, slice.length}), shape,
               make, only(atom)});
  });
}

MaskFormula RowMasks::inside(const Interval& slice) {
  Shape shape(slice.dim + 1, 1);
  shape.back() = slice.whole;
  const auto make = [this, slice] {
    const Expr position = arange(builder_, slice.whole);
    return pointwise("logical_and",
                     {le(scalar_like(position, slice.start), position),
                      lt(position, scalar_like(position, slice.start + slice.length))});
  };
  return of({concat("inside ", Shape{slice.dim, slice.start, slice.length, slice.whole}), shape,
             make, std::nullopt, /*positional=*/true});
}

Expr RowMasks::compute_atom(std::size_t atom, int rank) {
  const auto& [number, cuts] = atoms_[atom];
  const Source& source = sources_[number];
  if (!made_.contains(number)) {
    const Expr made = with_rank(source.make(), static_cast<int>(source.shape.size()));
    made_[number] = expand(made, source.shape);
  }
  Shape extents;
  for (const Cut& cut : cuts) extents.push_back(cut.part.extent);
  Dims order(cuts.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, lies_before, [&](int i) { return atoms_[atom].cuts[i]; });

  // Each dimension is written as its cuts, and the stretches between them where the source repeats.
  Shape sparse;
  Shape dense;
  const auto repeat = [&](const Size& times) {
    if (times == 1) return;
    sparse.emplace_back(1);
    dense.push_back(times);
  };
  for (std::size_t i = 0; i < order.size(); ++i) {
    const Cut& cut = cuts[order[i]];
    const bool follows = i > 0 && cuts[order[i - 1]].dim == cut.dim;
    const Part before = follows ? cuts[order[i - 1]].part : Part{1, 1, 1};
    repeat(divide_exactly(cut.part.outer, before.outer * before.extent).value());
    sparse.push_back(cut.part.extent);
    dense.push_back(cut.part.extent);
    if (i + 1 == order.size() || cuts[order[i + 1]].dim != cut.dim) repeat(cut.part.inner);
  }
  Shape shape = shape_of_atom(atom);
  shape.resize(rank, 1);
  Expr x = made_[number];
  if (!std::ranges::is_sorted(order)) x = permute(reshape(x, extents), order);
  return reshape(sparse == dense ? x : expand(reshape(x, sparse), dense), shape);
}

Expr RowMasks::compute(const MaskFormula& mask, int rank) {
  const std::vector<MaskFormula::Atoms>& terms = mask.terms();
  if (const auto known = computed_.find({terms, rank}); known != computed_.end())
    return known->second;
  const auto join = [&](std::string_view op, const MaskFormula& first, const MaskFormula& rest) {
    const Expr left = compute(first, rank);
    return pointwise(op, {left, compute(rest, rank)});
  };
  Expr x;
  if (mask.is_none() || mask.is_all()) {
    x = full(builder_, Shape(rank, 1), DType::boolean, mask.is_all() ? 1.0 : 0.0);
  } else if (terms.size() > 1) {
    x = join("logical_or", MaskFormula(std::vector(1, terms[0])),
             MaskFormula(std::vector(terms.begin() + 1, terms.end())));
  } else if (const MaskFormula::Atoms& atoms = terms[0]; atoms.size() > 1) {
    x = join("logical_and", only(atoms[0]),
             MaskFormula(std::vector(1, MaskFormula::Atoms(atoms.begin() + 1, atoms.end()))));
  } else {
    x = compute_atom(atoms[0], rank);
  }
  return computed_[{terms, rank}] = x;
}

}  // namespace koila
