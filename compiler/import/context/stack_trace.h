#pragma once

// What the Python stack that torch.export records for a node shows of code that the graph lacks.

#include <cstddef>
#include <string_view>

namespace koila {

/// True if the node ran in the forward of a torch.autograd.Function, whose backward no file holds.
/// `modules` is how many modules were running.
bool ran_in_custom_function(std::string_view stack, std::size_t modules);

/// For a refusal: what follows such a node's name, and what to do.
constexpr std::string_view kInCustomFunction =
    "ran in a torch.autograd.Function, whose backward the file does not hold";
constexpr std::string_view kAvoidCustomFunction =
    "Write its gradient with ordinary operators and detach(), and export the model again";

/// True if it ran in a `with` block of no_grad, enable_grad or autocast, which has been inlined.
bool ran_in_inlined_block(std::string_view stack);

}  // namespace koila
