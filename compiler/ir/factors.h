#pragma once

// A factor is one index of a node's loop nest. Each dimension of each operand and result is a
// product of factors, or has none, and then no split touches it.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "runtime/shape/size.h"

namespace koila {

/// How far a chunk reaches beyond the part that it owns.
struct Halo {
  std::int64_t before = 0;
  std::int64_t after = 0;
  bool operator==(const Halo&) const = default;
};

struct Factor {
  enum class Kind : std::uint8_t {
    parallel,  // results are slices
    reduce,    // results are partial, and the operator's combiner merges them
    whole,     // it cannot be split
  };
  Size size;
  Kind kind = Kind::parallel;
  bool major_only = false;  // chunks must be contiguous runs of it
  /// A window factor runs along this spatial dimension, and the operator's `tile` rule makes its
  /// chunks. The rest is of window factors only.
  std::optional<int> window;
  Halo halo;               // in steps of the factor
  std::size_t haloed = 1;  // how many leading operands have that halo
  /// What operands hold past a true border. None if the rule reads nothing there.
  std::optional<double> border = 0.0;
  /// Its dimensions are not the products of their factors, so only a ragged part can cut them.
  bool uneven = false;
};

/// For each dimension of one tensor, its factors from major to minor.
using DimFactors = std::vector<std::vector<int>>;

struct Factors {
  std::vector<Factor> factors;
  std::vector<DimFactors> operands;
  std::vector<DimFactors> results;

  int add(const Size& size, Factor::Kind kind = Factor::Kind::parallel);
};

/// A size written as outer * extent * inner, where the middle part is the one in chunks.
struct Part {
  Size outer = 1;
  Size extent;
  Size inner = 1;
  /// The product may be more than the size, and `outer` is 1. Chunks run on past the end.
  bool ragged = false;
  bool operator==(const Part&) const = default;
};

/// How a tensor is sliced.
struct Cut {
  int dim = 0;
  Part part;
  bool operator==(const Cut&) const = default;
};

/// How a node runs in chunks.
struct Split {
  int factor = 0;
  Part part;
  bool operator==(const Split&) const = default;
};

/// What a split does to one of the node's tensors. None if every chunk has all of it.
std::optional<Cut> cut_by(const Factors& factors, const DimFactors& tensor, const Split& split);

/// The split that slices one of the node's tensors in this way, if there is one.
std::optional<Split> split_for(const Factors& factors, const DimFactors& tensor, const Cut& cut);

}  // namespace koila
