#pragma once

// Recurrent layers. A short one of fixed length is unrolled in time, and any other is LibTorch's.
// One that LibTorch lacks is always unrolled, which fixes its length.

#include <cstdint>
#include <optional>

#include "compiler/import/compose/shapes.h"

namespace koila {

/// One direction of one layer, with G gates of H units.
struct Recurrence {
  enum class Cell : std::uint8_t { tanh, relu, lstm, gru };

  Cell cell = Cell::tanh;
  /// Where each gate is in the weights. An LSTM has input, forget, candidate and output gates,
  /// and a GRU has reset, update and candidate gates.
  Dims gates;
  Expr input_weight;                // [G * H, inputs]
  Expr state_weight;                // [G * H, H]
  std::optional<Expr> input_bias;   // [G * H]
  std::optional<Expr> state_bias;   // [G * H]
  std::optional<Expr> peepholes;    // [3 * H]: of an LSTM's input, output and forget gates
  std::optional<Expr> projection;   // [P, H]: of an LSTM's output
  std::optional<Expr> lengths;      // [N]: later steps give 0 and leave the state as it is
  bool reset_after_product = true;  // of a GRU, as in PyTorch
  bool reverse = false;
};

struct RecurrentState {
  Expr hidden;  // [N, H]
  Expr cell;    // [N, H], which only an LSTM reads
};

/// x is [T, N, inputs], and the result is [T, N, H]. `state` goes from the first to the last.
Expr recur(Expr x, const Recurrence& layer, RecurrentState& state);

}  // namespace koila
