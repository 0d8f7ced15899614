#include "common/log.h"

#include <unistd.h>

#include <string>

#include "common/log_format.h"

namespace fargpu {
namespace {
const char* log_name = "fargpu";
int log_descriptor = STDERR_FILENO;
LogFormat log_format = [](const char* name, std::string_view message) {
  return text("{}: {}\n", name, printable(message));
};
}  // namespace

void set_log_target(const char* name, int descriptor) {
  log_name = name;
  log_descriptor = descriptor;
}

void set_log_format(LogFormat format) { log_format = format; }

void log_line(std::string_view message) {
  const std::string line = log_format(log_name, message);
  [[maybe_unused]] const ssize_t written = ::write(log_descriptor, line.data(), line.size());
}

}  // namespace fargpu
