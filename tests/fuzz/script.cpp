#include "tests/fuzz/script.h"

#include "tests/fuzz/target.h"

namespace fargpu::fuzz {

std::string Line::frame() const {
  protocol::Buffer buffer;
  buffer.put_frame(id, mode, bytes_in(payload));
  return string_of(buffer.bytes());
}

Script take_script(Bytes& bytes) {
  Script script;
  try {
    for (protocol::Decoder rest(bytes); !rest.empty(); bytes = rest.rest()) {
      const protocol::Frame frame = protocol::take_frame(rest);
      script.push_back({frame.id, frame.mode, string_of(frame.payload.rest())});
    }
  } catch (const protocol::ProtocolError&) {  // NOLINT(bugprone-empty-catch): `bytes` keeps the rest.
  }
  return script;
}

std::string to_bytes(const Script& script, size_t room) {
  std::string bytes;
  for (const Line& line : script) {
    const std::string frame = line.frame();
    if (frame.size() > room - bytes.size()) break;
    bytes += frame;
  }
  return bytes;
}

}  // namespace fargpu::fuzz
