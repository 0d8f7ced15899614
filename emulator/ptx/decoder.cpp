#include "emulator/ptx/decoder.h"

#include <algorithm>

#include "emulator/ptx/handlers.h"

namespace fargpu::emulator::ptx {
namespace {

struct Unimplemented {
  std::string what;
};

const Instruction* end_as_unimplemented(Thread& t, const Instruction* in) {
  t.fail(Ending::kUnimplemented, t.frames.back().function->unimplemented[in->immediate]);
}

const Instruction* variable_address(Thread& t, const Instruction* in) {
  t.r[in->slots[0]] = t.grid->launch.variables[in->slots[1]] + in->immediate;
  return in + 1;
}

const Instruction* shared_address(Thread& t, const Instruction* in) {
  t.r[in->slots[0]] = t.grid->entry.shared_offsets[in->slots[1]] + in->immediate;
  return in + 1;
}

}  // namespace

bool is_unimplemented_opcode(std::string_view opcode) {
  static constexpr auto kOpcodes =
      std::to_array<std::string_view>({"alloca",     "applypriority", "clusterlaunchcontrol",
                                       "cp",         "createpolicy",  "discard",
                                       "istypep",    "ldmatrix",      "mbarrier",
                                       "mma",        "movmatrix",     "multimem",
                                       "setmaxnreg", "stackrestore",  "stacksave",
                                       "stmatrix",   "suq",           "sured",
                                       "tcgen05",    "tensormap",     "tld4",
                                       "txq",        "vabsdiff",      "vabsdiff2",
                                       "vabsdiff4",  "vadd",          "vadd2",
                                       "vadd4",      "vavrg2",        "vavrg4",
                                       "vmad",       "vmax",          "vmax2",
                                       "vmax4",      "vmin",          "vmin2",
                                       "vmin4",      "vset",          "vset2",
                                       "vset4",      "vshl",          "vshr",
                                       "vsub",       "vsub2",         "vsub4",
                                       "wgmma",      "wmma"});
  return std::ranges::binary_search(kOpcodes, opcode);
}

void Decoder::decode(const Statement& statement) {
  statement_ = &statement;
  scratch_used_ = 0;
  modifiers_.clear();
  types_.clear();
  for (const std::string_view modifier : statement.modifiers) {
    if (const std::optional<Type> named = type_named(modifier)) {
      types_.push_back(*named);
    } else {
      modifiers_.push_back(modifier);
    }
  }

  // A guard jumps over the statement's instructions; bra tests its own.
  std::vector<Instruction>& code = function_.code;
  const bool guarded = statement.guard && !is("bra");
  if (guarded) emit(branch_if(statement.guard->negated), {destination(*statement.guard)});
  const size_t start = code.size();
  const size_t earlier_label_uses = label_uses.size();
  try {
    if (is_unimplemented_opcode(statement.opcode)) unimplemented();
    if (!(decode_cluster(*this) || decode_memory(*this) || decode_control(*this) || decode_compare(*this) ||
          decode_convert(*this) || decode_collective(*this) || decode_floating(*this) || decode_integer(*this) ||
          decode_texture(*this))) {
      syntax_error(statement.line, text("{} is not an instruction", quoted(spelling())));
    }
    if (!modifiers_.empty()) unimplemented();
  } catch (const Unimplemented& lack) {
    code.resize(start);
    label_uses.resize(earlier_label_uses);
    emit(end_as_unimplemented, {}, {}, function_.unimplemented.size());
    function_.unimplemented.push_back(text("{} (PTX line {})", lack.what, statement.line));
  }
  if (guarded) code[start - 1].immediate = code.size() - start + 1;
}

std::string Decoder::spelling() const {
  std::string whole(statement_->opcode);
  for (const std::string_view modifier : statement_->modifiers) whole += modifier;
  for (const Operand& each : statement_->operands) {
    if (each.kind == Operand::kName && each.name.starts_with('%')) whole += text(" {}{}", each.name, each.component);
  }
  return whole;
}

void Decoder::unimplemented() const { throw Unimplemented{spelling()}; }

void Decoder::reject(std::string_view problem) const {
  if (!modifiers_.empty()) unimplemented();
  syntax_error(statement_->line, text("{} {}", quoted(spelling()), problem));
}

bool Decoder::has(std::string_view modifier) const { return std::ranges::count(modifiers_, modifier) != 0; }

bool Decoder::take(std::string_view modifier) { return std::erase(modifiers_, modifier) != 0; }

std::optional<uint8_t> Decoder::take_one(std::initializer_list<std::string_view> choices) {
  uint8_t index = 0;
  for (const std::string_view choice : choices) {
    if (take(choice)) return index;
    ++index;
  }
  return std::nullopt;
}

void Decoder::ignore_prefixed(std::string_view prefix) {
  std::erase_if(modifiers_, [&](std::string_view modifier) { return modifier.starts_with(prefix); });
}

Type Decoder::type(size_t index) const {
  if (index >= types_.size()) reject("lacks a type");
  return types_[index];
}

void Decoder::expect_operands(size_t count) const {
  if (operand_count() != count) reject(text("takes {} operands", count));
}

const Operand& Decoder::operand(size_t index) const {
  if (index >= operand_count()) reject("lacks an operand");
  return statement_->operands[index];
}

Slot Decoder::new_slots(size_t count) {
  const size_t first = function_.registers.size();
  function_.registers.resize(first + count);
  return first;
}

Slot Decoder::constant(uint64_t bits) {
  const auto [found, fresh] = constants_.try_emplace(bits, function_.registers.size());
  if (fresh) function_.registers.push_back(bits);
  return found->second;
}

Slot Decoder::scratch() {
  if (scratch_used_ == scratch_.size()) scratch_.push_back(new_slots(1));
  return scratch_[scratch_used_++];
}

Slot Decoder::address_of_symbol(const Operand& from) {
  const size_t value = from.symbol.value;
  const uint64_t offset = from.literal.bits;
  constexpr Handler kAdd = handler<uint64_t>([](uint64_t a, uint64_t b) { return a + b; });
  switch (from.symbol.kind) {
    case Symbol::kRegister:
      return offset == 0 ? value : compute(kAdd, value, constant(offset));
    case Symbol::kFrame:
      return compute(kAdd, kFrameSlot, constant(value + offset));
    case Symbol::kKernelParameter:
      return constant(window(Space::kParameter) + value + offset);
    case Symbol::kVariable:
      return emit(variable_address, {scratch(), static_cast<Slot>(value)}, {}, offset).slots[0];
    case Symbol::kShared:
      function_.shared_variables.push_back(value);
      return emit(shared_address, {scratch(), static_cast<Slot>(value)}, {}, offset).slots[0];
    case Symbol::kFunction:
      module_.functions[value].address_taken = true;
      return constant(window(Space::kCode) + value);
    default:
      reject("has an operand that is no value");
  }
}

Slot Decoder::source(const Operand& from, Type as) {
  if (from.kind == Operand::kLiteral) return constant(bits_as(from.literal, as));
  if (from.kind == Operand::kName) {
    if (const std::optional<Slot> special = read_special_register(*this, from)) return *special;
    syntax_error(statement_->line, text("{} is not declared", quoted(from.name)));
  }
  if (from.kind != Operand::kSymbol) reject("has an operand that is no value");
  const Slot slot = address_of_symbol(from);
  return from.negated ? compute(handler<uint64_t>([](uint64_t a) { return ~a; }), slot) : slot;
}

Slot Decoder::destination(const Operand& to) const {
  if (to.kind == Operand::kName) {
    if (to.name == "_") return kSinkSlot;
    syntax_error(statement_->line, text("{} is not declared", quoted(to.name)));
  }
  if (to.kind != Operand::kSymbol || to.symbol.kind != Symbol::kRegister) reject("needs a register");
  return to.symbol.value;
}

std::array<Slot, 2> Decoder::destination_pair() const {
  const Operand& to = operand(0);
  if (to.kind != Operand::kPair) return {destination(to), kSinkSlot};
  return {destination(to.items[0]), destination(to.items[1])};
}

Instruction& Decoder::emit(Handler handler, std::array<Slot, 6> slots, std::array<uint8_t, 8> modes,
                           uint64_t immediate) {
  if (handler == nullptr) reject("does not take this type");
  return function_.code.emplace_back(Instruction{handler, slots, modes, immediate});
}

Slot Decoder::compute(Handler handler, Slot a, Slot b, Slot c) { return emit(handler, {scratch(), a, b, c}).slots[0]; }

Instruction& Decoder::emit_plain(Handler handler, size_t sources) {
  expect_operands(sources + 1);
  std::array<Slot, 6> slots = {destination()};
  for (size_t i = 1; i <= sources; ++i) slots[i] = source(i, type());
  return emit(handler, slots);
}

void Decoder::emit_branch(Handler handler, Slot predicate, std::string_view label) {
  label_uses.push_back({label, function_.code.size(), statement_->line});
  emit(handler, {predicate});
}

}  // namespace fargpu::emulator::ptx
