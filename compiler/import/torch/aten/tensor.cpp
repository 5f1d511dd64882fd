#include "compiler/import/torch/aten/tensor.h"

#include <algorithm>

#include "compiler/import/compose/indexing.h"
#include "compiler/ir/operator.h"

namespace koila {
namespace {

constexpr int kMaxViewDepth = 1024;

/// One node between a base and its view.
struct Link {
  Node node;
  std::size_t result = 0;
};

/// From the view back to the base.
std::vector<Link> links_between(ImportContext& context, Expr view, Expr base) {
  std::vector<Link> links;
  for (ValueId value = view.id; value != base.id; value = links.back().node.operands[0]) {
    const Node* node = context.producer_of(context[value]);
    if (node == nullptr || node->operands.empty()) fail("a view has lost its base");
    links.push_back({*node, static_cast<std::size_t>(std::ranges::find(node->results, value) -
                                                     node->results.begin())});
  }
  return links;
}

/// The link's operand, after `part` is written to its result.
std::optional<Expr> written_back(ImportContext& context, const Link& link, Expr part) {
  const Signature s(context.graph(), link.node);
  const Operator& op = *link.node.op;
  const Expr whole = context[link.node.operands[0]];
  if (op.is(Builtin::reshape)) return reshape(part, whole.shape());
  if (op.is(Builtin::permute)) return permute(part, inverse(s.dims()));
  if (op.is(Builtin::take))
    return put_many(whole, s.dim(), {squeeze(context[link.node.operands[1]], 1)}, part,
                    Scattering::write_once);
  if (op.is(Builtin::narrow)) {
    const Size& start = s.get<Size>("start");
    const Size end = start + part.size(s.dim());
    return cat({narrow(whole, s.dim(), 0, start), part,
                narrow(whole, s.dim(), end, whole.size(s.dim()) - end)},
               s.dim());
  }
  if (!op.is(Builtin::split)) return {};
  std::vector<Expr> parts;
  parts.reserve(link.node.results.size());
  for (const ValueId result : link.node.results) parts.push_back(context[result]);
  parts[link.result] = part;
  return cat(parts, s.dim());
}

}  // namespace

void AtenTensor::derive_from(ImportContext& context, std::shared_ptr<AtenTensor> base,
                             Aliasing aliasing) {
  depth_ = base->depth_ + 1;
  if (depth_ > kMaxViewDepth) fail("views of views nest more than ", kMaxViewDepth, " deep");
  base_value_ = base->read(context);
  base->has_views_ = true;
  base_ = std::move(base);
  is_view_ = aliasing == Aliasing::view;
}

Expr AtenTensor::read(ImportContext& context) {
  const Expr base = base_ ? base_->read(context) : base_value_;
  if (base.id != base_value_.id && !is_view_) doubt_ = "a node before it";
  if (!doubt_.empty()) {
    fail("it reads a tensor that ", doubt_, " may have changed in place, through another that ",
         "may share its memory. Use .clone() before the change, or an operator that is not in "
         "place");
  }
  if (base.id == base_value_.id) return value_;
  std::vector<Link> links = links_between(context, value_, base_value_);
  value_ = base_value_ = base;
  for (auto link = links.rbegin(); link != links.rend(); ++link) {
    link->node.operands[0] = value_.id;
    value_ = context[context.clone(link->node, link->node.operands)[link->result]];
  }
  return value_;
}

void AtenTensor::write(ImportContext& context, Expr value) {
  if (!base_) {
    value_ = value;
    return;
  }
  std::optional<Expr> whole = value;
  for (const Link& link : links_between(context, read(context), base_value_)) {
    if (whole) whole = written_back(context, link, *whole);
  }
  if (whole && is_view_) return base_->write(context, *whole);
  AtenTensor* root = base_.get();
  while (root->base_) root = root->base_.get();
  root->doubt_ = context.source();
  value_ = value;
  base_ = nullptr;
}

void AtenTensor::change_view(ImportContext& context, Expr view, Aliasing aliasing) {
  if (has_views_) fail("a tensor that has views cannot be reshaped or detached in place");
  derive_from(context, std::make_shared<AtenTensor>(*this), aliasing);
  value_ = view;
}

}  // namespace koila
