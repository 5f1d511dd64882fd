// ATen's operators that pick and place elements.

#include "compiler/import/compose/indexing.h"

#include <algorithm>

#include "compiler/import/torch/aten/call.h"
#include "compiler/ops/custom_gradient.h"

namespace koila {
namespace {

using R = AtenResult;

Scattering adding_if(bool add, bool distinct = false) {
  if (add) return Scattering::add;
  return distinct ? Scattering::write_once : Scattering::write;
}

/// x[indices], arranged so that the indexed dimensions are next to each other.
struct Indexed {
  Dims order;  // x's dimensions
  int first = 0;
  std::vector<Expr> indices;
  bool distinct = false;  // they come from one mask
};

Indexed arrange(AtenCall& c) {
  const Expr x = c.x();
  Indexed result{all_dims(x)};
  Dims indexed;
  int dim = 0;
  for (const AtenValue& item : items_of(c.get("indices")).items) {
    if (item.is_none()) {
      ++dim;
      continue;
    }
    const Expr index = c.tensor(item);
    const bool is_mask = index.dtype() == DType::boolean || index.dtype() == DType::u8;
    for (int i = 0; is_mask && i < index.rank(); ++i)
      c.context.require_equal(x.size(dim + i), index.size(i));
    if (is_mask && index.rank() == 0) fail("a mask with no dimensions is not supported");
    result.distinct = is_mask && indexed.empty();
    for (const Expr each : is_mask ? c.context.nonzero(index) : std::vector{index}) {
      result.indices.push_back(each);
      indexed.push_back(wrap_dim(dim++, x.rank()));
    }
  }
  if (indexed.empty()) fail("it has no index");
  if (indexed.back() - indexed[0] + 1 == std::ssize(indexed)) {
    result.first = indexed[0];
  } else {
    std::ranges::stable_partition(result.order,
                                  [&](int d) { return std::ranges::count(indexed, d) > 0; });
  }
  return result;
}

R index_put(AtenCall& c) {
  const Expr x = c.x();
  const Expr values = cast(c.tensor("values"), x.dtype());
  const bool add = c.flag("accumulate");
  const std::vector<AtenValue>& items = items_of(c.get("indices")).items;
  if (items.size() == 1 && is_tensor(items[0]) && c.tensor(items[0]).dtype() == DType::boolean &&
      product(values.shape()) == 1) {
    const Expr mask = c.tensor(items[0]);
    const Expr value = reshape(values, {});
    return where(
        regroup(mask, mask.rank(), mask.rank(), Shape(std::max(0, x.rank() - mask.rank()), 1)),
        add ? x + value : value, x);
  }
  const Indexed at = arrange(c);
  Dims back(at.order.size());
  for (int dim = 0; dim < x.rank(); ++dim) back[at.order[dim]] = dim;
  return permute(
      put_many(permute(x, at.order), at.first, at.indices, values, adding_if(add, at.distinct)),
      back);
}

R embedding(AtenCall& c) {
  if (c.flag("scale_grad_by_freq")) return import_opaque(c);
  const Expr index = cast(c.tensor("indices"), DType::i64);
  const Expr rows = take(c.x(), 0, index);
  const std::int64_t padding = c.integer("padding_idx", -1);
  if (padding < 0) return rows;
  return where(unsqueeze(eq(index, value_of(c.context, padding)), -1), detach(rows), rows);
}

R scatter(AtenCall& c) {
  const Expr index = c.tensor("index");
  Expr source = cast(c.tensor(c.has("src") ? "src" : "value"), c.x().dtype());
  for (int dim = 0; dim < source.rank(); ++dim) source = slice(source, dim, 0, index.size(dim));
  if (c.has("src"))
    return scatter_elements(c.x(), c.dim(), index, source, adding_if(c.op == "scatter_add"));
  // Every write is of the same number, so no winner need be found.
  const Expr none = full(c.context, c.x().shape(), DType::i64, 0);
  const Expr hits = scatter_elements(none, c.dim(), index, value_of(c.context, 1), Scattering::add);
  return where(cast(hits, DType::boolean), source, c.x());
}

R padded(AtenCall& c) {
  static const std::map<std::string, Border> borders{
      {"constant", Border::constant},  {"reflect", Border::reflect},
      {"reflection", Border::reflect}, {"replicate", Border::edge},
      {"replication", Border::edge},   {"circular", Border::wrap}};
  const std::string mode =
      c.op == "pad" ? c.text("mode", "constant") : c.op.substr(0, c.op.find('_'));
  if (!borders.contains(mode)) fail("the mode ", mode, " is not supported");
  const Shape amounts = c.sizes(c.has("pad") ? "pad" : "padding");
  const double value = c.number("value", 0);
  Expr x = c.x();
  for (int i = 0; 2 * i + 1 < std::ssize(amounts); ++i) {
    x = pad_border(x, wrap_dim(-1 - i, x.rank()), amounts[2 * i], amounts[2 * i + 1],
                   borders.at(mode), value);
  }
  return x;
}

R rolled(AtenCall& c) {
  const Shape shifts = c.sizes("shifts");
  const Ints dims = c.integers("dims");
  if (shifts.size() != std::max<std::size_t>(dims.size(), 1))
    fail("it needs a shift for each dimension");
  Expr x = c.x();
  if (dims.empty()) return reshape(roll(flatten(x, 0, x.rank()), 0, shifts[0]), x.shape());
  for (std::size_t i = 0; i < dims.size(); ++i) x = roll(x, wrap_dim(dims[i], x.rank()), shifts[i]);
  return x;
}

R slice_scatter(AtenCall& c) {
  const int dim = c.dim("dim", 0);
  const Expr places =
      slice(arange(c.context, c.x().size(dim)), 0, c.has("start") ? c.size(c.get("start")) : 0,
            c.has("end") ? c.size(c.get("end")) : INT64_MAX, c.integer("step", 1));
  const Expr source = cast(c.tensor("src"), c.x().dtype());
  if (places.size(0) == c.x().size(dim)) return with_zero_gradients(source, {c.x()});
  return put_many(c.x(), dim, {places}, source, Scattering::write_once);
}

}  // namespace

void add_aten_indexing(AtenTable& t) {
  t.add("index", [](AtenCall& c) -> R {
    const Indexed at = arrange(c);
    return take_many(permute(c.x(), at.order), at.first, at.indices);
  });
  t.add("index_put", index_put);
  t.add("embedding", embedding);
  t.add("index_select", [](AtenCall& c) -> R {
    const Expr index = cast(c.tensor("index"), DType::i64);
    return take(c.x(), c.dim(), flatten(index, 0, index.rank()));
  });
  t.add("index_add index_copy", [](AtenCall& c) -> R {
    return put_many(c.x(), c.dim(), {c.tensor("index")}, c.tensor("source") * c.number("alpha", 1),
                    adding_if(c.op == "index_add"));
  });
  t.add("gather",
        [](AtenCall& c) -> R { return gather_elements(c.x(), c.dim(), c.tensor("index")); });
  t.add("scatter scatter_add", scatter);
  t.add("slice_scatter", slice_scatter);
  t.add("select_scatter", [](AtenCall& c) -> R {
    return put_many(c.x(), c.dim(), {c.tensor("index")}, cast(c.tensor("src"), c.x().dtype()));
  });
  t.add("nonzero", [](AtenCall& c) -> R {
    if (c.x().rank() == 0) fail("it needs a tensor with at least one dimension");
    return stack(c.context.nonzero(c.x()), 1);
  });
  t.add("nonzero_numpy", [](AtenCall& c) -> R { return c.context.nonzero(c.x()); });
  t.add("masked_select", [](AtenCall& c) -> R {
    Shape shape = broadcast_shapes(c.context, c.x().shape(), c.tensor("mask").shape());
    if (shape.empty()) shape = {1};
    return take_many(broadcast_to(c.x(), shape), 0,
                     c.context.nonzero(broadcast_to(c.tensor("mask"), shape)));
  });
  t.add("one_hot", [](AtenCall& c) -> R {
    if (c.integer("num_classes", -1) < 0)
      fail("it needs num_classes, or its size depends on the data");
    // Looking a label up reports one that is out of range.
    const Expr classes = arange(c.context, c.integer("num_classes"));
    return cast(eq(unsqueeze(take(classes, 0, c.x()), -1), classes), DType::i64);
  });
  t.add(
      "pad constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d "
      "replication_pad2d replication_pad3d",
      padded);
  t.add("flip", [](AtenCall& c) -> R {
    Expr x = c.x();
    for (const int dim : wrap_dims(c.integers("dims"), x.rank())) x = flip(x, dim);
    return x;
  });
  t.add("roll", rolled);
  t.add("triu tril", [](AtenCall& c) -> R {
    return triangle(c.x(), c.has("diagonal") ? c.size(c.get("diagonal")) : 0, c.op == "triu");
  });
}

}  // namespace koila
