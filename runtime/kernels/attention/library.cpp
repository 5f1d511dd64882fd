// Registers attention's kernels with LibTorch's dispatcher, and checks their arguments.

#include <ATen/OpMathType.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <algorithm>
#include <cmath>

#include "runtime/kernels/attention/aten_attention.h"
#include "runtime/kernels/attention/cpu_attention.h"
#include "runtime/kernels/cuda_library.h"

namespace koila::attention {
namespace {

using at::Tensor;
using Ints = std::vector<std::int64_t>;

/// One call of a kernel. It makes the query's device current, and holds the other tensors to it.
class Call {
 public:
  Call(const Tensor& query, const Tensor& key, const Tensor& value) : guard_(query.device()) {
    require(query.dim() == 5 && key.dim() == 5 && value.dim() == 5 && query.is_floating_point(),
            "attention takes floating tensors of 5 dimensions");
    all_.query = query;
    const Ints keys{query.size(0), query.size(1), 1, key.size(3), 0};
    check(query, query.sizes().vec(), query.scalar_type());
    all_.key = check(key, with_width(keys, query.size(4)), query.scalar_type());
    all_.value = check(value, with_width(keys, value.size(4)), query.scalar_type());
    require(query.size(4) > 0 && value.size(4) > 0, "attention's heads have no width");
  }

  [[nodiscard]] Ints rows(std::int64_t width) const {
    return with_width(all_.query.sizes().vec(), width);
  }
  [[nodiscard]] Ints scores() const { return rows(all_.key.size(3)); }
  [[nodiscard]] at::ScalarType wide() const { return at::toOpMathType(all_.query.scalar_type()); }
  [[nodiscard]] bool is_empty() const { return all_.query.numel() == 0 || all_.key.numel() == 0; }

  Tensor check(const Tensor& x, const Ints& shape, at::ScalarType type) const {
    require(x.sizes() == at::IntArrayRef(shape) && x.scalar_type() == type &&
                x.device() == all_.query.device() &&
                (x.size(4) <= 1 || x.stride(4) == 1 || x.numel() == 0),
            "attention needs dense rows of ", type, at::IntArrayRef(shape), " on ",
            all_.query.device(), ", and has ", x.scalar_type(), x.sizes());
    return x;
  }

  const Tensors& take(const Tensor& out, const Tensor& statistics, at::TensorList masks,
                      double scale) {
    all_.out = check(out, rows(all_.value.size(4)), all_.query.scalar_type());
    all_.statistics = check(statistics, rows(2), wide());
    all_.scale = scale;
    const auto dense = [&](at::ScalarType type) {
      if (masks.empty() || masks[0].scalar_type() != type) return Tensor();
      const Tensor mask = std::exchange(masks, masks.slice(1))[0];
      require(mask.dim() == 5, "attention's masks have 5 dimensions");
      check(mask.expand(scores()), scores(), type);
      return mask.expand({-1, -1, -1, scores()[3], scores()[4]});
    };
    all_.bias = dense(wide());
    all_.gate = dense(at::kBool);
    for (; !masks.empty(); masks = masks.slice(2)) {
      require(masks.size() >= 2, "attention's limits come in pairs");
      all_.limits.emplace_back(side(masks[0], 4), side(masks[1], 3));
    }
    return all_;
  }

  /// Koila's own kernel computes in float32.
  [[nodiscard]] bool in_tiles() const { return all_.query.is_cpu() && wide() == at::kFloat; }

  [[nodiscard]] int capability() const {
    return all_.query.is_cuda() ? KOILA_CUDA_IMPORT(compute_capability)(all_.query.get_device())
                                : 0;
  }

  /// As float32 with dense rows, for as long as this call lasts.
  const Tensor& widened(const Tensor& x) {
    return copies_.emplace_back(x.scalar_type() == at::kFloat
                                    ? x
                                    : x.to(at::kFloat, false, true, at::MemoryFormat::Contiguous));
  }

  Array shared(const Tensor& x) const { return array_of(x.expand({-1, -1, scores()[2], -1, -1})); }

  Arrays arrays(const Tensor& wide_out) {
    const auto mask = [&](const Tensor& x) {
      return x.defined() ? std::optional(array_of(x.expand(scores()))) : std::nullopt;
    };
    return {array_of(widened(all_.query)),
            shared(widened(all_.key)),
            shared(widened(all_.value)),
            array_of(wide_out),
            array_of(all_.statistics),
            mask(all_.bias),
            mask(all_.gate),
            limits_of(all_.limits),
            static_cast<float>(all_.scale)};
  }

 private:
  static Ints with_width(Ints shape, std::int64_t width) {
    shape.back() = width;
    return shape;
  }

