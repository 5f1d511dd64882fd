#include "runtime/plan/plan.h"

#include <array>

namespace koila {

static_assert(kMaxSweepDepth == 4);

Symbol start_symbol(int depth) {
  static const std::array symbols{Symbol("$start0"), Symbol("$start1"), Symbol("$start2"),
                                  Symbol("$start3")};
  return symbols.at(static_cast<std::size_t>(depth));
}

Symbol length_symbol(int depth) {
  static const std::array symbols{Symbol("$chunk0"), Symbol("$chunk1"), Symbol("$chunk2"),
                                  Symbol("$chunk3")};
  return symbols.at(static_cast<std::size_t>(depth));
}

const Buffer& buffer_of(const Program& program, const Schedule& schedule, BufferId id) {
  const auto position = static_cast<std::size_t>(id);
  return position < program.buffers.size()
             ? program.buffers[position]
             : schedule.temporaries.at(position - program.buffers.size());
}

Size bytes_of(const Buffer& buffer) { return product(buffer.shape) * element_bytes(buffer.dtype); }

bool is_weight(Role role) {
  return role == Role::parameter || role == Role::state || role == Role::constant;
}

bool is_transfer(const Step& step) {
  const auto* call = std::get_if<Call>(&step);
  return call != nullptr && call->op == "koila::transfer";
}

std::vector<const View*> views_of(const Call& call) {
  std::vector<const View*> views;
  views.reserve(2 * call.arguments.size());
  for (const Argument& argument : call.arguments) {
    if (const auto* view = std::get_if<View>(&argument)) views.push_back(view);
    if (const auto* list = std::get_if<std::vector<View>>(&argument)) {
      for (const View& view : *list) views.push_back(&view);
    }
  }
  for (const View& view : call.results) views.push_back(&view);
  return views;
}

}  // namespace koila
