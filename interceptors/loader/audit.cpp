// libfargpu-audit.so: tells libfargpu.so about objects that are loaded after start-up, and answers requests for
// NVIDIA's libraries with those that lie beside it. See rtld-audit(7).
//
// It links to nothing, because an audit library would get a second C library, and that one's thread-local storage comes
// out of a small fixed reserve. It asks for no symbol bindings, so calls through the PLT cost what they always do.
// The dynamic linker calls it under its lock.

#include <dirent.h>
#include <fcntl.h>
#include <linux/limits.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "common/library_names.h"
#include "interceptors/loader/exports.h"

namespace fargpu::loader {
namespace {

decltype(&fargpu_serve_object) serve_object = nullptr;  // Null until libfargpu.so is mapped.
bool started = false;                                   // Whether the objects of start-up are all relocated.
const char* shim_path = nullptr;
bool runtime_is_cuda12 = false;  // Whether CUDA 12's shared runtime is loaded.
// The kernel has opened the shim's path, so that is shorter than PATH_MAX.
char replacement[PATH_MAX + sizeof kCuda12Folder + NAME_MAX];

long system_call(long number, long first, long second = 0, long third = 0) {
  asm volatile("syscall" : "+a"(number) : "D"(first), "S"(second), "d"(third) : "rcx", "r11", "memory");
  return number;
}

char* beside_shim(const char* subfolder, const char* name) {
  char* path = replacement;
  for (const char *letter = shim_path, *end = file_name(shim_path); letter != end;) *path++ = *letter++;
  while (*subfolder != '\0') *path++ = *subfolder++;
  while ((*path++ = *name++) != '\0') {
  }
  return replacement;
}

// The path of fargpu's library for a request, or null. The folders are the only list of them.
char* find_in(const char* subfolder, const char* path) {
  const long folder =
      system_call(SYS_open, reinterpret_cast<long>(beside_shim(subfolder, ".")), O_DIRECTORY | O_CLOEXEC);
  if (folder < 0) return nullptr;
  alignas(dirent64) static char entries[4096];
  char* found = nullptr;
  for (long size = 1; size > 0 && found == nullptr;) {
    size = system_call(SYS_getdents64, folder, reinterpret_cast<long>(entries), sizeof entries);
    for (long at = 0; at < size;) {
      const auto* entry = reinterpret_cast<const dirent64*>(entries + at);
      if (likeness(path, entry->d_name) == Likeness::kSame) found = beside_shim(subfolder, entry->d_name);
      at += entry->d_reclen;
    }
  }
  system_call(SYS_close, folder);
  return found;
}

bool links_to(const link_map& object, const char* path) {
  const auto* names = reinterpret_cast<const char*>(dynamic_table(object, DT_STRTAB));
  for (const Elf64_Dyn* item = object.l_ld; item != nullptr && item->d_tag != DT_NULL; ++item) {
    if (item->d_tag == DT_NEEDED && same_text(file_name(names + item->d_un.d_val), file_name(path))) return true;
  }
  return false;
}

// 0 if there is no such file.
ino_t inode_of(const char* path) {
  static struct stat status;
  return system_call(SYS_stat, reinterpret_cast<long>(path), reinterpret_cast<long>(&status)) == 0 ? status.st_ino : 0;
}

// Some code, such as cuDNN's front end, opens each version of the runtime to learn which one is installed, and fails if
// two are. So the version that is not the program's is there only for an object that links to it, or in place of a file
// that would be there without fargpu.
char* find_replacement(const char* path, const link_map& asker) {
  if (likeness(path, kDriverName) == Likeness::kSame) return beside_shim("", file_name(shim_path));
  if (const char* name = file_name(path); !consume(name, "lib")) return nullptr;
  if (runtime_is_cuda12 && likeness(path, kCuda12RuntimeName) == Likeness::kSame) return find_in(kCuda12Folder, path);
  if (char* ours = find_in("", path)) {
    if (!runtime_is_cuda12 || likeness(path, kRuntimeName) != Likeness::kSame || links_to(asker, path)) return ours;
    const ino_t found = inode_of(path);
    if (found == 0 || found == inode_of(ours)) *ours = '\0';
    return ours;
  }
  char* ours = find_in(kCuda12Folder, path);
  return ours != nullptr && (links_to(asker, path) || inode_of(path) != 0) ? ours : nullptr;
}

void look_for_shim(const link_map& object) {
  serve_object = reinterpret_cast<decltype(serve_object)>(find_export(object, "fargpu_serve_object"));
  shim_path = object.l_name;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

unsigned la_version(unsigned version) { return version < LAV_CURRENT ? version : LAV_CURRENT; }

void la_activity(uintptr_t* /*cookie*/, unsigned flag) {
  if (flag == LA_ACT_CONSISTENT) started = true;
}

unsigned la_objopen(link_map* object, Lmid_t /*list*/, uintptr_t* /*cookie*/) {
  // The objects of start-up are left to libfargpu.so's constructor, which runs before any code that could call dlopen.
  if (!started && serve_object == nullptr) look_for_shim(*object);
  if (started && serve_object != nullptr) serve_object(object);
  if (is_cuda12_runtime(object->l_name)) runtime_is_cuda12 = true;
  return 0;
}

char* la_objsearch(const char* name, uintptr_t* cookie, unsigned flag) {
  // A bare name stays, and the first path tried for it is replaced. The object is then known by the name that was asked
  // for, which the check of symbol versions requires.
  const bool is_bare_name = flag == LA_SER_ORIG && file_name(name) == name;
  // A cookie that the auditor has not changed is the object's link map.
  const auto* asker = reinterpret_cast<const link_map*>(*cookie);
  char* ours = serve_object != nullptr && !is_bare_name ? find_replacement(name, *asker) : nullptr;
  return ours != nullptr ? ours : const_cast<char*>(name);
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace fargpu::loader
