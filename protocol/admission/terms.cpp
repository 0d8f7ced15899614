#include "protocol/admission/terms.h"

#include <netinet/in.h>

#include <string>

#include "common/error.h"

namespace fargpu::admission {

TlsChoice parse_tls(const Input& input) {
  const std::string word = lower_case(input.value());
  if (word == "auto") return TlsChoice::kAuto;
  if (word == "always") return TlsChoice::kAlways;
  if (word == "never") return TlsChoice::kNever;
  try {
    return input.boolean() ? TlsChoice::kAlways : TlsChoice::kNever;
  } catch (const Error&) {
    input.reject("use auto, always or never");
  }
}

uint32_t parse_resume(const Input& input, uint32_t usual) {
  const std::string word = lower_case(input.value());
  if (word == "auto") return usual;
  if (word == "never") return 0;
  const size_t digits = word.find_first_not_of("0123456789");
  try {
    if (digits == 0) return input.boolean() ? usual : 0;
    const std::string_view unit = digits == std::string::npos ? "s" : trimmed(std::string_view(word).substr(digits));
    const auto is = [&](std::string_view name) { return name.starts_with(unit); };
    const uint32_t scale = is("seconds") || is("secs") ? 1 : is("minutes") || is("mins") ? 60 : is("hours") ? 3600 : 0;
    if (scale != 0) return scale * Input(input.source(), word.substr(0, digits)).count(0, kLongestResume / scale);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): one message serves every fault.
  }
  input.reject("use a time of up to a day, like 90, 90s or 5 min, or no");
}

bool is_loopback(const sockaddr& address) {
  if (address.sa_family == AF_INET) {
    return ntohl(reinterpret_cast<const sockaddr_in&>(address).sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
  }
  const in6_addr& six = reinterpret_cast<const sockaddr_in6&>(address).sin6_addr;
  return IN6_IS_ADDR_LOOPBACK(&six) || (IN6_IS_ADDR_V4MAPPED(&six) && six.s6_addr[12] == IN_LOOPBACKNET);
}

}  // namespace fargpu::admission
