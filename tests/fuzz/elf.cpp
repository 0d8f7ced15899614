// The ELF reader, as the loader and `fargpu check` use it.
#include <sys/mman.h>

#include <algorithm>

#include "common/fd.h"
#include "tests/fuzz/target.h"
#include "tests/support/files.h"
#include "tools/check/object.h"

namespace fargpu::fuzz {
namespace {

void expect_inside(Bytes part, Bytes file) {
  const uint64_t offset = address_of(part.data()) - address_of(file.data());
  expect(part.empty() || (offset < file.size() && part.size() <= file.size() - offset), "a part lies in its file");
}

std::optional<tools::Object> read_as_file(Bytes content) {
  static const Fd file(::memfd_create("elf", MFD_CLOEXEC));
  expect(::ftruncate(file.get(), 0) == 0 && ::pwrite(file.get(), content.data(), content.size(), 0) >= 0,
         "the input is written");
  return tools::read_object(text("/proc/self/fd/{}", file.get()));
}

}  // namespace

std::vector<std::string> make_seeds() {
  const std::string library = test::read_file(test::built("tests/fuzz/libfuzz_elf_seed.so"));
  const auto object = read_as_file(bytes_in(library));
  expect(object && object->static_calls.contains("cudaFree") && object->imports.contains("cuInit"),
         "the seed has a static runtime and an import");
  return {library};
}

void try_input(Bytes input) {
  const loader::ElfFile file(input);
  const std::vector<loader::FunctionSymbol> functions = file.functions();
  for (const loader::FunctionSymbol& function : functions) expect_inside(bytes_in(function.name), input);
  expect(file.defines(loader::kRuntimeMark) ==
             (std::ranges::count(functions, loader::kRuntimeMark, &loader::FunctionSymbol::name) != 0),
         "both ways to find a function agree");
  for (const loader::StaticRuntime& runtime : loader::find_static_runtimes(functions)) {
    expect(!runtime.entry_points.empty(), "a runtime has entry points");
    for (const loader::EntryPoint& point : runtime.entry_points) file.holds_code(point.address, point.room);
  }
  file.dynamic_section_address();
  for (const loader::CodeSegment& segment : file.code()) expect_inside(segment.code, input);
  for (const loader::DynamicSymbol& symbol : file.dynamic_symbols()) expect_inside(bytes_in(symbol.name), input);
  for (const std::string_view name : file.dynamic_texts(DT_NEEDED)) expect_inside(bytes_in(name), input);
  expect(read_as_file(input).has_value() == file.is_native(), "a file reads as its bytes do");
}

}  // namespace fargpu::fuzz
