// What the two ends say beyond the fixed messages of the handshake: a list of numbered fields. A reader skips the
// fields that it does not know, so a new feature is a new field, and a field's layout never changes.
#pragma once

#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>

#include "common/bytes.h"

namespace fargpu::admission {

// Numbers below 16 concern the link. The header that defines another field's content also names its number.
enum class Field : uint32_t {
  kWish = 1,    // From the client: a Wish.
  kTerms = 2,   // From the server: Terms.
  kReason = 3,  // From the server: the cause of a refusal and its remedy, as text.
};

// The client's is read before it has proved itself, so it is small.
inline constexpr size_t kLargestPetition = 4 * kKiB;
inline constexpr size_t kLargestReply = 4 * kMiB;

inline std::string_view as_text(Bytes bytes) { return {reinterpret_cast<const char*>(bytes.data()), bytes.size()}; }

class Annex {
 public:
  Annex& put_bytes(Field field, Bytes content);
  Annex& put_text(Field field, std::string_view words) { return put_bytes(field, std::as_bytes(std::span(words))); }
  template <class T>
    requires std::has_unique_object_representations_v<T>
  Annex& put(Field field, const T& value) {
    return put_bytes(field, bytes_of(value));
  }

  // The first field of that number. Nothing if there is none, or if it is cut short.
  std::optional<Bytes> find_bytes(Field field) const;
  std::optional<std::string> find_text(Field field) const;
  // Nothing, too, if it does not have the size of a T.
  template <class T>
  std::optional<T> find(Field field) const {
    const std::optional<Bytes> content = find_bytes(field);
    if (!content || content->size() != sizeof(T)) return std::nullopt;
    T value;
    std::memcpy(&value, content->data(), sizeof value);
    return value;
  }

  Bytes bytes() const { return std::as_bytes(std::span(bytes_)); }
  // Room to receive one into.
  MutableBytes resize(size_t size);

 private:
  std::string bytes_;
};

}  // namespace fargpu::admission
