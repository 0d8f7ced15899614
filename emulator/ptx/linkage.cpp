#include "emulator/ptx/linkage.h"

#include <algorithm>

namespace fargpu::emulator::ptx {
namespace {

// The driver defines these. One that the emulator lacks fails by name when a kernel calls it.
bool is_device_runtime(std::string_view name) {
  return name == "vprintf" || name == "malloc" || name == "free" || name == "__assertfail" ||
         name.starts_with("cuda") || name.starts_with("__cuda");
}

}  // namespace

Visibility parse_visibility(Lexer& lexer) {
  if (lexer.accept(".extern")) return Visibility::kExtern;
  const bool visible = lexer.accept(".visible");
  if (lexer.accept(".weak") || lexer.accept(".common")) return Visibility::kWeak;
  return visible ? Visibility::kVisible : Visibility::kLocal;
}

Symbol Linkage::declare(std::string_view name, Visibility visibility, Symbol fresh) {
  return visibility == Visibility::kLocal ? fresh : names_.try_emplace(name, Shared{fresh}).first->second.symbol;
}

bool Linkage::define(Lexer& lexer, std::string_view name, Visibility visibility) {
  const auto found = names_.find(name);
  if (visibility == Visibility::kLocal || found == names_.end()) return true;
  Visibility& earlier = found->second.definition;
  if (earlier == Visibility::kVisible && visibility == Visibility::kVisible) {
    lexer.fail(text("{} is defined twice", quoted(name)));
  }
  if (visibility <= earlier) return false;
  earlier = visibility;
  return true;
}

void Linkage::check_complete(const Module& module) const {
  for (const auto& [name, shared] : names_) {
    if (shared.definition != Visibility::kExtern) continue;
    const size_t index = shared.symbol.value;
    const auto calls_it = [&](const Function& caller) { return std::ranges::count(caller.callees, index) != 0; };
    const bool missing_function = shared.symbol.kind == Symbol::kFunction && module.functions[index].code.empty() &&
                                  !is_device_runtime(name) && std::ranges::any_of(module.functions, calls_it);
    if (missing_function || shared.symbol.kind == Symbol::kVariable) {
      throw SyntaxError(text("Undefined reference to {}", quoted(name)));
    }
  }
}

}  // namespace fargpu::emulator::ptx
