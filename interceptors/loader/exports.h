#pragma once

// Shared with the audit library, so nothing here may need the C library.

#include <link.h>

#include <cstdint>

// Redirects the static runtime, if any, of an object that is mapped and has not run yet. libfargpu.so exports it.
extern "C" void fargpu_serve_object(const link_map* object) noexcept;

namespace fargpu::loader {

// The bit of a DT_VERSYM entry that marks NAME@VERSION as against NAME@@VERSION.
inline constexpr Elf64_Versym kHiddenVersion = 0x8000;

constexpr bool same_text(const char* left, const char* right) {
  while (*left != '\0' && *left == *right) ++left, ++right;
  return *left == *right;
}

// The address of one of a mapped object's dynamic tables, or 0.
inline uintptr_t dynamic_table(const link_map& object, Elf64_Sxword tag) {
  for (const Elf64_Dyn* item = object.l_ld; item != nullptr && item->d_tag != DT_NULL; ++item) {
    if (item->d_tag != tag) continue;
    // The dynamic linker adds the load bias in place, unless the section is read-only.
    return item->d_un.d_ptr < object.l_addr ? item->d_un.d_ptr + object.l_addr : item->d_un.d_ptr;
  }
  return 0;
}

// The address of what a mapped object exports under `name`, or 0. This is dlsym for callers that run in the middle of
// a dlopen, where the dynamic linker must not be entered again. `older` asks for a version that is not the default.
inline uintptr_t find_export(const link_map& object, const char* name, bool older = false) {
  struct GnuHashTable {
    uint32_t buckets, first_symbol, filter_words, filter_shift;
  };
  const auto* table = reinterpret_cast<const GnuHashTable*>(dynamic_table(object, DT_GNU_HASH));
  if (table == nullptr || table->buckets == 0) return 0;
  const auto* symbols = reinterpret_cast<const Elf64_Sym*>(dynamic_table(object, DT_SYMTAB));
  const auto* names = reinterpret_cast<const char*>(dynamic_table(object, DT_STRTAB));
  const auto* versions = reinterpret_cast<const Elf64_Versym*>(dynamic_table(object, DT_VERSYM));
  const auto* filter = reinterpret_cast<const uint64_t*>(table + 1);
  const auto* buckets = reinterpret_cast<const uint32_t*>(filter + table->filter_words);
  const uint32_t* chains = buckets + table->buckets;

  uint32_t hash = 5381;  // DT_GNU_HASH uses Bernstein's hash.
  for (const char* letter = name; *letter != '\0'; ++letter) hash = hash * 33 + static_cast<unsigned char>(*letter);

  uint32_t index = buckets[hash % table->buckets];
  if (index == STN_UNDEF) return 0;
  for (;; ++index) {
    const Elf64_Sym& symbol = symbols[index];
    const bool hidden = versions != nullptr && (versions[index] & kHiddenVersion) != 0;
    if (symbol.st_shndx != SHN_UNDEF && hidden == older && same_text(names + symbol.st_name, name)) {
      return object.l_addr + symbol.st_value;
    }
    const bool ends_chain = (chains[index - table->first_symbol] & 1) != 0;
    if (ends_chain) return 0;
  }
}

}  // namespace fargpu::loader
