// The names that the units of a linked program share. Each unit starts with its own `.version`.
#pragma once

#include <map>
#include <string_view>

#include "emulator/ptx/declaration.h"

namespace fargpu::emulator::ptx {

enum class Visibility : uint8_t { kLocal, kExtern, kWeak, kVisible };

// Reads the directive, if any, that starts a declaration.
Visibility parse_visibility(Lexer& lexer);

class Linkage {
 public:
  // What another unit has declared under a name that is not local, or else `fresh`.
  Symbol declare(std::string_view name, Visibility visibility, Symbol fresh);
  // Whether this definition counts: a weak one yields to any other. Fails at a second strong one.
  bool define(Lexer& lexer, std::string_view name, Visibility visibility);
  // Throws SyntaxError for a variable that no unit defines, or such a function that is called.
  void check_complete(const Module& module) const;

 private:
  struct Shared {
    Symbol symbol;
    Visibility definition = Visibility::kExtern;
  };

  std::map<std::string_view, Shared> names_;
};

}  // namespace fargpu::emulator::ptx
