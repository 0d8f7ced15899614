#include "protocol/admission/handshake.h"

#include <string>
#include <type_traits>

namespace fargpu::admission {

Hello make_hello(const std::optional<Key>& key, uint32_t capabilities) {
  return {.offer = {.capabilities = capabilities | (key ? uint32_t{kHasKey} : 0), .nonce = random_secret()}};
}

Digest guest_secret(const Key& key, const Token& session, uint64_t number) {
  // No proof starts with these letters.
  const std::string named = "fargpu guest " + to_hex(session) + std::to_string(number);
  return key.sign(std::as_bytes(std::span(named)));
}

Request Transcript::request(const Token& session) const {
  Request request{.session = session};
  request.proof = prove(Role::kClient, request, {});
  return request;
}

Verdict Transcript::verdict(const Request& request, Answer answer, const Token& session) const {
  Verdict verdict{.answer = answer, .session = session};
  verdict.proof = prove(Role::kServer, request, verdict);
  return verdict;
}

Seal Transcript::seal(const Request& request, const Annex& petition) const {
  return {static_cast<uint32_t>(petition.bytes().size()), prove(Role::kPetition, request, {}, petition)};
}

Seal Transcript::seal(const Request& request, const Verdict& verdict, const Annex& reply) const {
  return {static_cast<uint32_t>(reply.bytes().size()), prove(Role::kReply, request, verdict, reply)};
}

Digest Transcript::tls_secret(const Request& request) const { return prove(Role::kTls, request, {}); }

bool Transcript::is_genuine(const Request& request) const {
  return same_secret(request.proof, this->request(request.session).proof);
}

bool Transcript::is_genuine(const Request& request, const Verdict& verdict) const {
  return same_secret(verdict.proof, this->verdict(request, verdict.answer, verdict.session).proof);
}

bool Transcript::is_genuine(const Request& request, const Seal& seal, const Annex& petition) const {
  return same_secret(seal.proof, this->seal(request, petition).proof);
}

bool Transcript::is_genuine(const Request& request, const Verdict& verdict, const Seal& seal,
                            const Annex& reply) const {
  return same_secret(seal.proof, this->seal(request, verdict, reply).proof);
}

Digest Transcript::prove(Role role, const Request& request, const Verdict& verdict, const Annex& annex) const {
  struct Said {
    Role role;
    Hello client;
    Hello server;
    Request request;
    Verdict verdict;
  };
  static_assert(std::has_unique_object_representations_v<Said>);
  if (!key_) return {};
  std::string said(as_text(bytes_of(Said{role, client_, server_, request, verdict})));
  said += as_text(annex.bytes());
  return key_->sign(std::as_bytes(std::span(said)));
}

}  // namespace fargpu::admission
