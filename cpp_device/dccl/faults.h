// Stream bugs that a variable switches on, to show that a test finds them. A real library has no such file.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>

#include "dccl/dccl.h"

namespace dccl {

// Each launch is in exactly one place.
using Place = std::string_view;
constexpr Place kLarge = "Large", kBFloat16 = "BFloat16", kCoalesced = "Coalesced", kMessages = "Messages";
constexpr Place kPlaces[] = {kLarge,      kBFloat16,   kCoalesced,      kMessages,   "AllReduce", "Reduce",
                             "Broadcast", "AllGather", "ReduceScatter", "AllToAllv", "Send",      "Recv"};

inline Place place_of_reduction(Place function, size_t bytes, dcclDataType_t type) {
  return bytes >= 1 << 20 ? kLarge : type == dcclBfloat16 ? kBFloat16 : function;
}

inline Place place_of_group(Place first_member) {
  return first_member == "Send" || first_member == "Recv" ? kMessages : kCoalesced;
}

// The value of a variable: KIND, or KIND:PLACE.
class SeededFault {
 public:
  SeededFault(const char* variable, std::initializer_list<std::string_view> kinds) {
    const char* value = std::getenv(variable);
    if (!value || !*value) return;
    std::string text = value;
    size_t colon = text.find(':');
    kind_ = text.substr(0, colon);
    check(variable, kind_, kinds);
    if (colon == text.npos) return;
    place_ = text.substr(colon + 1);
    check(variable, place_, kPlaces);
  }

  bool is(std::string_view kind, Place place) const { return kind == kind_ && (place_.empty() || place == place_); }

 private:
  static void check(const std::string& variable, const std::string& word, const auto& choices) {
    if (std::ranges::count(choices, word)) return;
    std::string message = variable + " has '" + word + "' where it takes one of:";
    for (std::string_view choice : choices) message.append(" ").append(choice);
    throw std::invalid_argument(message);
  }

  std::string kind_, place_;
};

}  // namespace dccl
