#include "tests/emulator/fixture.h"

#include <cstdlib>

namespace fargpu::emulator {

const char* const kPtx = R"(
.version 8.0
.target sm_80
.address_size 64
.extern .func (.param .b32 result) vprintf(.param .b64 format, .param .b64 arguments);
.extern .func (.param .b64 result) malloc(.param .b64 size);
.extern .func __assertfail(.param .b64 a, .param .b64 b, .param .b32 c, .param .b64 d, .param .b64 e);
.visible .global .align 4 .u32 counter = 7;
.visible .global .attribute(.managed) .align 4 .u32 shared_word = 3;
.global .align 1 .b8 hello[4] = {104, 105, 10, 0};

.visible .entry add(.param .u64 at, .param .u32 amount) {
  .reg .b64 %p;
  .reg .b32 %v<2>;
  ld.param.u64 %p, [at];
  ld.param.u32 %v0, [amount];
  atom.global.add.u32 %v1, [%p], %v0;
  ret;
}

.visible .entry greet() .maxntid 64, 1, 1 {
  .reg .b64 %p;
  .param .b64 format;
  .param .b64 arguments;
  .param .b32 result;
  cvta.global.u64 %p, hello;
  st.param.b64 [format], %p;
  st.param.b64 [arguments], 0;
  call.uni (result), vprintf, (format, arguments);
  ret;
}

.visible .entry insist() {
  .reg .b64 %p;
  .param .b64 words;
  .param .b32 line;
  .param .b64 width;
  cvta.global.u64 %p, hello;
  st.param.b64 [words], %p;
  st.param.b32 [line], 12;
  st.param.b64 [width], 1;
  call.uni __assertfail, (words, words, line, words, width);
  ret;
}

.visible .entry grab(.param .u64 block, .param .u64 size) {
  .reg .b64 %p<3>;
  .param .b64 wanted;
  .param .b64 result;
  ld.param.u64 %p0, [block];
  ld.param.u64 %p1, [size];
  st.param.b64 [wanted], %p1;
  call.uni (result), malloc, (wanted);
  ld.param.b64 %p2, [result];
  st.global.u64 [%p0], %p2;
  ret;
}
)";

void expect(CUresult actual, CUresult expected, std::source_location where) {
  if (actual == expected) return;
  const char* got = "";
  const char* wanted = "";
  cuGetErrorName(actual, &got);
  cuGetErrorName(expected, &wanted);
  ADD_FAILURE_AT(where.file_name(), where.line()) << got << " instead of " << wanted;
}

Gate::Gate(CUstream stream) {
  ok(cuMemAllocHost(reinterpret_cast<void**>(&word_), sizeof *word_));
  ok(cuStreamWaitValue32(stream, address_of(word_), 1, CU_STREAM_WAIT_VALUE_EQ));
}

void Emulator::SetUp() {
  ::setenv("FARGPU_EMULATOR_DEVICES", " 2 ", 1);
  ::unsetenv("CUDA_VISIBLE_DEVICES");
  ASSERT_EQ(cuInit(0), CUDA_SUCCESS);
  ok(cuCtxCreate(&context_, nullptr, 0, 0));
  ASSERT_EQ(cuModuleLoadData(&module_, kPtx), CUDA_SUCCESS);
  add_ = function_of(module_, "add");
  word_ = device_bytes(sizeof(int));
  stream_ = new_stream();
}

void Emulator::TearDown() {
  cuCtxDestroy(context_);
  while (cuCtxPopCurrent(nullptr) == CUDA_SUCCESS) continue;
}

CUstream Emulator::new_stream(unsigned flags) {
  CUstream stream = nullptr;
  ok(cuStreamCreate(&stream, flags));
  return stream;
}

CUevent Emulator::new_event(unsigned flags) {
  CUevent event = nullptr;
  ok(cuEventCreate(&event, flags));
  return event;
}

CUdeviceptr Emulator::device_bytes(size_t size) {
  CUdeviceptr address = 0;
  ok(cuMemAlloc(&address, size));
  return address;
}

int* Emulator::pinned_ints(size_t count) {
  void* pointer = nullptr;
  ok(cuMemAllocHost(&pointer, count * sizeof(int)));
  return static_cast<int*>(pointer);
}

int Emulator::read(CUdeviceptr address) {
  int value = -1;
  ok(cuCtxSynchronize());
  ok(cuMemcpyDtoH(&value, address, sizeof value));
  return value;
}

size_t Emulator::free_memory() {
  size_t bytes = 0;
  ok(cuMemGetInfo(&bytes, nullptr));
  return bytes;
}

CUfunction Emulator::function_of(CUmodule module, const char* name) {
  CUfunction function = nullptr;
  ok(cuModuleGetFunction(&function, module, name));
  return function;
}

CUresult Emulator::launch(CUfunction function, std::vector<void*> parameters, CUstream stream) {
  return cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, parameters.data(), nullptr);
}

CUresult Emulator::add(CUdeviceptr address, int amount, CUstream stream) const {
  return launch(add_, {&address, &amount}, stream);
}

}  // namespace fargpu::emulator
