#include "interceptors/loader/redirect.h"

#include <driver_types.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstring>

#include "common/error.h"
#include "common/log.h"
#include "common/runtime_releases.h"
#include "interceptors/loader/exports.h"
#include "interceptors/loader/file_view.h"
#include "interceptors/loader/static_runtime.h"

namespace fargpu::loader {
namespace {

// What a function that cannot be served leads to.
struct Refusal {
  cudaError_t (*handler)(Refusal*);  // First, because the patch jumps through it.
  std::string reason;
  Refusal* previous;
  std::atomic_flag reported;
};

// Patched code may run until the process ends, so refusals are never freed. The list shows leak checkers that they are
// in use. It changes only at start-up or under the dynamic linker's lock.
Refusal* refusals = nullptr;

cudaError_t refuse(Refusal* refusal) {
  if (!refusal->reported.test_and_set()) log_line(refusal->reason);
  return cudaErrorNotSupported;
}

// x86-64 code that loads a 64-bit operand into a register and jumps by it.
struct [[gnu::packed]] Jump {
  uint8_t load[2];
  uint64_t operand;
  uint8_t jump[2];
};

// movabs $function, %rax; jmp *%rax. Only variadic calls pass anything in %rax, and the API has none.
Jump jump_to(uintptr_t function) { return {{0x48, 0xb8}, function, {0xff, 0xe0}}; }

// movabs $refusal, %rdi; jmp *(%rdi). The refusal replaces the first argument.
Jump jump_to_refusal(std::string reason) {
  refusals = new Refusal{refuse, std::move(reason), refusals};
  return {{0x48, 0xbf}, address_of(refusals), {0xff, 0x27}};
}

Jump jump_for(std::string_view function, RuntimeRelease release, std::string_view object, const link_map& shim) {
  const bool older = release == RuntimeRelease::kCuda12;
  if (const uintptr_t target = find_export(shim, std::string(function).c_str(), older)) return jump_to(target);
  return jump_to_refusal(
      text("{} called {}, which is not supported; avoid the call or update fargpu", object, function));
}

[[noreturn]] void cannot_redirect(std::string_view object, std::string_view cause) {
  throw Error(
      text("cannot redirect the static CUDA runtime in {}: {}; link it with nvcc -cudart shared", object, cause));
}

// Checks all that could fail halfway, because a runtime that is half ours and half NVIDIA's would corrupt its caller.
void check_fit(const StaticRuntime& runtime, const ElfFile& file, std::string_view name) {
  if (runtime.release == RuntimeRelease::kOlder) {
    throw Error(text("the static CUDA runtime in {} is older than CUDA 12; rebuild it with CUDA 12 or 13", name));
  }
  for (const EntryPoint& entry : runtime.entry_points) {
    if (entry.room < sizeof(Jump)) cannot_redirect(name, text("{} is too short for a jump", entry.name));
  }
  const uint64_t first = runtime.entry_points.front().address;
  const uint64_t last = runtime.entry_points.back().address;
  if (!file.holds_code(last, sizeof(Jump)) || !file.holds_code(first, last - first + sizeof(Jump))) {
    cannot_redirect(name, "its symbols lie outside its code");
  }
}

void redirect(const StaticRuntime& runtime, const link_map& object, std::string_view name, const link_map& shim) {
  std::vector<Jump> jumps;
  jumps.reserve(runtime.entry_points.size());
  for (const EntryPoint& entry : runtime.entry_points)
    jumps.push_back(jump_for(entry.name, runtime.release, name, shim));

  const auto page = static_cast<uint64_t>(::getpagesize());
  const uint64_t start = (object.l_addr + runtime.entry_points.front().address) / page * page;
  const uint64_t size = object.l_addr + runtime.entry_points.back().address + sizeof(Jump) - start;
  // The pages stay executable, so a policy against changing code refuses here, while the object is still whole.
  if (::mprotect(pointer_to(start), size, PROT_READ | PROT_WRITE | PROT_EXEC) != 0) {
    cannot_redirect(name, text("the system forbids changing its code ({})", errno_text(errno)));
  }
  for (size_t index = 0; index < jumps.size(); ++index) {
    std::memcpy(pointer_to(object.l_addr + runtime.entry_points[index].address), &jumps[index], sizeof(Jump));
  }
  ::mprotect(pointer_to(start), size, PROT_READ | PROT_EXEC);
}

}  // namespace

void redirect_static_runtimes(const link_map& object, const char* path, std::string_view name, const link_map& shim) {
  const FileView view(path);
  const ElfFile file(view.bytes());
  if (!file.defines(kRuntimeMark)) return;
  for (const StaticRuntime& runtime : find_static_runtimes(file.functions())) {
    if (file.dynamic_section_address() != address_of(object.l_ld) - object.l_addr) {
      throw Error(text("{} was replaced while it was being loaded; run the program again", name));
    }
    check_fit(runtime, file, name);
    redirect(runtime, object, name, shim);
    if (runtime.release == RuntimeRelease::kCuda12) redirected_cuda12 = true;
  }
}

}  // namespace fargpu::loader
