#pragma once

#include <string>

#include "protocol/admission/digest.h"

namespace fargpu {

// The secret that a server shares with its clients.
class Key {
 public:
  explicit Key(const Digest& secret) : secret_(secret) {}

  // Throws Error, naming the file, its fault and the remedy.
  static Key load(const std::string& path);
  // The content of a new key file.
  static std::string generate();

  Digest sign(Bytes message) const { return hmac_sha256(secret_, message); }
  // Tells keys apart, and reveals nothing of them.
  std::string fingerprint() const;

 private:
  Digest secret_;
};

}  // namespace fargpu
