#include "runtime/plan/verify_plan.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "runtime/plan/lifetimes.h"
#include "runtime/plan/machine.h"
#include "runtime/plan/parts.h"
#include "runtime/plan/ranks.h"
#include "runtime/plan/role.h"
#include "runtime/plan/spill.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

constexpr std::size_t kMaxRank = 32;

class ProgramVerifier {
 public:
  ProgramVerifier(const Plan& plan, const Program& program)
      : plan_(plan), program_(program), can_spill_(!plan.spill.empty()) {
    known_ = {threads_symbol(), portable_symbol(), cuda_symbol()};
    for (const auto& [name, hint] : plan.hints) {
      if (hint < 0 || (name.starts_with('$') && !is_rank_hint(name) && !is_data_size(name)))
        fail("the hint for '", name, "' is not allowed");
      known_.insert(Symbol(name));
    }
  }

  void run() {
    std::set<std::pair<Role, std::string>> names;
    for (const Buffer& buffer : program_.buffers) {
      if (buffer.role == Role::temporary) fail("'", buffer.name, "' is a temporary out of place");
      const bool streaming = buffer.role == Role::input || buffer.role == Role::output;
      const bool placed = buffer.role == Role::parameter || buffer.role == Role::constant ||
                          buffer.role == Role::gradient;
      if (buffer.spilled && !streaming && !(placed && can_spill_))
        fail("'", buffer.name, "' cannot be spilled");
      if (!names.emplace(buffer.role, buffer.name).second) fail("'", buffer.name, "' comes twice");
      check(buffer.shape);
      for (const Size& size : buffer.shape) {
        if (is_weight(buffer.role) && size.constant().value_or(-1) < 0) {
          fail("the weight '", buffer.name, "' has the shape ", buffer.shape);
        }
      }
    }
    for (const Guard& guard : program_.guards) check({guard.left, guard.right});
    if (program_.schedules.empty()) fail("a program has no schedule");
    for (const Schedule& schedule : program_.schedules) check(schedule);
    for (const ProgramPart& part : program_.parts) check(part);
  }

 private:
  void check(const ProgramPart& part) const {
    if (!part.program.parts.empty()) fail("a part has parts");
    if (stage_of(plan_) || !shares_of(plan_).empty()) fail("a plan for several ranks has parts");
    if (std::max(part.next, part.otherwise.value_or(0)) > program_.parts.size())
      fail("a part goes on to one that does not exist");
    std::map<std::string_view, const Buffer*> weights;
    for (const Buffer& buffer : program_.buffers) {
      if (is_weight(buffer.role)) weights[buffer.name] = &buffer;
    }
    for (const Buffer& buffer : part.program.buffers) {
      const auto found = weights.find(buffer.name);
      const bool is_shared = found != weights.end() && found->second->spilled == buffer.spilled;
      const bool is_number = buffer.name == kCondition || is_data_size(buffer.name);
      const bool suits =
          buffer.role == Role::output
              ? !buffer.spilled &&
                    (!is_number || (buffer.shape.empty() && buffer.dtype == DType::i64))
              : is_given(buffer.role) && (is_shared || !is_weight(buffer.role));
      if (!suits) fail("a part cannot have the buffer '", buffer.name, "'");
    }
    ProgramVerifier(plan_, part.program).run();
  }

  void check(const Shape& shape) const {
    for (const Size& size : shape) {
      for (const Symbol& symbol : size.symbols()) {
        if (!known_.contains(symbol)) fail("the size '", symbol.name(), "' has no value");
      }
    }
  }

  void check(const Schedule& schedule) {
    for (const Buffer& buffer : schedule.temporaries) {
      if (buffer.role != Role::temporary || buffer.shape.size() != 1) {
        fail("'", buffer.name, "' is not a flat temporary");
      }
    }
    if (!can_spill_ && std::ranges::any_of(schedule.temporaries, &Buffer::spilled)) {
      fail("it spills, and does not say where to");
    }
    sweeps_.clear();
    paused_ = false;
    check(schedule, schedule.body, 0);
    if (std::ssize(sweeps_) != schedule.sweep_count) fail("a schedule miscounts its sweeps");
    lifetimes_of(program_, schedule);
  }

  void check(const Schedule& schedule, const Block& block, int depth) {
    for (const Step& step : block) {
      if (const auto* call = std::get_if<Call>(&step)) {
        check(schedule, *call);
      } else if (const auto* sweep = std::get_if<Sweep>(&step)) {
        if (depth >= kMaxSweepDepth) fail("sweeps nest more than ", kMaxSweepDepth, " deep");
        if (sweep->id < 0 || sweep->id >= schedule.sweep_count ||
            !sweeps_.insert(sweep->id).second) {
          fail("a sweep has the id ", sweep->id);
        }
        check({sweep->extent});
        known_.insert({start_symbol(depth), length_symbol(depth)});
        check(schedule, sweep->body, depth + 1);
        known_.erase(start_symbol(depth));
        known_.erase(length_symbol(depth));
      } else if (depth > 0 || std::exchange(paused_, true)) {
        fail("a pause is out of place");
      }
    }
  }

  void check(const Schedule& schedule, const Call& call) const {
    check({call.scratch_bytes, call.flops});
    for (const View* view : views_of(call)) {
      const auto id = static_cast<std::size_t>(view->buffer);
      if (id >= program_.buffers.size() + schedule.temporaries.size()) {
        fail(call.op, " names the buffer ", id, ", which does not exist");
      }
      if (view->shape.size() != view->strides.size() || view->shape.size() > kMaxRank) {
        fail(call.op, " has a view of shape ", view->shape, " and strides ", view->strides);
      }
      if (!paused_ && buffer_of(program_, schedule, view->buffer).role == Role::output_gradient) {
        fail(call.op, " reads an output gradient before the pause");
      }
    }
    for (const View& result : call.results) {
      if (buffer_of(program_, schedule, result.buffer).spilled)
        fail(call.op, " returns a buffer that is spilled");
    }
  }

  const Plan& plan_;
  const Program& program_;
  bool can_spill_;
  std::set<Symbol> known_;
  std::set<int> sweeps_;
  bool paused_ = false;
};

}  // namespace

void verify(const Plan& plan) {
  if (plan.max_chunk.value_or(1) < 1) fail("max_chunk is less than 1");
  if (plan.spill == kSpillToHost && plan.device == "cpu")
    fail("it spills to the host from the CPU");
  ProgramVerifier(plan, plan.main).run();
  if (plan.eval) ProgramVerifier(plan, *plan.eval).run();
}

}  // namespace koila
