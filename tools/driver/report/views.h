#pragma once

#include <nlohmann/json.hpp>
#include <string>

namespace koila {

/// For a terminal, from report_of().
std::string text_view(const nlohmann::json& report);

/// One page that needs no other file, from report_of() and curves_of().
std::string html_view(const nlohmann::json& report, const nlohmann::json& curves);

}  // namespace koila
