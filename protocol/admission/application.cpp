#include "protocol/admission/application.h"

#include <algorithm>

#include "common/error.h"

namespace fargpu::admission {
namespace {

// One that says nothing is of release 0.1, which has neither TLS nor resuming.
Wish wish_of(const Application& application) {
  return application.petition.find<Wish>(Field::kWish).value_or(Wish{.policy = {TlsChoice::kNever, 0}});
}

Transcript transcript_of(const Application& application, const std::optional<Key>& key) {
  const uint64_t guest = wish_of(application).guest;
  if (!key || guest == 0) return {key, application.theirs, application.ours};
  return {Key(guest_secret(*key, application.request.session, guest)), application.theirs, application.ours};
}

}  // namespace

bool Application::is_signed_with(const std::optional<Key>& key) const {
  const Wish wish = wish_of(*this);
  if (request.session == Token{} && (wish.guest != 0 || wish.round != 0)) return false;
  const Transcript transcript = transcript_of(*this, key);
  return transcript.is_genuine(request) && (!is_extended() || transcript.is_genuine(request, seal, petition));
}

Arrival Application::agree(const std::optional<Key>& key, const LinkPolicy& policy, bool on_loopback) const {
  const Wish wish = wish_of(*this);
  const auto either = [&](TlsChoice choice) { return policy.tls == choice || wish.policy.tls == choice; };
  if (either(TlsChoice::kAlways)) {
    if (!is_extended()) throw Error("the client is too old for TLS, which this server requires; upgrade the client");
    if (!key) throw Error("TLS needs a key; give both ends a --key-file, or set --tls and FARGPU_TLS to auto");
    if (policy.tls == TlsChoice::kNever) {
      throw Error("the client requires TLS, which the server has turned off; change its --tls, or FARGPU_TLS");
    }
    if (wish.policy.tls == TlsChoice::kNever) {
      throw Error("the server requires TLS, which the client has turned off; unset FARGPU_TLS");
    }
  }
  const bool wanted = either(TlsChoice::kAlways) || !on_loopback || wish.on_loopback == 0;
  const bool encrypted = key && wanted && !either(TlsChoice::kNever);
  return {.terms = {encrypted ? 1U : 0U, std::min(policy.resume_seconds, wish.policy.resume_seconds)},
          .round = wish.round,
          .guest = wish.guest,
          .secret = encrypted ? transcript_of(*this, key).tls_secret(request) : Digest{}};
}

std::string Application::reply(const std::optional<Key>& key, Answer answer, const Token& session,
                               const Annex& annex) const {
  const Transcript transcript = transcript_of(*this, key);
  const Verdict verdict = transcript.verdict(request, answer, session);
  std::string said(as_text(bytes_of(verdict)));
  if (is_extended())
    said.append(as_text(bytes_of(transcript.seal(request, verdict, annex)))).append(as_text(annex.bytes()));
  return said;
}

}  // namespace fargpu::admission
