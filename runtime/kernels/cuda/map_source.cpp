// Writes a pass's steps as straight code, inside the traversal of cuda/device/map.h.

#include "runtime/kernels/cuda/map_source.h"

#include <algorithm>
#include <array>
#include <limits>
#include <sstream>

namespace koila::gpu {
namespace {

using Kind = MapStep::Kind;

/// The widest access that a thread can make.
constexpr std::int64_t kVectorBytes = 16;
/// Each takes a register and 2 KiB of shared memory.
constexpr int kMostTotalsOfThread = 16;

bool needs_64_bits(const MapPass& pass) {
  std::int64_t count = 1;
  std::array<std::int64_t, kMaxOperands> ends{};
  for (const Loop& loop : pass.loops) {
    count *= loop.size;
    for (std::size_t i = 0; i < pass.operands.size(); ++i) {
      ends[i] += (loop.size - 1) * loop.strides[i];
    }
  }
  return std::max(count, std::ranges::max(ends)) > std::numeric_limits<std::int32_t>::max();
}

std::string_view name_of(Access access) {
  constexpr std::array kNames{"Access::dense", "Access::broadcast", "Access::strided"};
  return kNames.at(static_cast<std::size_t>(access));
}

std::string_view name_of(ReduceOp reduction) {
  constexpr std::array kNames{"ReduceOp::sum", "ReduceOp::max", "ReduceOp::min"};
  return kNames.at(static_cast<std::size_t>(reduction));
}

/// All loads come before all stores, so an output may take the place of an input.
class StepWriter {
 public:
  StepWriter(const MapPass& pass, const MapForm& form) : pass_(pass), form_(form) {
    for (std::size_t at = 0; at < pass.steps.size(); ++at) write(pass.steps[at], at);
  }

  [[nodiscard]] int constants() const { return constants_; }

  [[nodiscard]] std::string text() const {
    return concat(operands_.str(), "    at.load(", loaded_, ");\n#pragma unroll\n",
                  "    for (int i = 0; i < ", form_.lanes, "; ++i) {\n", lane_.str(),
                  "    }\n    at.store(", stored_, ");\n");
  }

 private:
  std::string declare(const MapStep& step, std::size_t at, std::string& list) {
    const std::string name = concat("x", at);
    operands_ << "    Operand<" << type_name(pass_.operands[step.index].dtype) << ", "
              << name_of(form_.accesses[step.index]) << ", " << form_.lanes << "> " << name << "{"
              << int{step.index} << "};\n";
    list += list.empty() ? name : ", " + name;
    return name + ".pack.lanes[i]";
  }

  void write(const MapStep& step, std::size_t at) {
    const auto source = [&](int i) { return concat("v", int{step.sources[i]}); };
    lane_ << "      ";
    if (step.kind == Kind::load) {
      lane_ << "const T v" << at << " = convert_to<T>(" << declare(step, at, loaded_) << ")";
    } else if (step.kind == Kind::constant) {
      lane_ << "const T v" << at << " = at.constant<T>(" << constants_++ << ")";
    } else if (step.kind == Kind::compute) {
      if (pass_.compute == DType::i64 && divides(step.opcode)) {
        lane_ << "at.check_divisor(" << source(1) << ");\n      ";
      }
      lane_ << "const T v" << at << " = apply<" << static_cast<int>(step.opcode) << ">(";
      for (int i = 0; i < source_count(step); ++i) lane_ << (i > 0 ? ", " : "") << source(i);
      lane_ << ")";
    } else if (step.kind == Kind::store) {
      lane_ << declare(step, at, stored_) << " = convert_to<"
            << type_name(pass_.operands[step.index].dtype) << ">(" << source(0) << ")";
    } else {
      const std::string part = concat("parts[", int{step.slot}, "][i]");
      lane_ << "if (at.has(i)) " << part << " = merge<"
            << name_of(pass_.reductions[step.slot].reduction) << ">(" << part << ", " << source(0)
            << ")";
    }
    lane_ << ";\n";
  }

  const MapPass& pass_;
  const MapForm& form_;
  std::ostringstream operands_;
  std::ostringstream lane_;
  std::string loaded_;
  std::string stored_;
  int constants_ = 0;
};

}  // namespace

MapForm form_of(const MapPass& pass) {
  MapForm form{.across = is_reduced(pass, pass.loops[0]), .wide = needs_64_bits(pass)};
  for (std::size_t i = 0; i < pass.operands.size(); ++i) {
    const std::int64_t stride = pass.loops[0].strides[i];
    form.accesses.push_back(stride == 1   ? Access::dense
                            : stride == 0 ? Access::broadcast
                                          : Access::strided);
  }
  // Totals are written one at a time.
  for (const MapReduction& one : pass.reductions) form.accesses[one.operand] = Access::strided;
  std::int64_t widest = element_bytes(pass.compute) == 8 ? 8 : 2;
  for (std::size_t i = 0; i < pass.operands.size(); ++i) {
    if (form.accesses[i] == Access::dense) {
      widest = std::max(widest, element_bytes(pass.operands[i].dtype));
    }
  }
  form.lanes = static_cast<int>(kVectorBytes / widest);
  while (form.lanes * std::ssize(pass.reductions) > kMostTotalsOfThread) form.lanes /= 2;
  return form;
}

std::string source_key(const MapPass& pass, const MapForm& form) {
  std::string key;
  const auto add = [&](auto... fields) { (key.push_back(static_cast<char>(fields)), ...); };
  add(pass.compute, form.across, form.wide, pass.operands.size(), pass.reductions.size());
  for (std::size_t i = 0; i < pass.operands.size(); ++i) {
    add(pass.operands[i].dtype, form.accesses[i]);
  }
  for (const MapReduction& one : pass.reductions) add(one.reduction, one.into, one.operand);
  for (const MapStep& step : pass.steps) {
    add(step.kind, step.opcode, step.sources[0], step.sources[1], step.sources[2],
        step.kind == Kind::constant ? 0 : step.index);
  }
  return key;
}

KernelSource map_source(const MapPass& pass, const MapForm& form) {
  const StepWriter step(pass, form);
  std::ostringstream text;
  text << std::boolalpha << "struct Kernel : Map<" << type_name(pass.compute) << ", std::uint"
       << (form.wide ? 64 : 32) << "_t, " << form.lanes << ", " << pass.operands.size() + 1 << ", "
       << step.constants() << ", " << form.across << "> {\n"
       << "  KOILA_SHARED static void step(const At& at, Parts parts) {\n"
       << step.text() << "  }\n"
       << "  KOILA_SHARED static void run(const Arguments& arguments) {\n    "
       << (pass.reductions.empty() ? "traverse" : "reduce") << "<Kernel";
  for (const MapReduction& one : pass.reductions) {
    text << ", Reduced<" << name_of(one.reduction) << ", " << one.into << ", "
         << type_name(pass.operands[one.operand].dtype) << ", " << int{one.operand} << ">";
  }
  text << ">(arguments);\n  }\n};\n";
  return {pass.reductions.empty() ? "map" : "reduce", text.str()};
}

}  // namespace koila::gpu
