#pragma once

// Sets of a tensor's elements, known by how they will be computed. They are compared and moved
// from tensor to tensor as formulas, so a deep model computes only a few, each once.

#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "compiler/ir/builder.h"
#include "compiler/ir/factors.h"

namespace koila {

/// A union of intersections of atoms. Every operation on it may give a larger set than the exact
/// one, and never a smaller.
class MaskFormula {
 public:
  using Atoms = std::vector<std::size_t>;  // sorted

  /// No element.
  MaskFormula() = default;
  explicit MaskFormula(std::vector<Atoms> terms);
  static MaskFormula all() { return MaskFormula(std::vector<Atoms>(1)); }

  [[nodiscard]] const std::vector<Atoms>& terms() const { return terms_; }
  [[nodiscard]] bool is_all() const { return terms_.size() == 1 && terms_[0].empty(); }
  [[nodiscard]] bool is_none() const { return terms_.empty(); }
  /// False means "not known".
  [[nodiscard]] bool is_within(const MaskFormula& other) const;
  /// Equal formulas have equal texts.
  [[nodiscard]] std::string text() const;
  /// With `replacement(atom)` in the place of each atom.
  [[nodiscard]] MaskFormula substitute(
      const std::function<MaskFormula(std::size_t)>& replacement) const;

 private:
  std::vector<Atoms> terms_;  // sorted, and none holds another
};

MaskFormula operator|(const MaskFormula& a, const MaskFormula& b);
MaskFormula operator&(const MaskFormula& a, const MaskFormula& b);

/// [start, start + length) of a dimension that is `whole` long.
struct Interval {
  int dim = 0;
  Size start;
  Size length;
  Size whole;
  bool operator==(const Interval&) const = default;
};

/// One of a node's operands or results.
struct Port {
  const DimFactors* dims = nullptr;
  const Shape* shape = nullptr;
};

/// The atoms of a graph's masks. Each is a boolean tensor, its source, whose elements are dealt out
/// along parts of another tensor's dimensions.
class RowMasks {
 public:
  struct Source {
    std::string key;  // two sources with one key are the same
    Shape shape;
    std::function<Expr()> make;       // its result broadcasts to the shape
    std::optional<MaskFormula> from;  // the mask that it is made of, if any
    bool positional = false;          // it says which positions an index or a slice takes
  };

  explicit RowMasks(Builder& builder) : builder_(builder) {}

  /// The mask of a tensor that the source broadcasts to.
  MaskFormula of(Source source);
  /// From now on, sources that none of these masks needs count as true everywhere.
  void keep_only(const std::vector<MaskFormula>& masks);

  /// The elements of `to` that share their place in the node's loops with some of `mask`.
  MaskFormula across(const MaskFormula& mask, const Factors& factors, Port from, Port to);
  /// The part of it that depends on no other dimensions.
  [[nodiscard]] MaskFormula along(const MaskFormula& mask, const std::set<int>& dims) const;
  /// The size of a dimension along which it varies, and otherwise 1.
  [[nodiscard]] Size length(const MaskFormula& mask, int dim) const;
  [[nodiscard]] bool varies(const MaskFormula& mask, int dim) const {
    return length(mask, dim) != 1;
  }
  /// Slices that are taken side by side leave nothing out, so this drops them if there are several.
  [[nodiscard]] MaskFormula without_tilings(const MaskFormula& mask) const;

  /// From a slice's mask to that of the whole, and back. Unless `tight`, what does not vary along
  /// the slice reaches past its ends.
  MaskFormula padded(const MaskFormula& mask, const Interval& slice, bool tight);
  MaskFormula sliced(const MaskFormula& mask, const Interval& slice);

  /// Booleans of this rank, with size 1 wherever the mask does not vary.
  Expr compute(const MaskFormula& mask, int rank);

 private:
  struct Placement {
    std::size_t source = 0;
    std::vector<Cut> cuts;  // from the source's major index to its minor one
    bool operator==(const Placement&) const = default;
  };

  MaskFormula inside(const Interval& slice);
  MaskFormula padded_atom(std::size_t atom, const Interval& slice);
  MaskFormula place(std::size_t source, const std::vector<Cut>& cuts);
  /// With 1 in each dimension that the atom does not cut, up to the last that it does.
  [[nodiscard]] Shape shape_of_atom(std::size_t atom) const;
  Expr compute_atom(std::size_t atom, int rank);

  Builder& builder_;
  std::vector<Source> sources_;
  std::map<std::string, std::size_t> keys_;
  std::optional<std::set<std::size_t>> kept_;
  std::vector<Placement> atoms_;
  std::multimap<std::size_t, std::size_t> atoms_by_source_;
  std::map<std::size_t, std::pair<Interval, MaskFormula>>
      paddings_;                      // what slicing an atom gives back
  std::map<std::size_t, Expr> made_;  // by source
  std::map<std::pair<std::vector<MaskFormula::Atoms>, int>, Expr> computed_;
};

}  // namespace koila
