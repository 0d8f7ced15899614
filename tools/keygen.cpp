#include <fcntl.h>

#include <cerrno>

#include "common/error.h"
#include "common/fd.h"
#include "protocol/admission/key.h"
#include "tools/commands.h"

namespace fargpu::tools {
namespace {

int keygen(const Arguments& arguments) {
  if (arguments.operands.size() != 1) throw Error("keygen takes one file name; write `fargpu keygen FILE`");
  const std::string path = Input("FILE", arguments.operands.front()).path();
  const std::string key = Key::generate();
  const Fd file(::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!file && errno == EEXIST) throw Error(text("{} exists, and is left as it is; name a new file", path));
  if (!file)
    throw Error(text("cannot make {}: {}; name a file in a folder that you can write to", path, errno_text(errno)));
  errno = ENOSPC;  // What a short write means.
  if (::write(file.get(), key.data(), key.size()) != std::ssize(key) || ::fsync(file.get()) != 0) {
    const std::string cause = errno_text(errno);
    ::unlink(path.c_str());
    throw Error(text("cannot write {}: {}; name a file elsewhere", path, cause));
  }
  return 0;
}

}  // namespace

Command keygen_command() {
  return {.name = "keygen",
          .summary = "Make a key file for a server and its clients",
          .operands = "FILE",
          .footer = "Only you can read the file. Give it to fargpud and to each client with --key-file.",
          .examples = {"fargpu keygen cluster.key"},
          .run = keygen};
}

}  // namespace fargpu::tools
