#include "runtime/plan/ranks.h"

#include <string>

#include "runtime/support/fail.h"

namespace koila {
namespace {

constexpr std::string_view kFirst = "$first_";
constexpr std::string_view kShare = "$share_";
constexpr const char* kStage = "$stage";
constexpr const char* kStages = "$stages";
constexpr const char* kCut = "$cut";

std::optional<Share> share_with_length(std::string_view name) {
  if (!name.starts_with(kShare)) return std::nullopt;
  return Share(Symbol(name.substr(kShare.size())));
}

}  // namespace

Symbol rank_symbol() { return Symbol("$rank"); }
Symbol ranks_symbol() { return Symbol("$ranks"); }

Symbol micro_batch_symbol() {
  static const Symbol symbol("$micro");
  return symbol;
}

Share::Share(Symbol batch)
    : whole(batch), first(concat(kFirst, batch.name())), length(concat(kShare, batch.name())) {}

std::vector<Share> shares_of(const Plan& plan) {
  std::vector<Share> shares;
  for (const auto& [name, hint] : plan.hints) {
    if (const auto share = share_with_length(name)) shares.push_back(*share);
  }
  return shares;
}

std::optional<SharedAxis> shared_axis(const Buffer& buffer) {
  for (std::size_t axis = 0; axis < buffer.shape.size(); ++axis) {
    for (const Symbol& symbol : buffer.shape[axis].symbols()) {
      if (const auto share = share_with_length(symbol.name())) return SharedAxis{axis, *share};
    }
  }
  return std::nullopt;
}

std::optional<StageNumber> stage_of(const Plan& plan) {
  if (!plan.hints.contains(kStages)) return std::nullopt;
  if (!plan.hints.contains(kStage) || !plan.hints.contains(kCut) ||
      plan.hints.at(kStage) >= plan.hints.at(kStages)) {
    fail("the plan does not say which of its stages it is");
  }
  return StageNumber{plan.hints.at(kStage), plan.hints.at(kStages), plan.hints.at(kCut)};
}

void set_stage(Plan& plan, const StageNumber& number) {
  plan.hints[kStage] = number.stage;
  plan.hints[kStages] = number.stages;
  plan.hints[kCut] = number.cut;
}

std::filesystem::path stage_path(const std::filesystem::path& plan, std::int64_t stage) {
  if (stage == 0) return plan;
  return std::filesystem::path(plan).replace_extension(
      concat(".stage", stage, plan.has_extension() ? plan.extension().string() : ".json"));
}

bool is_rank_hint(std::string_view name) {
  return name.starts_with(kFirst) || name.starts_with(kShare) || name == rank_symbol().name() ||
         name == ranks_symbol().name() || name == kStage || name == kStages || name == kCut;
}

}  // namespace koila
