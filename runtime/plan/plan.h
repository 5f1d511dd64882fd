#pragma once

// A compiled model: flat buffers, strided views of them, and a tree of kernel calls and loops.
// Every size in it is symbolic, so one plan serves any batch.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "runtime/shape/dtype.h"
#include "runtime/shape/size.h"

namespace koila {

constexpr int kPlanFormatVersion = 1;

enum class Role : std::uint8_t {
  // Given to a step.
  input,      // by the caller
  parameter,  // from the weights file; it trains if a gradient has its name
  state,      // from the weights file; running statistics
  constant,   // from the weights file
  carried,    // by an earlier part, as its output of that name
  seed,       // by the runtime: i64[2], the seed and the number of the step
  // Made by a step. The runtime allocates these, and the program writes every element.
  loss,
  output,
  gradient,        // named after its parameter
  input_gradient,  // named after its input
  update,          // the next value of the state of that name
  // Given at a Pause, and named after its output.
  output_gradient,
  temporary,
};

/// Contiguous storage. A temporary has the flat shape [elements], and the name of its source node.
struct Buffer {
  std::string name;
  Role role = Role::temporary;
  DType dtype = DType::f32;
  Shape shape;
  std::vector<std::string> aliases;  // a tied weight's other names
  std::string reason;                // why a temporary is held whole, for reports
  bool spilled = false;              // it lies outside the budget, or may: see spill.h
  /// Of a gradient: the outputs that reach it. Empty if all do, or the plan's own loss.
  std::vector<std::string> reached_by;
  int batch_axis = 0;  // of an input
};

/// An index into Program::buffers followed by Schedule::temporaries.
enum class BufferId : std::uint32_t {};

/// A tensor inside a buffer. Offset and strides count elements.
struct View {
  BufferId buffer{};
  Size offset;
  Shape shape;
  Shape strides;
  bool operator==(const View&) const = default;
};

using Scalar = std::variant<Size, double>;

/// One argument of a dispatcher call. std::monostate is None.
using Argument = std::variant<std::monostate, bool, Size, double, std::string, DType, Shape,
                              std::vector<Scalar>, View, std::vector<View>>;

/// A koila:: kernel writes into views among its arguments. An ATen function returns its results.
struct Call {
  std::string op;                   // "koila::matmul", or with an overload, "aten::max.dim"
  std::vector<Argument> arguments;  // in the schema's order; trailing defaults may be left out
  /// What the call returns. Each result becomes the whole of a temporary, which is not allocated
  /// beforehand, and is copied if it comes with other strides than these.
  std::vector<View> results;
  Size scratch_bytes;  // a bound on what the kernel holds beside its arguments and results
  Size flops;
  std::string source;  // the model's node
};

struct Sweep;

/// Ends the forward entry of a plan whose loss is the caller's. All outputs are complete here, and
/// the backward entry goes on with the output gradients. It stands only in the outermost block.
struct Pause {};

using Step = std::variant<Call, Sweep, Pause>;
using Block = std::vector<Step>;

/// A loop over chunks of [0, extent). Its body reads start_symbol(depth) and length_symbol(depth),
/// where depth is the number of sweeps around this one.
struct Sweep {
  /// The chunks of a pipelined sweep run through several stages, so its body has transfers.
  enum class Kind : std::uint8_t { local, pipelined };

  int id = 0;         // 0, 1, ... within a schedule
  std::string index;  // what is split, in the model's names
  Size extent;
  std::string barrier;  // why it waits for earlier sweeps; empty if it does not
  Block body;
  Kind kind = Kind::local;
};

constexpr int kMaxSweepDepth = 4;
Symbol start_symbol(int depth);
Symbol length_symbol(int depth);

/// One way to run a program. All of a program's schedules give the same result.
struct Schedule {
  std::vector<Buffer> temporaries;
  Block body;
  int sweep_count = 0;
};

/// Something that the compiler assumed: left == right, or left <= right.
struct Guard {
  Size left;
  Size right;
  bool equal = true;
  std::string source;
};

struct ProgramPart;

struct Program {
  std::vector<Buffer> buffers;  // all but the temporaries
  std::vector<Guard> guards;
  std::vector<Schedule> schedules;  // from the fastest to the floor
  std::vector<ProgramPart> parts;   // they run before it, starting with the first: see parts.h
};

/// A forward program that computes what later ones must know before they can choose their chunks.
/// It names the part to run after it. The number of parts stands for the program that has them.
struct ProgramPart {
  Program program;
  std::size_t next = 0;
  std::optional<std::size_t> otherwise;  // in the place of `next`, if its condition is 0
};

enum class Optimizer : std::uint8_t { none, sgd, momentum, adam };

struct Plan {
  std::string model;   // the name of the file that was compiled
  std::string device;  // "cpu", "cuda" or "cuda:N"
  std::string budget;  // as the user wrote it; "auto" and "80%" are resolved again at load
  std::int64_t budget_bytes = 0;              // what that came to at compile time
  std::int64_t unchunked_peak_bytes = 0;      // at the hints, with no sweep and no recomputation
  Optimizer optimizer = Optimizer::none;      // its state is reserved in the budget
  std::map<std::string, std::int64_t> hints;  // the sizes that the plan was tuned for
  std::optional<std::int64_t> max_chunk;      // for the outermost sweeps
  bool pinned_chunk = false;                  // always max_chunk, since the result depends on it
  std::vector<std::string> notes;             // repairs and warnings, for the user
  Program main;
  std::optional<Program> eval;  // forward only, in eval mode, on the same weights
  std::string spill;            // the folder for spilled buffers, or kSpillToHost
  /// koilac's flags that choose what is trained for, with their values. Older plans have none.
  std::map<std::string, std::string> objective;
};

const Buffer& buffer_of(const Program& program, const Schedule& schedule, BufferId id);
Size bytes_of(const Buffer& buffer);
/// True for the roles that the weights file holds. A buffer's name is its key there.
bool is_weight(Role role);
/// True for the call that passes values between pipeline stages.
bool is_transfer(const Step& step);
/// Every view among a call's arguments and results.
std::vector<const View*> views_of(const Call& call);

}  // namespace koila
