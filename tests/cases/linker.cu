// The JIT linker.
#include <cuda.h>
#include <unistd.h>

#include <cstring>
#include <string>

#include "tests/cases/case.h"

namespace {

const std::string kHead = ".version 7.0\n.target sm_75\n.address_size 64\n";

// Both units have an `own` and a weak `twice`.
const std::string kTwice = R"(
.weak .func (.param .b32 out) twice(.param .b32 in) {
  .reg .b32 %r<2>;
  ld.param.b32 %r0, [in];
  add.u32 %r1, %r0, %r0;
  st.param.b32 [out], %r1;
  ret;
}
)";

const std::string kCaller = kHead + kTwice + R"(
.extern .func (.param .b32 out) callee(.param .b32 in);
.extern .global .u32 common;
.global .u32 own = 100;
.visible .entry caller(.param .u64 target) {
  .reg .b32 %r<4>;
  .reg .b64 %p<1>;
  .param .b32 argument;
  .param .b32 result;
  ld.global.u32 %r0, [common];
  st.param.b32 [argument], %r0;
  call (result), callee, (argument);
  ld.param.b32 %r1, [result];
  ld.global.u32 %r2, [own];
  add.u32 %r3, %r1, %r2;
  ld.param.u64 %p0, [target];
  st.u32 [%p0], %r3;
  ret;
}
)";

const std::string kCallee = kHead + kTwice + R"(
.visible .global .u32 common = 4;
.global .u32 own = 20;
.visible .func (.param .b32 out) callee(.param .b32 in) {
  .reg .b32 %r<4>;
  .param .b32 argument;
  .param .b32 result;
  ld.param.b32 %r0, [in];
  st.param.b32 [argument], %r0;
  call (result), twice, (argument);
  ld.param.b32 %r1, [result];
  ld.global.u32 %r2, [own];
  add.u32 %r3, %r1, %r2;
  st.param.b32 [out], %r3;
  ret;
}
)";

struct Link {
  Link() {
    OK(cudaFree(nullptr));
    OK(cuLinkCreate(3, names, values, &state));
  }
  ~Link() { OK(cuLinkDestroy(state)); }

  CUresult add(std::string ptx) {
    return cuLinkAddData(state, CU_JIT_INPUT_PTX, ptx.data(), ptx.size() + 1, "unit", 0, nullptr, nullptr);
  }
  CUresult complete() { return cuLinkComplete(state, &image, &size); }

  char errors[512] = "";
  CUjit_option names[3] = {CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, CU_JIT_WALL_TIME};
  void* values[3] = {errors, reinterpret_cast<void*>(sizeof errors), nullptr};
  CUlinkState state = nullptr;
  void* image = nullptr;
  size_t size = 0;
};

int result_of_caller(const void* image) {
  CUmodule module = nullptr;
  CUfunction caller = nullptr;
  OK(cuModuleLoadData(&module, image));
  OK(cuModuleGetFunction(&caller, module, "caller"));
  int* target = on_device(1);
  void* parameters[] = {&target};
  OK(cuLaunchKernel(caller, 1, 1, 1, 1, 1, 1, 0, nullptr, parameters, nullptr));
  return read_word(target);
}

}  // namespace

CASE(the_linker_joins_data_and_files) {
  char path[] = "/tmp/fargpu-case-XXXXXX";
  const int file = mkstemp(path);
  CHECK_EQ(write(file, kCallee.data(), kCallee.size()), kCallee.size());
  std::string image;
  {
    Link link;
    OK(link.add(kCaller));
    const CUresult added = cuLinkAddFile(link.state, CU_JIT_INPUT_PTX, path, 0, nullptr, nullptr);
    unlink(path);
    OK(added);
    OK(link.complete());
    CHECK_EQ(link.errors[0], 0);
    CHECK_EQ(result_of_caller(link.image), 128);
    image.assign(static_cast<char*>(link.image), link.size);
  }
  CHECK_EQ(result_of_caller(image.data()), 128);
}

CASE(the_linker_returns_a_large_image) {
  std::string padding = kHead + ".visible .global .u64 padding[600000] = {1";
  for (int i = 1; i < 600000; ++i) padding += ",1234567";
  Link link;
  OK(link.add(padding + "};\n"));
  OK(link.add(kCallee));
  OK(link.add(kCaller));
  OK(link.complete());
  CHECK(link.size > (4 << 20));
  CHECK_EQ(result_of_caller(link.image), 128);
}

CASE(the_linker_logs_what_is_wrong) {
  Link broken;
  CHECK_EQ(broken.add(kHead + "nonsense"), CUDA_ERROR_INVALID_PTX);
  CHECK(std::strstr(broken.errors, "nonsense") != nullptr);

  Link missing;
  OK(missing.add(kCaller));
  CHECK(missing.complete() != CUDA_SUCCESS);
  CHECK(std::strstr(missing.errors, "Undefined reference") != nullptr);
  CHECK(reinterpret_cast<size_t>(missing.values[1]) < sizeof missing.errors);

  Link doubled;
  OK(doubled.add(kCaller));
  OK(doubled.add(kCallee));
  CHECK(doubled.add(kCallee) != CUDA_SUCCESS || doubled.complete() != CUDA_SUCCESS);
  CHECK(doubled.errors[0] != 0);

  Link absent;
  CHECK_EQ(cuLinkAddFile(absent.state, CU_JIT_INPUT_PTX, "/no/such.ptx", 0, nullptr, nullptr),
           CUDA_ERROR_FILE_NOT_FOUND);
}

CASE(a_plain_function_is_not_a_unified_one) {
  OK(cudaFree(nullptr));
  CUlibrary library = nullptr;
  void* function = nullptr;
  OK(cuLibraryLoadData(&library, kCallee.c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0));
  CHECK_EQ(cuLibraryGetUnifiedFunction(&function, library, "callee"), CUDA_ERROR_NOT_FOUND);
}
