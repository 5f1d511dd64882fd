// Products of 16-bit matrices. oneDNN has fast forms for few batch strides, so it gets one matrix
// at a time.

#include <omp.h>

#include "runtime/kernels/cpu/forms.h"
#include "runtime/kernels/cpu/host.h"
#include "runtime/kernels/cpu/onednn/primitives.h"

namespace koila::cpu {
namespace {

/// oneDNN cuts up the work for the number of threads that it finds when a primitive is made.
class ThreadLimit {
 public:
  explicit ThreadLimit(int threads) { omp_set_num_threads(threads); }
  ThreadLimit(const ThreadLimit&) = delete;
  ThreadLimit& operator=(const ThreadLimit&) = delete;
  ~ThreadLimit() { omp_set_num_threads(before_); }

 private:
  int before_ = omp_get_max_threads();
};

dnnl::memory::desc describe(const Matrix& matrix, std::int64_t rows, std::int64_t columns) {
  using Strides = dnnl::memory::dims;
  return {{rows, columns},
          onednn::data_type(matrix.dtype),
          matrix.transposed ? Strides{1, matrix.leading} : Strides{matrix.leading, 1}};
}

onednn::Recipe make_recipe(const Product& product, int shares) {
  const std::int64_t allowed =
      allowance(onednn_matmul_scratch({product.batch.count, product.m, product.n}, product.k));
  const ThreadLimit limit(shares > 1 ? 1 : thread_count());
  const dnnl::memory::desc bias =
      product.bias ? describe({.dtype = product.bias->dtype, .leading = product.n}, 1, product.n)
                   : dnnl::memory::desc();
  const dnnl::matmul::primitive_desc description(
      onednn::engine(), describe(product.a, product.m, product.k),
      describe(product.b, product.k, product.n), bias, describe(product.out, product.m, product.n),
      onednn::attributes(product.accumulate), /*allow_empty=*/true);
  if (!onednn::is_fast(description) ||
      shares * onednn::rounded_bytes(description.scratchpad_desc()) > allowed) {
    return {};
  }
  if (product.bias) {
    return {onednn::prepare(description,
                            {DNNL_ARG_DST, DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_BIAS})};
  }
  return {onednn::prepare(description, {DNNL_ARG_DST, DNNL_ARG_SRC, DNNL_ARG_WEIGHTS})};
}

}  // namespace

bool onednn_multiply(const Product& product) {
  if (element_bytes(product.a.dtype) != 2) {
    return false;
  }
  std::vector<std::int64_t> key{-1,
                                product.batch.count,
                                product.m,
                                product.n,
                                product.k,
                                product.bias ? static_cast<int>(product.bias->dtype) : -1,
                                product.accumulate ? 1 : 0};
  for (const Matrix& matrix : {product.out, product.a, product.b}) {
    key.insert(key.end(),
               {static_cast<int>(matrix.dtype), matrix.transposed ? 1 : 0, matrix.leading});
  }
  const int shares = batch_shares(product);
  const auto recipe = onednn::cached(std::move(key), [&] { return make_recipe(product, shares); });
  if (recipe->empty()) {
    return false;
  }
  const onednn::Prepared& prepared = recipe->front();
  const Scratch scratch = allocate(shares * prepared.scratch_bytes);
  share_out(product.batch.count, shares, [&](int share, std::int64_t begin, std::int64_t end) {
    onednn::Execution execution(prepared,
                                advance(scratch.get(), DType::u8, share * prepared.scratch_bytes));
    for (std::int64_t item = begin; item < end; ++item) {
      const auto offsets = offsets_at(product.batch, item);
      execution.run({advance(product.out.data, product.out.dtype, offsets[0]),
                     advance(product.a.data, product.a.dtype, offsets[1]),
                     advance(product.b.data, product.b.dtype, offsets[2]),
                     product.bias ? product.bias->data : nullptr});
    }
  });
  return true;
}

}  // namespace koila::cpu
