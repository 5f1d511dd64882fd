#include "runtime/plan/spill.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "runtime/plan/pointwise.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

/// a * b + c
std::int64_t multiply_add(std::int64_t a, std::int64_t b, std::int64_t c = 0) {
  std::int64_t result = 0;
  if (a < 0 || b < 0 || __builtin_mul_overflow(a, b, &result) ||
      __builtin_add_overflow(result, c, &result)) {
    fail("these sizes make a view negative or impossibly large");
  }
  return result;
}

bool follows_outermost_chunk(const View& view) {
  const auto follows = [](const Size& size) {
    const std::set<Symbol> symbols = size.symbols();
    return symbols.contains(start_symbol(0)) || symbols.contains(length_symbol(0));
  };
  return follows(view.offset) || std::ranges::any_of(view.shape, follows);
}

void find_shared(const Program& program, const Schedule& schedule, const Block& block,
                 const Lifetimes& lifetimes, std::set<BufferId>& shared) {
  for (std::size_t i = 0; i < block.size(); ++i) {
    if (const auto* inner = std::get_if<Sweep>(&block[i])) {
      find_shared(program, schedule, inner->body, lifetimes.steps[i].body, shared);
    } else if (const auto* call = std::get_if<Call>(&block[i])) {
      for (const View* view : spilled_views(program, schedule, *call, Streaming::none)) {
        if (!follows_outermost_chunk(*view)) shared.insert(view->buffer);
      }
    }
    for (const BufferId own : lifetimes.steps[i].release) shared.erase(own);
  }
}

}  // namespace

std::string spill_folder(const Plan& plan) { return plan.spill == kSpillToHost ? "" : plan.spill; }

bool is_spilled(const Buffer& buffer, Streaming streaming) {
  if (!buffer.spilled) return false;
  if (buffer.role == Role::input) return streaming != Streaming::none;
  return buffer.role != Role::output || streaming == Streaming::inputs_and_outputs;
}

std::int64_t StridedBytes::start_of(std::int64_t number) const {
  std::int64_t place = start;
  for (const Loop& loop : loops) {
    place += number % loop.count * loop.stride;
    number /= loop.count;
  }
  return place;
}

StridedBytes strided_bytes_of(const View& view, DType dtype, const Bindings& sizes) {
  const std::vector<std::int64_t> shape = evaluate(view.shape, sizes);
  StridedBytes strided{.staged_strides = evaluate(view.strides, sizes)};
  if (std::ranges::count(shape, 0) > 0) return strided;
  std::vector<std::size_t> order(shape.size());
  std::iota(order.rbegin(), order.rend(), 0);
  std::ranges::stable_sort(order, {}, [&](std::size_t d) { return strided.staged_strides[d]; });

  const std::int64_t element = element_bytes(dtype);
  strided.start = multiply_add(view.offset.evaluate(sizes), element);
  strided.end = multiply_add(1, element, strided.start);
  strided.run = strided.bytes = element;
  for (const std::size_t d : order) {
    const std::int64_t stride = multiply_add(strided.staged_strides[d], element);
    strided.end = multiply_add(shape[d] - 1, stride, strided.end);
    if (stride == 0) continue;
    if (strided.loops.empty() && stride <= strided.run) {
      strided.run = strided.bytes = multiply_add(shape[d] - 1, stride, strided.run);
      continue;
    }
    strided.staged_strides[d] = strided.bytes / element;
    strided.bytes = multiply_add(strided.bytes, shape[d]);
    if (shape[d] == 1) continue;
    StridedBytes::Loop* inner = strided.loops.empty() ? nullptr : &strided.loops.back();
    if (inner != nullptr && multiply_add(inner->count, inner->stride) == stride) {
      inner->count *= shape[d];
    } else {
      strided.loops.push_back({shape[d], stride});
    }
  }
  return strided;
}

std::vector<const View*> spilled_views(const Program& program, const Schedule& schedule,
                                       const Call& call, Streaming streaming) {
  std::vector<const View*> views;
  for (const View* view : views_of(call)) {
    if (is_spilled(buffer_of(program, schedule, view->buffer), streaming) &&
        std::ranges::none_of(views, [&](const View* other) { return *other == *view; })) {
      views.push_back(view);
    }
  }
  return views;
}

std::optional<BufferId> cleared_gradient(const Program& program, const Schedule& schedule,
                                         const Call& call) {
  const auto* outputs = call.op == "koila::map" && !call.arguments.empty()
                            ? std::get_if<std::vector<View>>(call.arguments.data())
                            : nullptr;
  if (outputs == nullptr || outputs->size() != 1) return std::nullopt;
  const View& view = outputs->front();
  const Buffer& buffer = buffer_of(program, schedule, view.buffer);
  if (buffer.role != Role::gradient || !buffer.spilled || view.shape != buffer.shape)
    return std::nullopt;
  const std::vector<Argument> fill{*outputs,
                                   std::vector<View>(),
                                   view.shape,
                                   buffer.dtype,
                                   Shape(),
                                   std::vector<Scalar>{0.0},
                                   Shape{0, static_cast<std::int64_t>(Sink::assign)}};
  return call.arguments == fill ? std::optional(view.buffer) : std::nullopt;
}

std::vector<BufferId> shared_by_chunks(const Program& program, const Schedule& schedule,
                                       const Sweep& sweep, const Lifetimes& body) {
  std::set<BufferId> shared;
  find_shared(program, schedule, sweep.body, body, shared);
  return {shared.begin(), shared.end()};
}

}  // namespace koila
