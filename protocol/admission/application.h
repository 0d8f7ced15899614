#pragma once

#include <optional>
#include <string>

#include "protocol/admission/handshake.h"
#include "protocol/admission/terms.h"

namespace fargpu::admission {

// The server's side of one handshake, without its input and output. The server sends `ours` and fills in the rest in
// order, the last two only if is_extended(). `key` is always the server's or a tenant's own, also for a guest.
struct Application {
  bool is_extended() const { return ours.is_extended() && theirs.is_extended(); }
  bool is_signed_with(const std::optional<Key>& key) const;
  // Throws Error, with the cause and the remedy, if the two ends' settings exclude each other.
  Arrival agree(const std::optional<Key>& key, const LinkPolicy& policy, bool on_loopback) const;
  // The verdict, and `annex` if the caller can take one. An admission's annex needs the Terms.
  std::string reply(const std::optional<Key>& key, Answer answer, const Token& session, const Annex& annex) const;

  Hello ours;
  Hello theirs;
  Request request;
  Seal seal;
  Annex petition;  // Of at most kLargestPetition.
};

}  // namespace fargpu::admission
