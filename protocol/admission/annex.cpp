#include "protocol/admission/annex.h"

namespace fargpu::admission {
namespace {

struct FieldHeader {
  Field field;
  uint32_t size;
};

}  // namespace

Annex& Annex::put_bytes(Field field, Bytes content) {
  bytes_ += as_text(bytes_of(FieldHeader{field, static_cast<uint32_t>(content.size())}));
  bytes_ += as_text(content);
  return *this;
}

std::optional<Bytes> Annex::find_bytes(Field field) const {
  for (Bytes rest = bytes(); rest.size() >= sizeof(FieldHeader);) {
    FieldHeader header{};
    std::memcpy(&header, rest.data(), sizeof header);
    rest = rest.subspan(sizeof header);
    if (header.size > rest.size()) break;
    if (header.field == field) return rest.first(header.size);
    rest = rest.subspan(header.size);
  }
  return std::nullopt;
}

std::optional<std::string> Annex::find_text(Field field) const {
  const std::optional<Bytes> content = find_bytes(field);
  if (!content) return std::nullopt;
  return std::string(as_text(*content));
}

MutableBytes Annex::resize(size_t size) {
  bytes_.resize(size);
  return std::as_writable_bytes(std::span(bytes_));
}

}  // namespace fargpu::admission
