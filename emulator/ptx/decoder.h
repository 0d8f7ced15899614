// Turns one parsed statement into instructions. Modifiers such as .ftz become instructions of their own, so that the
// plain forms pay nothing for them.
#pragma once

#include <initializer_list>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "emulator/ptx/code.h"
#include "emulator/ptx/declaration.h"

namespace fargpu::emulator::ptx {

struct Operand {
  enum Kind : uint8_t {
    kLiteral,
    kSymbol,   // With `literal` as an offset.
    kName,     // Not declared: a label, a special register or the sink.
    kAddress,  // [items[0]]
    kVector,   // {a, b}
    kList,     // (a, b)
    kPair,     // a|b
  };
  Kind kind = kLiteral;
  bool negated = false;
  Literal literal;
  Symbol symbol;
  std::string_view name;
  std::string_view component;  // .x
  std::vector<Operand> items;
};

struct Statement {
  size_t line = 0;
  std::optional<Operand> guard;
  std::string_view opcode;
  std::vector<std::string_view> modifiers;
  std::vector<Operand> operands;
};

struct LabelUse {
  std::string_view name;
  size_t instruction = 0;
  size_t line = 0;
};

// For PTX's instructions that are not implemented at all, whose operands need no parsing.
bool is_unimplemented_opcode(std::string_view opcode);

class Decoder {
 public:
  Decoder(Module& module, Function& function, bool kernel) : module_(module), function_(function), kernel_(kernel) {}

  void decode(const Statement& statement);
  Slot new_slots(size_t count);
  // The parser resolves these, and supplies the lists that brx.idx names.
  std::vector<LabelUse> label_uses;
  std::vector<std::vector<std::string_view>> branch_targets;

  // The rest is for the families of instructions. A statement with a modifier that none of them took is unimplemented.
  bool is(std::string_view opcode) const { return statement_->opcode == opcode; }
  bool has(std::string_view modifier) const;
  bool take(std::string_view modifier);
  // The index of the choice that is present.
  std::optional<uint8_t> take_one(std::initializer_list<std::string_view> choices);
  void ignore_prefixed(std::string_view prefix);
  size_t type_count() const { return types_.size(); }
  Type type(size_t index = 0) const;
  bool in_kernel() const { return kernel_; }
  Function& function() { return function_; }

  size_t operand_count() const { return statement_->operands.size(); }
  void expect_operands(size_t count) const;
  const Operand& operand(size_t index) const;
  Slot source(const Operand& from, Type as = kB64);
  Slot source(size_t index, Type as = kB64) { return source(operand(index), as); }
  Slot destination(const Operand& to) const;
  Slot destination() const { return destination(operand(0)); }
  // Both sides of `a|b`; the second is the sink if it is absent.
  std::array<Slot, 2> destination_pair() const;
  Slot constant(uint64_t bits);
  // Lasts until the end of the statement.
  Slot scratch();
  const std::optional<Operand>& guard() const { return statement_->guard; }

  // The reference lasts until the next instruction is emitted.
  Instruction& emit(Handler handler, std::array<Slot, 6> slots = {}, std::array<uint8_t, 8> modes = {},
                    uint64_t immediate = 0);
  // Emits into a scratch slot, and returns that.
  Slot compute(Handler handler, Slot a, Slot b = kZeroSlot, Slot c = kZeroSlot);
  // Emits `opcode d, a, b...` with this many sources, all of one type.
  Instruction& emit_plain(Handler handler, size_t sources);
  void emit_branch(Handler handler, Slot predicate, std::string_view label);

  [[noreturn]] void unimplemented() const;
  // A syntax error, unless a modifier that nobody took may explain the statement.
  [[noreturn]] void reject(std::string_view problem) const;

 private:
  Slot address_of_symbol(const Operand& from);
  std::string spelling() const;

  Module& module_;
  Function& function_;
  bool kernel_;
  std::unordered_map<uint64_t, Slot> constants_ = {{0, kZeroSlot}};
  std::vector<Slot> scratch_;
  size_t scratch_used_ = 0;
  const Statement* statement_ = nullptr;
  std::vector<std::string_view> modifiers_;
  std::vector<Type> types_;
};

// Each returns false if the opcode is not of its family.
bool decode_cluster(Decoder& d);
bool decode_collective(Decoder& d);
bool decode_compare(Decoder& d);
bool decode_control(Decoder& d);
bool decode_convert(Decoder& d);
bool decode_floating(Decoder& d);
bool decode_integer(Decoder& d);
bool decode_memory(Decoder& d);
bool decode_texture(Decoder& d);

// Empty if the name is no special register.
std::optional<Slot> read_special_register(Decoder& d, const Operand& operand);
// Emits the .ftz of an f32.
Slot flushed(Decoder& d, Slot value);
// Jumps `immediate` instructions ahead or back if the predicate in slot 0 has this value.
Handler branch_if(bool value);

}  // namespace fargpu::emulator::ptx
