#include "runtime/plan/lifetimes.h"

#include <algorithm>

#include "runtime/plan/role.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

/// A call's place: its step in each block, from the outermost.
using Path = std::vector<std::size_t>;

struct Span {
  Path first;
  Path last;
  bool returned = false;  // by its first call
};

void find_spans(const Block& block, Path& path, std::vector<Span>& spans, Lifetimes& lifetimes) {
  lifetimes.steps.resize(block.size());
  for (std::size_t i = 0; i < block.size(); ++i) {
    path.push_back(i);
    if (const auto* sweep = std::get_if<Sweep>(&block[i])) {
      find_spans(sweep->body, path, spans, lifetimes.steps[i].body);
    } else if (const auto* call = std::get_if<Call>(&block[i])) {
      for (const View& result : call->results) {
        Span& span = spans.at(static_cast<std::size_t>(result.buffer));
        if (!span.first.empty() || span.returned)
          fail(call->op, " returns a buffer that is in use");
        span.returned = true;
      }
      for (const View* view : views_of(*call)) {
        Span& span = spans.at(static_cast<std::size_t>(view->buffer));
        if (span.first.empty()) span.first = path;
        span.last = path;
      }
    }
    path.pop_back();
  }
}

}  // namespace

Lifetimes lifetimes_of(const Program& program, const Schedule& schedule) {
  Lifetimes outermost;
  std::vector<Span> spans(program.buffers.size() + schedule.temporaries.size());
  Path path;
  find_spans(schedule.body, path, spans, outermost);

  for (std::size_t i = 0; i < spans.size(); ++i) {
    const Span& span = spans[i];
    const auto id = static_cast<BufferId>(i);
    const Buffer& buffer = buffer_of(program, schedule, id);
    if (buffer.role != Role::temporary) {
      if (span.returned) fail("a call returns '", buffer.name, "', which is not a temporary");
      if (!is_result(buffer.role)) continue;
      if (span.first.empty()) fail("nothing writes the result '", buffer.name, "'");
      outermost.steps[span.first[0]].allocate.push_back(id);
      continue;
    }
    if (span.first.empty()) continue;

    Lifetimes* block = &outermost;
    std::size_t depth = 0;
    while (depth + 1 < span.first.size() && span.first[depth] == span.last[depth]) {
      block = &block->steps[span.first[depth++]].body;
    }
    if (span.returned && depth + 1 != span.first.size()) {
      fail("'", buffer.name, "' is returned inside a sweep and used outside it");
    }
    if (!span.returned) block->steps[span.first[depth]].allocate.push_back(id);
    block->steps[span.last[depth]].release.push_back(id);
  }
  return outermost;
}

}  // namespace koila
