// The functions that the device runtime provides to every module.
#include "emulator/ptx/thread.h"

namespace fargpu::emulator::ptx {
namespace {

// In the words of NVIDIA's driver, which the programming guide shows.
[[noreturn]] void fail_assertion(Thread& t, uint64_t condition, uint64_t file, uint32_t line, uint64_t function) {
  const Dim3& block = t.block->index;
  const Dim3 thread = t.position();
  t.grid->machine.report_assertion(text("{}:{}: {}: block: [{},{},{}], thread: [{},{},{}] Assertion `{}` failed.\n",
                                        read_string(t, file), line, read_string(t, function), block[0], block[1],
                                        block[2], thread[0], thread[1], thread[2], read_string(t, condition)));
  t.fail(Ending::kAssertion, "failed assertion");
}

}  // namespace

std::string read_string(Thread& t, uint64_t address, size_t limit) {
  if (address == 0) return "(null)";
  std::string characters;
  while (characters.size() < limit) {
    const auto c = static_cast<char>(*t.locate(Space::kGeneric, address + characters.size(), 1, false));
    if (c == '\0') break;
    characters += c;
  }
  return characters;
}

uint64_t call_extern(Thread& t, const std::string& name, std::span<const uint64_t> arguments) {
  if (name == "vprintf") return device_printf(t, arguments[0], arguments[1]);
  if (name == "malloc") return t.grid->machine.heap_allocate(arguments[0]);
  if (name == "__assertfail") fail_assertion(t, arguments[0], arguments[1], arguments[2], arguments[3]);
  if (const auto result = call_device_runtime(t, name, arguments)) return *result;
  if (name != "free") t.fail(Ending::kUnimplemented, text("the external function {}", name));
  if (arguments[0] != 0) t.grid->machine.heap_free(arguments[0]);
  return 0;
}

}  // namespace fargpu::emulator::ptx
