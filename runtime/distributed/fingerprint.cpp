#include "runtime/distributed/fingerprint.h"

#include <algorithm>
#include <sstream>

#include "runtime/execute/binding.h"
#include "runtime/execute/tensor_file.h"
#include "runtime/plan/provenance.h"
#include "runtime/plan/ranks.h"
#include "runtime/support/digest.h"
#include "runtime/support/fail.h"
#include "runtime/support/printable.h"

namespace koila {
namespace {

std::string short_digest(const std::string& bytes) {
  return concat(std::hex, digest(bytes) & UINT32_MAX);
}

std::string meetings_of(const Program& program) {
  std::string text;
  for (const Step& step : program.schedules.front().body) {
    const auto* call = std::get_if<Call>(&step);
    if (call != nullptr && call->op.starts_with("koila::all_")) text += call->op + call->source;
  }
  for (const Buffer& buffer : program.buffers) text += concat(buffer.name, buffer.shape);
  return text;
}

[[noreturn]] void explain(Group& group, const std::string& own) {
  const std::vector<std::string> texts = group.gather("say what differs", own);
  const auto other = std::ranges::find_if(texts, [&](const auto& t) { return t != texts[0]; });
  std::istringstream first(texts[0]);
  std::istringstream second(other == texts.end() ? "" : *other);
  std::string a;
  std::string b;
  while (std::getline(first, a) && std::getline(second, b) && a == b) {
  }
  fail("the ranks must agree, but rank 0 has ", a, ", and rank ", other - texts.begin(), " has ",
       b);
}

}  // namespace

std::string plan_fingerprint(const Plan& plan) {
  const auto number = stage_of(plan);
  std::string text = number ? concat(number->cut) : meetings_of(plan.main);
  for (const auto& [key, value] : plan.objective) {
    if (key != kModelFiles) text += key + value;
  }
  return concat("the plan ", short_digest(text));
}

std::string digest_of(const NamedTensors& tensors) {
  std::string digests;
  for (const auto& [name, tensor] : tensors) digests += checksum_of(tensor);
  return concat(std::hex, digest(digests));
}

Fingerprint input_fingerprint(const Program& program, const NamedTensors& inputs) {
  Fingerprint fingerprint;
  for (const Buffer& buffer : program.buffers) {
    if (buffer.role != Role::input) continue;
    const at::Tensor& input = inputs.at(buffer.name);
    Shape shape(input.sizes().begin(), input.sizes().end());
    const auto shared = shared_axis(buffer);
    if (shared) shape[shared->axis] = shared->share.whole;
    fingerprint.push_back(concat("the input '", printable(buffer.name), "' of shape ", shape));
    if (shared) continue;
    fingerprint.push_back(concat("the digest ", checksum_of(input), " of the input '",
                                 printable(buffer.name), "', which every rank takes whole"));
  }
  return fingerprint;
}

std::vector<std::int64_t> own_shares(const Plan& plan, const Program& program,
                                     const NamedShapes& shapes) {
  check_inputs_present(program, shapes);
  Bindings lengths;
  for (const Buffer& buffer : program.buffers) {
    const auto shared = buffer.role == Role::input ? shared_axis(buffer) : std::nullopt;
    if (shared && !lengths.find(shared->share.length)) {
      lengths.set(shared->share.length, shapes.at(buffer.name)[shared->axis]);
    }
  }
  std::vector<std::int64_t> own;
  // The program of one mode may not take all the batches of the other.
  for (const Share& share : shares_of(plan)) own.push_back(lengths.find(share.length).value_or(1));
  return own;
}

Bindings bind_shares(const Plan& plan, const std::vector<std::vector<std::int64_t>>& shares,
                     int rank) {
  Bindings sizes;
  sizes.set(rank_symbol(), rank);
  sizes.set(ranks_symbol(), std::ssize(shares));
  const std::vector<Share> batches = shares_of(plan);
  for (std::size_t i = 0; i < batches.size(); ++i) {
    std::int64_t total = 0;
    for (int other = 0; other < std::ssize(shares); ++other) {
      if (other == rank) sizes.set(batches[i].first, total);
      total += shares[other].at(i);
    }
    if (total == 0) fail("no rank has a sample: ", batches[i].whole.name(), " must be at least 1");
    sizes.set(batches[i].length, shares[rank][i]);
    sizes.set(batches[i].whole, total);
  }
  return sizes;
}

std::vector<std::vector<std::int64_t>> compare_fingerprints(Group& group,
                                                            const Fingerprint& fingerprint,
                                                            std::vector<std::int64_t> numbers) {
  std::string text;
  for (const std::string& term : fingerprint) text += term + '\n';
  numbers.push_back(digest(text));
  std::vector<std::vector<std::int64_t>> all = group.gather("begin a step", numbers);
  for (std::vector<std::int64_t>& other : all) {
    if (other.back() != numbers.back()) explain(group, text);
    other.pop_back();
  }
  return all;
}

}  // namespace koila
