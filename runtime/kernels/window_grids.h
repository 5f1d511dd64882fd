#pragma once

// The grid kernels that slide a window over channels-last tensors. `inner` runs over channels.

#include <array>
#include <cstdint>
#include <limits>

#include "runtime/kernels/grid.h"
#include "runtime/kernels/window.h"

namespace koila {

struct Sliding {
  SlidingWindow window;
  std::int64_t channels = 0;
  DType dtype = DType::f32;
  const void* source = nullptr;
  void* target = nullptr;

  template <class Visitor>
  void with_types(const Visitor& visit) const {
    visit_floating(dtype, visit);
  }
};

/// The grid is [sample, output position, channel].
struct MaxPool : Sliding {
  std::int32_t* indices = nullptr;

  template <int Lanes, class T>
  KOILA_SHARED void run(const Strip& strip) const {
    const T* x = static_cast<const T*>(source) + (strip.outer * window.in * channels) + strip.first;
    std::array<Wide<T>, Lanes> best;       // NOLINT(*-member-init): only `count` are used
    std::array<std::int32_t, Lanes> from;  // NOLINT(*-member-init)
    for (int i = 0; i < strip.count; ++i) {
      best[i] = -std::numeric_limits<Wide<T>>::infinity();
      from[i] = 0;
    }
    bool first = true;
    for_each_input(window, strip.along, [&](std::int64_t, std::int64_t position) {
      for (int i = 0; i < strip.count; ++i) {
        const auto value = convert_to<Wide<T>>(x[(position * channels) + i]);
        const bool better = first || value > best[i] || is_nan(value);
        best[i] = better ? value : best[i];
        from[i] = better ? static_cast<std::int32_t>(position) : from[i];
      }
      first = false;
    });
    const std::int64_t at = (((strip.outer * window.out) + strip.along) * channels) + strip.first;
    for (int i = 0; i < strip.count; ++i) {
      static_cast<T*>(target)[at + i] = convert_to<T>(best[i]);
      indices[at + i] = from[i];
    }
  }
};

/// The grid is [sample, output position, channel], or for the gradient, input position.
struct AveragePool : Sliding {
  bool count_padding = false;
  bool gradient = false;

  [[nodiscard]] KOILA_SHARED std::int64_t divisor(std::int64_t output) const {
    const Point point = point_at(window, &WindowAxis::out, output);
    std::int64_t count = 1;
    for (int dim = 0; dim < 3; ++dim) {
      const WindowAxis& axis = window.axes[dim];
      const std::int64_t margin = count_padding ? axis.padding : 0;
      const std::int64_t start = (point[dim] * axis.stride) - axis.padding;
      count *= compute(Opcode::minimum, start + axis.kernel, axis.in + margin) -
               compute(Opcode::maximum, start, -margin);
    }
    return count;
  }

  template <int Lanes, class T>
  KOILA_SHARED void run(const Strip& strip) const {
    const T* sample = static_cast<const T*>(source) + strip.first +
                      (strip.outer * (gradient ? window.out : window.in) * channels);
    std::array<Wide<T>, Lanes> sums;  // NOLINT(*-member-init): only `count` are used
    for (int i = 0; i < strip.count; ++i) {
      sums[i] = 0;
    }
    const auto add = [&](std::int64_t position, Wide<T> share) {
      for (int i = 0; i < strip.count; ++i) {
        sums[i] += share * convert_to<Wide<T>>(sample[(position * channels) + i]);
      }
    };
    const auto share_of = [&](std::int64_t output) {
      return Wide<T>{1} / static_cast<Wide<T>>(divisor(output));
    };
    if (gradient) {
      for_each_output(window, strip.along,
                      [&](std::int64_t, std::int64_t output) { add(output, share_of(output)); });
    } else {
      const Wide<T> share = share_of(strip.along);
      for_each_input(window, strip.along,
                     [&](std::int64_t, std::int64_t input) { add(input, share); });
    }
    T* result = static_cast<T*>(target) + strip.first +
                (((strip.outer * (gradient ? window.in : window.out)) + strip.along) * channels);
    for (int i = 0; i < strip.count; ++i) {
      result[i] = convert_to<T>(sums[i]);
    }
  }
};

/// Copies what some output positions read into patches, which are [position, channel, tap] like a
/// weight. Positions count through the whole batch. The grid is [1, patch, channel].
struct Unfold : Sliding {
  std::int64_t first_output = 0;

  template <int Lanes, class T>
  KOILA_SHARED void run(const Strip& strip) const {
    const std::int64_t output = first_output + strip.along;
    const std::int64_t sample = output / window.out;
    const T* x = static_cast<const T*>(source) + (sample * window.in * channels) + strip.first;
    T* patch = static_cast<T*>(target) + (((strip.along * channels) + strip.first) * window.taps);
    std::int64_t written = 0;
    const auto pad_up_to = [&](std::int64_t tap) {
      for (; written < tap; ++written) {
        for (int i = 0; i < strip.count; ++i) {
          patch[(i * window.taps) + written] = T{};
        }
      }
    };
    for_each_input(window, output - (sample * window.out), [&](std::int64_t tap, std::int64_t at) {
      pad_up_to(tap);
      for (int i = 0; i < strip.count; ++i) {
        patch[(i * window.taps) + tap] = x[(at * channels) + i];
      }
      ++written;
    });
    pad_up_to(window.taps);
  }
};

/// The transpose of Unfold: adds patches, of the wide type, to the input positions that they came
/// from. The grid is [1, input position, channel].
struct Fold : Sliding {
  std::int64_t first_output = 0;
  std::int64_t patch_count = 0;
  std::int64_t first_input = 0;

  template <int Lanes, class T>
  KOILA_SHARED void run(const Strip& strip) const {
    const std::int64_t input = first_input + strip.along;
    const std::int64_t sample = input / window.in;
    const auto* patches = static_cast<const Wide<T>*>(source) + (strip.first * window.taps);
    T* dx = static_cast<T*>(target) + (input * channels) + strip.first;
    std::array<Wide<T>, Lanes> sums;  // NOLINT(*-member-init): only `count` are used
    for (int i = 0; i < strip.count; ++i) {
      sums[i] = convert_to<Wide<T>>(dx[i]);
    }
    for_each_output(window, input - (sample * window.in), [&](std::int64_t tap, std::int64_t at) {
      const std::int64_t patch = (sample * window.out) + at - first_output;
      for (int i = 0; patch >= 0 && patch < patch_count && i < strip.count; ++i) {
        sums[i] += patches[(((patch * channels) + i) * window.taps) + tap];
      }
    });
    for (int i = 0; i < strip.count; ++i) {
      dx[i] = convert_to<T>(sums[i]);
    }
  }
};

}  // namespace koila
