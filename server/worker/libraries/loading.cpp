#include "server/worker/libraries/loading.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "common/input.h"
#include "common/split.h"
#include "server/library_path.h"

namespace fargpu::worker::libraries {
namespace {

using protocol::libraries::Outcome;

struct Library {
  void* handle = nullptr;
  std::string problem;
};

bool exists(const std::string& path) { return ::access(path.c_str(), F_OK) == 0; }

// The file in the first folder of the setting that has one, other than fargpu's own. Empty if there is none.
std::string in_folders(const std::string& soname) {
  const char* setting = std::getenv(kLibraryPathVariable);
  for (const std::string& typed : split(Input(kLibraryPathVariable, setting != nullptr ? setting : "").value(), ':')) {
    const Input entry(kLibraryPathVariable, typed);
    if (entry.value().empty()) continue;
    const std::string folder = entry.path();
    std::string path = text("{}/{}", folder, soname);
    if (exists(path) && !exists(folder + "/libfargpu.so")) return path;
  }
  return {};
}

Library open(const std::string& soname) {
  const std::string path = in_folders(soname);
  if (path.empty() && std::getenv(kStandInsVariable) != nullptr) {
    return {nullptr, text("emulates its GPUs and has no stand-in for {}; use a server with a real GPU", soname)};
  }
  void* handle = ::dlopen(path.empty() ? soname.c_str() : path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle != nullptr && ::dlsym(handle, "fargpu_thin_library") == nullptr) return {handle};
  return {nullptr, text("cannot load {} ({}); install it there, and name its folder in fargpud's {}", soname,
                        handle == nullptr ? ::dlerror() : "it finds only fargpu's own", kLibraryPathVariable)};
}

// The dynamic linker does not search the setting's folders, but it takes what is loaded already.
void preload(const std::string& soname) {
  const std::string path = in_folders(soname);
  void* handle = path.empty() ? nullptr : ::dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr || !soname.starts_with("libnvrtc.so")) return;
  // NVRTC opens its builtins by a name that holds its minor version, and does not look in its own folder.
  const auto version = reinterpret_cast<int (*)(int*, int*)>(::dlsym(handle, "nvrtcVersion"));
  int major = 0;
  int minor = 0;
  if (version == nullptr || version(&major, &minor) != 0) return;
  const std::string builtins = in_folders(text("libnvrtc-builtins.so.{}.{}", major, minor));
  if (!builtins.empty()) ::dlopen(builtins.c_str(), RTLD_NOW | RTLD_LOCAL);
}

std::mutex mutex;

const Library& load(const LibrarySpec& spec) {
  static auto& libraries = *new std::map<const LibrarySpec*, Library>;
  const auto [entry, added] = libraries.try_emplace(&spec);
  if (!added) return entry->second;
  for (const std::string& needed : split(spec.needs, ' ')) preload(needed);
  return entry->second = open(spec.soname);
}

Function resolve(const FunctionSpec& spec) {
  const Library& library = load(kLibraries[spec.library]);
  if (library.handle == nullptr) return {&spec, nullptr, Outcome::kNoLibrary, library.problem};
  if (spec.hook != nullptr) return {&spec, reinterpret_cast<void*>(spec.hook)};
  if (void* real = ::dlsym(library.handle, spec.name)) return {&spec, real};
  const char* soname = kLibraries[spec.library].soname;
  return {&spec, nullptr, Outcome::kNoFunction,
          std::getenv(kStandInsVariable) != nullptr
              ? text("emulates its GPUs and has no stand-in for {}; use a server with a real GPU", spec.name)
              : text("has a {} that is too old for {}; install a newer one there", soname, spec.name)};
}

}  // namespace

const Function& find_function(uint32_t id) {
  static auto& found = *new std::unordered_map<uint32_t, Function>;
  static const Function& unknown = *new Function{
      nullptr, nullptr, Outcome::kNoFunction,
      "was built without a library function that this program calls; build both ends with the same libraries"};
  const std::lock_guard lock(mutex);
  if (const auto known = found.find(id); known != found.end()) return known->second;
  const auto spec =
      std::ranges::find(functions(), id, [](const auto& each) { return protocol::message_id(each.name); });
  return spec == functions().end() ? unknown : found[id] = resolve(*spec);
}

void* find_symbol(std::string_view soname, const char* name) {
  const std::lock_guard lock(mutex);
  const auto spec =
      std::ranges::find(functions(), soname, [](const auto& each) { return kLibraries[each.library].soname; });
  void* handle = spec != functions().end() ? load(kLibraries[spec->library]).handle : nullptr;
  return handle != nullptr ? ::dlsym(handle, name) : nullptr;
}

}  // namespace fargpu::worker::libraries
