#include "compiler/ir/factors.h"

#include <algorithm>

namespace koila {
namespace {

/// The products of the factors before and after one position of a dimension.
std::pair<Size, Size> around(const Factors& factors, const std::vector<int>& dim, std::size_t at) {
  std::pair<Size, Size> sides{1, 1};
  for (std::size_t i = 0; i < dim.size(); ++i) {
    Size& side = i < at ? sides.first : sides.second;
    if (i != at) side = side * factors.factors[dim[i]].size;
  }
  return sides;
}

/// A ragged end may lie only at the end of a dimension.
bool is_major_everywhere(const Factors& factors, int factor) {
  const auto leads = [&](const DimFactors& tensor) {
    return std::ranges::all_of(tensor, [&](const std::vector<int>& dim) {
      return std::ranges::count(dim, factor) == 0 || dim[0] == factor;
    });
  };
  return std::ranges::all_of(factors.operands, leads) &&
         std::ranges::all_of(factors.results, leads);
}

}  // namespace

int Factors::add(const Size& size, Factor::Kind kind) {
  factors.push_back({size, kind});
  return static_cast<int>(factors.size()) - 1;
}

std::optional<Cut> cut_by(const Factors& factors, const DimFactors& tensor, const Split& split) {
  for (std::size_t d = 0; d < tensor.size(); ++d) {
    const auto found = std::ranges::find(tensor[d], split.factor);
    if (found == tensor[d].end()) continue;
    const auto [before, after] = around(factors, tensor[d], found - tensor[d].begin());
    const Part& part = split.part;
    return Cut{static_cast<int>(d),
               {before * part.outer, part.extent, part.inner * after, part.ragged}};
  }
  return std::nullopt;
}

std::optional<Split> split_for(const Factors& factors, const DimFactors& tensor, const Cut& cut) {
  const std::vector<int>& dim = tensor[cut.dim];
  for (std::size_t i = 0; i < dim.size(); ++i) {
    const auto [before, after] = around(factors, dim, i);
    const auto outer = divide_exactly(cut.part.outer, before);
    const auto inner = divide_exactly(cut.part.inner, after);
    const Factor& factor = factors.factors[dim[i]];
    if (!outer || !inner || factor.kind == Factor::Kind::whole) continue;
    if (factor.major_only && *outer != 1) continue;
    if (factor.window && (*outer != 1 || !inner->constant())) continue;
    if (cut.part.ragged ? !is_major_everywhere(factors, dim[i]) : factor.uneven) continue;
    return Split{dim[i], {*outer, cut.part.extent, *inner, cut.part.ragged}};
  }
  return std::nullopt;
}

}  // namespace koila
