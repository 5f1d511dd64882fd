#pragma once

#include <memory>
#include <string>

#include "compiler/import/context/import_context.h"

namespace koila {

/// How an operator's results relate to its first argument.
enum class Aliasing : std::uint8_t {
  fresh,
  view,
  view_or_copy,  // PyTorch decides by the strides, which files do not record
};

/// A PyTorch tensor, which in-place operators change, as a series of the graph's values. A write
/// to a view goes back to its base, and reaches the base's other views when they are next read.
class AtenTensor {
 public:
  explicit AtenTensor(Expr value) : value_(value) {}

  void derive_from(ImportContext& context, std::shared_ptr<AtenTensor> base, Aliasing aliasing);
  /// Throws Error if it is not known whether an earlier write reached it.
  Expr read(ImportContext& context);
  void write(ImportContext& context, Expr value);
  /// It becomes `view`, a view of what it was: unsqueeze_ and its kin.
  void change_view(ImportContext& context, Expr view, Aliasing aliasing);

 private:
  Expr value_;
  std::shared_ptr<AtenTensor> base_;
  Expr base_value_;  // what value_ is a view of
  bool is_view_ = true;
  int depth_ = 0;
  bool has_views_ = false;
  std::string doubt_;  // the node whose write may or may not have changed it
};

}  // namespace koila