  /// One side of a limit, as [samples, length].
  [[nodiscard]] Tensor side(const Tensor& x, std::size_t dim) const {
    require(x.scalar_type() == at::kLong && x.device() == all_.query.device(),
            "attention's limits are i64, on ", all_.query.device());
    Ints shape{scores()[0], 1, 1, 1, 1};
    shape[dim] = scores()[dim];
    return x.expand(shape).squeeze({1, 2, dim == 3 ? 4 : 3});
  }

  c10::DeviceGuard guard_;
  c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
  Tensors all_;
  std::vector<Tensor> copies_;
};

void require_writable(const Tensor& x) {
  require(x.numel() == 0 || is_writable(array_of(x)), "attention's results overlap themselves");
}

void forward(const Tensor& out, const Tensor& statistics, const Tensor& query, const Tensor& key,
             const Tensor& value, at::TensorList masks, double scale, bool zero_masked) {
  Call call(query, key, value);
  const Tensors& all = call.take(out, statistics, masks, scale);
  require_writable(out);
  require_writable(statistics);
  if (call.is_empty()) {  // a sum over no keys is 0, whatever a softmax of them would be
    out.zero_();
    statistics.zero_();
  } else if (call.in_tiles()) {
    const Tensor wide = call.widened(out);
    forward_in_tiles(call.arrays(wide), zero_masked);
    out.copy_(wide);
  } else {
    forward_in_blocks(all, call.capability());
    if (!zero_masked) out.masked_fill_(partial_of(out, statistics).sum.eq(0), NAN);
  }
}

void backward(at::TensorList results, at::IntArrayRef of, at::IntArrayRef adding,
              const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& out,
              const Tensor& statistics, const Tensor& out_gradient, at::TensorList masks,
              double scale) {
  Call call(query, key, value);
  const Tensors& all = call.take(out, statistics, masks, scale);
  call.check(out_gradient, out.sizes().vec(), out.scalar_type());
  require(of.size() == results.size() && adding.size() == results.size(),
          "each of attention's gradients needs its operand's number");
  const std::array shapes{query.sizes().vec(), key.sizes().vec(), value.sizes().vec(),
                          call.scores()};
  Gradients gradients;
  for (std::size_t i = 0; i < results.size(); ++i) {
    require(of[i] >= 0 && of[i] < 4 && !gradients.at(of[i]).defined(), "attention has no gradient ",
            of[i], ", or only one");
    const bool wide = of[i] == 3 || results[i].scalar_type() == call.wide();
    gradients.at(of[i]) =
        call.check(results[i], shapes.at(of[i]), wide ? call.wide() : query.scalar_type());
    require_writable(results[i]);
    if (adding[i] == 0) results[i].zero_();
  }
  if (call.is_empty()) return;
  if (!call.in_tiles()) return backward_in_blocks(all, out_gradient, gradients, call.capability());

  Gradients wide;
  std::array<std::optional<Array>, 4> arrays;
  for (const std::int64_t i : of)
    arrays.at(i) = call.shared(wide.at(i) = call.widened(gradients.at(i)));
  const Tensor wide_out = call.widened(out);
  const Array given = array_of(call.widened(out_gradient));
  backward_in_tiles(call.arrays(wide_out), given, arrays);
  for (const std::int64_t i : of) gradients.at(i).copy_(wide.at(i));
}

void merge_results(const Tensor& out, const Tensor& statistics, const Tensor& part_out,
                   const Tensor& part_statistics, bool zero_masked) {
  require(out.dim() == 5 && out.sizes() == part_out.sizes() && statistics.dim() == 5 &&
              statistics.size(4) == 2 && statistics.sizes() == part_statistics.sizes(),
          "the results of attention that are merged differ in shape");
  const Partial total = partial_of(out, statistics);
  merge(total, partial_of(part_out, part_statistics));
  if (zero_masked) out.masked_fill_(total.sum.eq(0), 0);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(koila, library) {
  const auto define = [&](const char* schema, auto function) {
    library.def(schema, torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, function));
  };
  define(
      "attention(Tensor(a!) out, Tensor(b!) statistics, Tensor query, Tensor key, Tensor value, "
      "Tensor[] masks, float scale, bool zero_masked) -> ()",
      forward);
  define(
      "attention_grad(Tensor(a!)[] gradients, int[] of, int[] adding, Tensor query, Tensor key, "
      "Tensor value, Tensor out, Tensor statistics, Tensor out_gradient, Tensor[] masks, "
      "float scale) -> ()",
      backward);
  define(
      "merge_attention(Tensor(a!) out, Tensor(b!) statistics, Tensor part_out, "
      "Tensor part_statistics, bool zero_masked) -> ()",
      merge_results);
}

}  // namespace koila::attention
