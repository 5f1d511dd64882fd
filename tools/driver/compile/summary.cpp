#include "tools/driver/compile/summary.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <iomanip>
#include <map>

#include "runtime/cost/measured_rates.h"
#include "runtime/cost/placement.h"
#include "runtime/cost/simulate.h"
#include "runtime/plan/ranks.h"
#include "runtime/support/bytes_text.h"
#include "runtime/support/fail.h"
#include "runtime/support/printable.h"

namespace koila {
namespace {

std::string counted(std::int64_t count, std::string_view noun) {
  return concat(count, ' ', noun, count == 1 ? "" : "s");
}

std::string describe_chunks(const Setting& setting, const Choice& choice) {
  const Schedule& schedule = setting.program.schedules[choice.schedule];
  std::vector<const Sweep*> outermost;
  for (const Step& step : schedule.body) {
    if (const auto* sweep = std::get_if<Sweep>(&step)) outermost.push_back(sweep);
  }
  if (outermost.empty()) return "none: the step runs whole";

  const auto count = [&](const Sweep* sweep) {
    return chunk_count(sweep->extent.evaluate(setting.sizes), choice.chunks[sweep->id]);
  };
  const Sweep* finest = *std::ranges::max_element(outermost, {}, count);
  std::string text = concat(counted(count(finest), "chunk"), " of up to ",
                            choice.chunks[finest->id], " along ", finest->index);
  if (outermost.size() > 1) text += concat(", in the finest of ", outermost.size(), " sweeps");
  if (const auto nested = schedule.sweep_count - std::ssize(outermost); nested > 0) {
    text += concat(", with ", counted(nested, "sweep"), " inside");
  }
  return text;
}

std::string describe_training(const Setting& setting) {
  std::vector<std::string> names;
  std::int64_t tensors = 0;
  std::int64_t parameters = 0;
  std::int64_t elements = 0;
  std::string inputs;
  for (const Buffer& buffer : setting.program.buffers) {
    if (buffer.role == Role::parameter) ++parameters;
    if (buffer.role == Role::input_gradient)
      inputs += ", and the gradient of the input " + buffer.name;
    if (buffer.role != Role::gradient) continue;
    if (++tensors <= 3) names.push_back(buffer.name);
    elements += product(buffer.shape).evaluate(setting.sizes);
  }
  if (tensors == 0) return inputs.empty() ? "nothing: forward only" : "no parameter" + inputs;
  std::string text = concat(tensors, " of ", counted(parameters, "parameter"), " (",
                            counted(elements, "element"), "): ");
  for (const std::string& name : names) text += (&name == names.data() ? "" : ", ") + name;
  return text + (tensors > std::ssize(names) ? ", ..." : "") + inputs;
}

std::int64_t bytes_with(const Setting& setting, Role role) {
  std::int64_t total = 0;
  for (const Buffer& buffer : setting.program.buffers) {
    if (buffer.role == role) total += bytes_of(buffer).evaluate(setting.sizes);
  }
  return total;
}

std::string describe_spilled(const Setting& setting, const Choice& choice) {
  const bool trained = std::ranges::any_of(setting.program.buffers, [](const Buffer& buffer) {
    return buffer.spilled && buffer.role == Role::gradient;
  });
  std::map<std::string_view, std::int64_t> totals;
  for (const Buffer& buffer : setting.program.buffers) {
    if (!is_spilled(buffer, choice.streaming)) continue;
    const char* kind = buffer.role == Role::input ? "inputs" : "outputs";
    if (is_weight(buffer.role)) kind = trained ? "weights" : "frozen weights";
    if (buffer.role == Role::gradient) kind = "gradients";
    totals[kind] += bytes_of(buffer).evaluate(setting.sizes);
  }
  std::string text;
  for (const auto& [kind, bytes] : totals)
    text += concat(text.empty() ? "" : ", ", format_bytes(bytes), " of ", kind);
  const auto& temporaries = setting.program.schedules[choice.schedule].temporaries;
  if (const auto values = std::ranges::count(temporaries, true, &Buffer::spilled); values > 0)
    text += concat(text.empty() ? "" : ", ", counted(values, "kept value"));
  return text;
}

/// A sweep holds all its gradients from the start, so it can take more than a step with no sweep
/// does. It is then compared with itself, in one chunk.
std::int64_t bytes_without_chunking(const Setting& setting, Choice choice) {
  if (choice.peak_bytes <= setting.plan.unchunked_peak_bytes)
    return setting.plan.unchunked_peak_bytes;
  std::ranges::fill(choice.chunks, INT64_MAX);
  const Trace whole = trace(setting, choice);
  return whole.events.empty() ? choice.peak_bytes : whole.events[whole.peak].live_bytes;
}

std::string describe_time(const Setting& setting, const Choice& choice) {
  const CostModel rates = known_rates(setting.machine);
  const double seconds = trace(setting, choice, rates).seconds;
  const double shown = seconds < 1 ? seconds * 1e3 : seconds;
  return concat("about ", std::fixed, std::setprecision(shown < 10 ? 1 : 0), shown,
                seconds < 1 ? " ms" : " s", " a step, at ",
                rates.measured ? "this machine's measured" : "typical", " rates");
}

std::string describe_traffic(const Setting& setting, const Choice& choice) {
  const Trace traced = trace(setting, choice);
  const auto text = [](double bytes) { return format_bytes(std::llround(bytes)); };
  return concat(text(traced.moved_weight_bytes), " of weights and gradients and ",
                text(traced.moved_other_bytes), " of other values a step; up to ",
                format_bytes(traced.outside_bytes), " lies outside");
}

void print_plan(std::ostream& out, const Plan& plan, const Budget& budget,
                const std::filesystem::path& written) {
  const auto number = stage_of(plan);
  const Setting setting{plan, plan.main, hints_of(plan), this_machine(plan.device != "cpu")};
  const Choice choice = choose(setting, plan.budget_bytes);
  const std::int64_t peak = std::max(choice.peak_bytes, peak_of_parts(setting, plan.budget_bytes));
  const std::int64_t floor = floor_bytes(setting);
  const auto line = [&](std::string_view label, const std::string& text) {
    out << "  " << std::left << std::setw(10) << label << printable(text) << '\n';
  };

  out << printable(concat(plan.model, " -> ", written.string(), " (", plan.device, ")")) << '\n';
  if (number) line("stage", concat(number->stage, " of ", number->stages, ", counted from 0"));
  line("budget", concat(format_bytes(plan.budget_bytes), ", ", budget.origin));
  if (const std::int64_t state = optimizer_bytes(setting); state > 0) {
    line("", concat(format_bytes(state), " of it is for the optimiser's state"));
  }
  std::string sizes;
  for (const auto& [name, hint] : plan.hints) {
    if (!is_rank_hint(name)) sizes += concat(sizes.empty() ? "" : ", ", name, '=', hint);
  }
  if (!sizes.empty()) line("sizes", sizes);
  for (const Share& share : shares_of(plan)) {
    line("share", concat(Size(share.length).evaluate(setting.sizes), " of ", share.whole.name(),
                         " for each of ", counted(plan.hints.at(ranks_symbol().name()), "rank")));
  }
  line("peak", concat(format_bytes(peak), " with chunking, ",
                      format_bytes(bytes_without_chunking(setting, choice)),
                      " without; the floor is ", format_bytes(floor)));
  if (!plan.main.parts.empty())
    line("first", counted(std::ssize(plan.main.parts), "part") + ", for what depends on the data");
  line("chunks",
       number ? "the stages agree on them for each batch" : describe_chunks(setting, choice));
  if (!number && plan.main.parts.empty()) line("time", describe_time(setting, choice));
  if (const std::string spilled = describe_spilled(setting, choice); !spilled.empty()) {
    line("spills", spilled);
    line("moves", describe_traffic(setting, choice));
  }
  line("trains", describe_training(setting));
  if (const std::int64_t given_back = bytes_with(setting, Role::output_gradient); given_back > 0) {
    line("loss", "the caller's, through the forward and backward entries");
    if (4 * given_back > floor) {
      line("note",
           "outputs and their gradients are most of the floor. With --loss or --loss-model they "
           "are never held whole");
    }
  }
  if (number && number->stage > 0) return;
  for (const std::string& note : plan.notes) line("note", note);
}

}  // namespace

void print_summary(std::ostream& out, const Compilation& compilation,
                   const std::filesystem::path& written) {
  print_plan(out, compilation.plan, compilation.budget, written);
  std::int64_t stage = 0;
  for (const Compiled& later : compilation.later_stages) {
    print_plan(out, later.plan, compilation.budget, stage_path(written, ++stage));
  }
}

}  // namespace koila
