#include <string_view>

#include "tools/driver/report/views.h"

namespace koila {
namespace {

constexpr std::string_view kPage =
#include "report_page.inc"
    ;
constexpr std::string_view kSlot = "{{data}}";
constexpr std::size_t kSlotAt = kPage.find(kSlot);
static_assert(kSlotAt != std::string_view::npos);

}  // namespace

std::string html_view(const nlohmann::json& report, const nlohmann::json& curves) {
  std::string page(kPage.substr(0, kSlotAt));
  // Only '<' can end a script element or start a comment in it, and in JSON it is in a string.
  for (const char c : nlohmann::json{{"report", report}, {"curves", curves}}.dump()) {
    if (c == '<') {
      page += "\\u003c";
    } else {
      page += c;
    }
  }
  return page.append(kPage.substr(kSlotAt + kSlot.size()));
}

}  // namespace koila
