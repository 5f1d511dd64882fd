// ONNX's operators on signals, whose last dimension holds real and imaginary parts.

#include <algorithm>
#include <cmath>

#include "compiler/import/compose/formulas.h"
#include "compiler/import/compose/fourier.h"
#include "compiler/import/compose/indexing.h"
#include "compiler/import/onnx/call.h"

namespace koila {
namespace {

Complex complex_parts(Expr x) {
  const std::int64_t count = fixed(*x.builder, x.size(-1));
  if (count != 1 && count != 2) fail("the last axis of ", x.type(), " must have 1 or 2 parts");
  return {select(x, -1, 0), count == 2 ? std::optional(select(x, -1, 1)) : std::nullopt};
}

Size bin_count(const Size& length, bool one_sided) {
  return one_sided ? floor_div(length, 2) + 1 : length;
}

/// The real signal that has these frequencies, [..., bins, parts], and their mirror images.
Expr real_signal(Expr half, const Size& length) {
  const Expr x = crop_or_pad(crop_or_pad(half, -2, bin_count(length, true)), -2, length);
  const Expr twice = positions(x, -2) * 2.0;
  const Expr is_alone =
      eq(pointwise("remainder", {twice, scalar_like(twice, length)}), scalar_like(twice, 0));
  return unsqueeze(inverse_fourier(complex_parts(where(is_alone, x, x * 2.0))).real, -1);
}

Results discrete_fourier(OnnxCall& c) {
  const std::int64_t axis = c.has(2) ? fixed(c.context, c.context.size(c.input(2)))
                                     : c.integer("axis", c.opset < 20 ? 1 : -2);
  const int dim = wrap_dim(axis, c.input().rank());
  if (dim == c.input().rank() - 1) fail("its last axis holds parts, and cannot be transformed");
  const Expr x = move_dim(c.input(), dim, -2);
  const bool inverse = c.flag("inverse");
  const bool one_sided = c.flag("onesided");
  const Size length = c.has(1)               ? c.context.size(c.input(1))
                      : inverse && one_sided ? 2 * (x.size(-2) - 1)
                                             : x.size(-2);
  if (inverse && one_sided) return move_dim(real_signal(x, length), -2, dim);
  const Complex signal = complex_parts(crop_or_pad(x, -2, length));
  const Complex y =
      inverse ? inverse_fourier(signal) : fourier(signal, bin_count(length, one_sided));
  return move_dim(stack({y.real, *y.imaginary}, -1), -2, dim);
}

Results spectrogram(OnnxCall& c) {
  // PyTorch's exporters leave out the axis of parts.
  const Expr x = c.input().rank() == 2 ? unsqueeze(c.input(), 2) : c.input();
  if (x.rank() != 3) fail("it takes [batch, samples, parts], not ", x.type());
  if (c.has(2)) c.context.freeze(c.input(2));
  const Size length = c.has(3) || !c.has(2) ? c.context.size(c.input(3)) : c.input(2).size(0);
  const Expr window =
      c.has(2) ? reshape(c.input(2), {length}) : full(c.context, {length}, x.dtype(), 1);
  return short_time_fourier(complex_parts(x), window, fixed(c.context, c.context.size(c.input(1))),
                            bin_count(length, c.flag("onesided", true)));
}

/// Triangles between corners that are whole bins.
Results mel_weights(OnnxCall& c) {
  const auto number = [&](std::size_t i) { return c.context.number(c.input(i)); };
  const auto mel = [&](std::size_t i) { return std::log1p(number(i) / 700); };
  const Size bands = c.context.size(c.input(0));
  const Expr steps = cast(arange(c.context, bands + 2), DType::f64) / (number(0) + 2);
  const Expr hertz = pointwise("expm1", {steps * (mel(4) - mel(3)) + mel(3)}) * 700.0;
  const Expr corners = pointwise("floor", {hertz * (number(1) + 1) / number(2)});
  const Expr left = narrow(corners, 0, 0, bands);
  const Expr top = narrow(corners, 0, 1, bands);
  const Expr right = narrow(corners, 0, 2, bands);
  const Size bins = bin_count(c.context.size(c.input(1)), true);
  const Expr bin = unsqueeze(cast(arange(c.context, bins), DType::f64), 1);
  const Expr slope =
      where(lt(bin, top), (bin - left) / (top - left), (right - bin) / (right - top));
  return cast(where(eq(bin, top), scalar_like(bin, 1), pointwise("relu", {slope})),
              onnx_dtype(c.integer("output_datatype", onnx_code(DType::f32))));
}

}  // namespace

void add_onnx_signals(OnnxTable& t) {
  t.insert({{"DFT", discrete_fourier}, {"STFT", spectrogram}, {"MelWeightMatrix", mel_weights}});
}

}  // namespace koila
