#include "protocol/admission/application.h"

#include <gtest/gtest.h>

#include "common/error.h"

namespace fargpu::admission {
namespace {

const std::optional<Key> kSiteKey(Key(Digest{1}));

// What a daemon has heard from a caller with this wish, or from a client of release 0.1.
Application applying(const std::optional<Wish>& wish, const std::optional<Key>& key = kSiteKey,
                     const Token& session = {}) {
  Application said{make_hello(key, kExtended), make_hello(key, wish ? uint32_t{kExtended} : 0)};
  const Transcript transcript(key, said.theirs, said.ours);
  said.request = transcript.request(session);
  if (wish) said.seal = transcript.seal(said.request, said.petition.put(Field::kWish, *wish));
  return said;
}

TEST(Annex, SkipsUnknownFieldsAndFindsNoneThatIsCutShort) {
  Annex annex;
  annex.put_text(Field{999}, "new").put(Field::kTerms, Terms{1, 2}).put_text(Field::kReason, "why");
  EXPECT_EQ(annex.find<Terms>(Field::kTerms).value_or(Terms{}).resume_seconds, 2);
  EXPECT_EQ(annex.find_text(Field::kReason), "why");
  EXPECT_FALSE(annex.find<Wish>(Field::kTerms));
  for (size_t size = annex.bytes().size(); size-- != 0;) {
    annex.resize(size);
    EXPECT_FALSE(annex.find_text(Field::kReason));
  }
}

TEST(Application, TlsIsOnBeyondLoopbackUnlessAnEndTurnsItOff) {
  const auto encrypted = [](TlsChoice client, bool client_loopback, TlsChoice server, bool server_loopback) {
    return applying(Wish{{client}, client_loopback ? 1U : 0U})
               .agree(kSiteKey, {server}, server_loopback)
               .terms.encrypted != 0;
  };
  using enum TlsChoice;
  EXPECT_FALSE(encrypted(kAuto, true, kAuto, true));
  EXPECT_TRUE(encrypted(kAuto, false, kAuto, true));
  EXPECT_TRUE(encrypted(kAuto, true, kAuto, false));
  EXPECT_TRUE(encrypted(kAlways, true, kAuto, true));
  EXPECT_TRUE(encrypted(kAuto, true, kAlways, true));
  EXPECT_FALSE(encrypted(kNever, false, kAuto, false));
  EXPECT_FALSE(encrypted(kAuto, false, kNever, false));
}

TEST(Application, AReleasedClientGetsTheReleasedHandshakeUnlessTlsIsRequired) {
  const Application said = applying(std::nullopt);
  EXPECT_TRUE(said.is_signed_with(kSiteKey));
  const Terms terms = said.agree(kSiteKey, {}, false).terms;
  EXPECT_EQ(terms.encrypted + terms.resume_seconds, 0);
  EXPECT_EQ(said.reply(kSiteKey, Answer::kAdmitted, {}, Annex().put(Field::kTerms, terms)).size(), sizeof(Verdict));
  EXPECT_THROW(said.agree(kSiteKey, {TlsChoice::kAlways}, false), Error);
}

TEST(Application, NoChangeOnTheWayTurnsTlsOff) {
  const Application said = applying(Wish{});
  ASSERT_TRUE(said.is_signed_with(kSiteKey));
  Application stripped = said;
  stripped.theirs.offer.capabilities &= ~uint32_t{kExtended};
  stripped.petition = {};
  EXPECT_FALSE(stripped.is_signed_with(kSiteKey));
  for (size_t offset = 0; offset < said.petition.bytes().size(); ++offset) {
    Application changed = said;
    changed.petition.resize(said.petition.bytes().size())[offset] ^= std::byte{2};
    EXPECT_FALSE(changed.is_signed_with(kSiteKey)) << offset;
  }
}

TEST(Application, EachConnectionHasASecretOfItsOwnThatIsNeverSent) {
  const Application said = applying(Wish{});
  const Digest secret = said.agree(kSiteKey, {}, false).secret;
  EXPECT_NE(secret, applying(Wish{}).agree(kSiteKey, {}, false).secret);
  EXPECT_NE(secret, said.request.proof);
  EXPECT_NE(secret, said.seal.proof);
}

TEST(Application, AGuestsSecretDoesNotMakeItTheClient) {
  const Token session{5};
  const Key secret(guest_secret(*kSiteKey, session, 3));
  EXPECT_TRUE(applying(Wish{.guest = 3}, secret, session).is_signed_with(kSiteKey));
  EXPECT_FALSE(applying(Wish{.round = 1}, secret, session).is_signed_with(kSiteKey));
  EXPECT_FALSE(applying(Wish{.guest = 3}, secret, {}).is_signed_with(kSiteKey));
}

TEST(LinkPolicy, IsReadAsPeopleTypeIt) {
  const std::initializer_list<std::pair<const char*, uint32_t>> times{
      {"90", 90}, {" 90S ", 90}, {"5 min", 300}, {"2m", 120},    {"1h", 3600},        {"0", 0},
      {"Off", 0}, {"yes", 60},   {"auto", 60},   {"1m 30s", 90}, {"1.5 hours", 5400}, {"00:02:00", 120}};
  for (const auto& [typed, seconds] : times) EXPECT_EQ(parse_resume({"--resume", typed}), seconds) << typed;
  for (const char* typed : {"-1", "25h", "5 ms", "soon", "99999999999999999999"}) {
    EXPECT_THROW(parse_resume({"--resume", typed}), Error) << typed;
  }
  EXPECT_EQ(parse_tls({"--tls", "ON"}), TlsChoice::kAlways);
  EXPECT_EQ(parse_tls({"--tls", "no"}), TlsChoice::kNever);
  EXPECT_THROW(parse_tls({"--tls", "maybe"}), Error);
}

}  // namespace
}  // namespace fargpu::admission
